"""The log-likelihood of candidate answers."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from seesay.models.packing import Packed
from seesay.models.t5.decoder import Encoded
from seesay.models.t5.model import T5
from seesay.models.t5.prefix_tree import prefix_forest
from seesay_kernels import Adjacency

Candidates = Sequence[Sequence[Sequence[int]]]

HEAD_ROWS = 2048  # the logits of at most so many nodes at a time: 250 MB
# On a CPU, large tensors leave the cache, and malloc asks the system for each of them anew.
CPU_HEAD_ROWS, CPU_TOKENS = 192, 1500


def score_candidates(
    t5: T5, encoded: Encoded, candidates: Candidates, start: int, at_once: bool = False
) -> list[Tensor]:
    """`candidates[prompt][n]` closes with the end token. Gives each prompt's scores.

    `at_once` calls the head a single time: under ZeRO-3, all ranks must call it equally often.
    """
    if at_once or not encoded.states.is_cpu:
        return _score(t5, encoded, candidates, start, None if at_once else HEAD_ROWS)
    scores = []
    for first, stop in pairwise(_cuts(candidates)):
        own = (first <= encoded.prompts) & (encoded.prompts < stop)
        part = Encoded(encoded.states[:, own], encoded.prompts[own] - first)
        scores += _score(t5, part, candidates[first:stop], start, CPU_HEAD_ROWS)
    return scores


def _cuts(candidates: Candidates) -> Iterator[int]:
    """Around runs of prompts that have `CPU_TOKENS` tokens at most, or are one prompt."""
    room = 0
    for prompt, options in enumerate(candidates):
        if (room := room - (tokens := sum(map(len, options)))) < 0 or not prompt:
            yield prompt
            room = CPU_TOKENS - tokens
    yield len(candidates)


def _score(
    t5: T5, encoded: Encoded, candidates: Candidates, start: int, head_rows: int | None
) -> list[Tensor]:
    device = encoded.states.device
    forest = prefix_forest(candidates, start)
    nodes = Packed(forest.tokens, forest.depths.int()[None], Adjacency.from_parents(forest.parents))
    sees_prompt = Adjacency.from_segments(forest.prompts, encoded.prompts)
    hidden = t5.decode_packed(nodes.to(device), encoded.states, sees_prompt.to(device))

    # Float64 sums do not depend on their order, so that equal candidates get equal scores.
    counts = [len(options) for options in candidates]
    scores = torch.zeros(sum(counts), dtype=torch.float64, device=device)
    targets = torch.stack([forest.target_nodes, forest.targets, forest.target_candidates])
    size = math.ceil(len(hidden) / math.ceil(len(hidden) / (head_rows or len(hidden))))
    for n, rows in enumerate(hidden.split(size)):
        node, token, candidate = targets[:, forest.target_nodes // size == n].to(device)
        log_probabilities = t5.head(rows).log_softmax(-1, dtype=torch.float32)
        scores.index_add_(0, candidate, log_probabilities[node % size, token].double())
    return list(scores.float().split(counts))
