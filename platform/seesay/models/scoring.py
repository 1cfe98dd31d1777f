"""From the hidden states of a prefix tree to the log-likelihoods of its candidates."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Candidates = Sequence[Sequence[list[int]]]  # for each prompt, with the end token

HEAD_ROWS = 2048  # the logits of at most so many nodes at a time: 250 MB
# On a CPU, large tensors leave the cache, and malloc asks the system for each of them anew.
CPU_HEAD_ROWS, CPU_TOKENS = 192, 1500


def sum_log_probabilities(
    hidden: Tensor, targets: Tensor, count: int, head: Callable[[Tensor], Tensor], in_parts: bool
) -> Tensor:
    """`targets` is [3, tokens]: each one's row of `hidden`, token, and candidate among `count`.

    Training must not go `in_parts`: under ZeRO-3, all ranks must call `head` equally often.
    """
    # Float64 sums do not depend on their order, so that equal candidates get equal scores.
    scores = hidden.new_zeros(count, dtype=torch.float64)
    parts = math.ceil(len(hidden) / (CPU_HEAD_ROWS if hidden.is_cpu else HEAD_ROWS))
    whole, size = parts == 1 or not in_parts, math.ceil(len(hidden) / parts)
    for n, rows in enumerate([hidden] if whole else hidden.split(size)):
        row, token, candidate = targets if whole else targets[:, targets[0] // size == n]
        log_probabilities = head(rows).log_softmax(-1, dtype=torch.float32)
        scores.index_add_(0, candidate, log_probabilities[row - n * size, token].double())
    return scores.float()


def runs_of_prompts(candidates: Candidates, device: torch.device) -> Iterator[slice]:
    """Those to score together. On a CPU they have `CPU_TOKENS` tokens at most, or are one."""
    first, tokens = 0, 0
    for prompt, options in enumerate(candidates):
        tokens += (own := sum(map(len, options)))
        if device.type == "cpu" and tokens > CPU_TOKENS and prompt > first:
            yield slice(first, prompt)
            first, tokens = prompt, own
    yield slice(first, len(candidates))
