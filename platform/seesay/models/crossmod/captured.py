"""Prefill as CUDA graphs. Launching a few prompts' kernels takes longer than running them."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from seesay.models.crossmod.inputs import Grid, Inputs, pack_inputs
from seesay.models.crossmod.prompt import PromptTokens
from seesay.models.cuda_graphs import CudaGraph
from seesay.models.packing import tensors
from seesay_kernels.bits import TILE

# (prompts, tokens), cheapest first. Larger batches keep a GPU busy without a graph.
BUCKETS = [(n, n * each) for n in (1, 2, 4, 8, 16) for each in (128, 256, 512) if n * each <= 4096]


class CapturedEncoder:
    """A batch is padded to the first bucket that holds it. All are captured at once."""

    def __init__(
        self,
        encode: Callable[[Inputs], Tensor],
        filler: PromptTokens,
        grid: Grid | None,
        device: torch.device,
    ) -> None:
        self.filler, self.grid, self.lock = filler, grid, threading.Lock()
        self.graphs: dict[tuple[int, int], tuple[Inputs, CudaGraph]] = {}
        graph = None
        for count, size in reversed(BUCKETS):  # the small ones fit in the memory of the large
            if count * filler.length <= size:
                inputs = pack_inputs([filler] * count, grid, size)[0].to(device)
                _make_room(inputs, size)
                graph = CudaGraph(partial(encode, inputs), device, graph)
                self.graphs[count, size] = inputs, graph

    def __call__(self, prompts: Sequence[PromptTokens]) -> tuple[Tensor, Tensor] | None:
        """The encoder's states and their segment ids, or None if no bucket holds the prompts."""
        tokens = sum(max(each.length, *map(len, each.for_blocks())) for each in prompts)
        for (count, size), (static, graph) in reversed(self.graphs.items()):
            fillers = count - len(prompts)
            if fillers >= 0 and tokens + fillers * self.filler.length <= size:
                inputs, ids = pack_inputs([*prompts, *[self.filler] * fillers], self.grid, size)
                real = sum(each.length for each in prompts)
                with self.lock:
                    for into, new in zip(tensors(static), tensors(inputs), strict=True):
                        if len(new) < len(into):
                            into = into.zero_()[: len(new)]
                        into.copy_(new, non_blocking=True)
                    return graph.replay()[:, :real].clone(), ids[:real]
        return None


def _make_room(inputs: Inputs, size: int) -> None:
    """Lengthen the lists that padding leaves uneven. Zeros at their ends change nothing."""
    texts, lists = [inputs.prompt], [inputs.words]
    if blocks := inputs.blocks:
        texts += blocks.history, blocks.utterance
        lists += blocks.contexts.words, blocks.contexts.word_nodes, blocks.contexts.word_shares
    tiles = [each for text in texts for each in (text.adjacency.others, text.adjacency.bits)]
    for length, group in (2 * size, lists), (2 * (size // TILE) ** 2, tiles):
        for each in group:
            each.resize_(length, *each.shape[1:]).zero_()
