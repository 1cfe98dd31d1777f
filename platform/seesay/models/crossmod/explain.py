"""What the query tokens attend to, by the reference attention, averaged over layers and heads."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seesay.models.attention import Attention, CrossAttention
from seesay.models.crossmod.block import Block
from seesay.models.crossmod.script import Script
from seesay.models.protocol import Explanation, Look
from seesay.models.t5.decoder import Encoded
from seesay_kernels.reference import attention_weights


@torch.no_grad()
def explain(script: Script, blocks: Mapping[str, Block], run: Callable[[], Encoded]) -> Explanation:
    """`run` passes the script's prompt alone through `blocks`, which are named by their texts."""
    seen: dict[tuple[str, bool], list[Tensor]] = defaultdict(list)

    def record(stage: str, layer: Attention, inputs: tuple[Any, ...]) -> None:
        q, *own = layer.heads.split(layer.project(inputs[0]))
        crosses = isinstance(layer, CrossAttention)
        k, bias = (inputs[1], None) if crosses else (own[0], inputs[2])
        sees = q.new_ones(1, q.shape[2], k.shape[2], dtype=torch.bool)
        weights = attention_weights(q.float(), k.float(), sees, layer.heads.scale, bias)
        seen[stage, crosses].append(weights[0, :, -len(script.queries) :].mean((0, 1)))

    with ExitStack() as hooks:
        for stage, block in blocks.items():
            for layer in (part for part in block.modules() if isinstance(part, Attention)):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, stage)))
        pointers = run().pointers

    on_nodes = {stage: torch.stack(seen[stage, True]).sum(0) for stage in blocks}
    if pointers is not None:
        on_nodes["pointer"] = pointers[0].float().softmax(0)
    history = _by_turn(script, torch.stack(seen["history", False]).sum(0))
    if script.config.protocol and (album := script.prompt.dialog.album):
        ids = [memory.id for memory in album.memories]
        memories = {
            stage: dict(zip(ids, _shares(weights[: len(ids)]), strict=True))
            for stage, weights in on_nodes.items()
        }
        return Explanation(history=history, memories=memories)
    feature = script.config.feature
    return Explanation(
        [Look(stage, feature, _shares(w[1:])) for stage, w in on_nodes.items()], history
    )


def _by_turn(script: Script, on_tokens: Tensor) -> list[float]:
    dropped = [0] * (script.prompt.round - len(script.past))
    lengths = [len(script.caption), *dropped, *map(len, script.past)]
    parts = on_tokens[: sum(lengths)].split(lengths)
    return _shares(torch.stack([part.sum() for part in parts])) if any(lengths) else []


def _shares(weights: Tensor) -> list[float]:
    return F.normalize(weights.double(), p=1, dim=0, eps=1e-300).tolist()
