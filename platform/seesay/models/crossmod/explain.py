"""What the query tokens attend to, by the reference attention, averaged over layers and heads."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seesay.models.crossmod.blocks import Block
from seesay.models.crossmod.prompt import PromptTokens
from seesay.models.interface import AttentionMap, Explanation, shares
from seesay.models.layers import Attention, CrossAttention
from seesay_kernels.reference import attention_weights


@torch.no_grad()
def explain(
    tokens: PromptTokens, blocks: Mapping[str, Block], run: Callable[[], Tensor | None]
) -> Explanation:
    """`run` passes the prompt alone through `blocks`, and gives the pointer's scores."""
    seen: dict[tuple[str, bool], list[Tensor]] = defaultdict(list)

    def record(stage: str, layer: Attention, inputs: tuple[Any, ...]) -> None:
        q, *own = layer.heads.split(layer.project(inputs[0]))
        crosses = isinstance(layer, CrossAttention)
        k, bias = (inputs[1], None) if crosses else (own[0], inputs[2])
        sees = q.new_ones(1, q.shape[2], k.shape[2], dtype=torch.bool)
        weights = attention_weights(q.float(), k.float(), sees, layer.heads.scale, bias)
        seen[stage, crosses].append(weights[0, :, -len(tokens.queries) :].mean((0, 1)))

    with ExitStack() as hooks:
        for stage, block in blocks.items():
            for layer in (part for part in block.modules() if isinstance(part, Attention)):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, stage)))
        pointers = run()

    on_nodes = {stage: torch.stack(seen[stage, True]).sum(0) for stage in blocks}
    if pointers is not None:
        on_nodes["pointer"] = pointers[0].float().softmax(0)
    history = _by_turn(tokens, torch.stack(seen["history", False]).sum(0))
    if tokens.config.protocol and (album := tokens.prompt.dialog.album):
        ids = [memory.id for memory in album.memories]
        memories = {
            stage: dict(zip(ids, shares(weights[: len(ids)]), strict=True))
            for stage, weights in on_nodes.items()
        }
        return Explanation(history=history, memories=memories)
    feature = tokens.config.feature
    return Explanation(
        [AttentionMap(stage, feature, shares(w[1:])) for stage, w in on_nodes.items()], history
    )


def _by_turn(tokens: PromptTokens, on_tokens: Tensor) -> list[float]:
    lengths = [len(tokens.caption), *[0] * tokens.dropped_turns, *map(len, tokens.past)]
    parts = on_tokens[: sum(lengths)].split(lengths)
    return shares(torch.stack([part.sum() for part in parts])) if any(lengths) else []
