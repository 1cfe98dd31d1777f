"""The log-likelihood of candidate answers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from seesay.models.packing import Packed
from seesay.models.t5.decoder import Encoded
from seesay.models.t5.model import T5
from seesay.models.t5.prefix_tree import prefix_forest
from seesay_kernels import Adjacency

HEAD_ROWS = 2048  # the logits of at most so many nodes at a time: 250 MB


def score_candidates(
    t5: T5,
    encoded: Encoded,
    candidates: Sequence[Sequence[Sequence[int]]],
    start: int,
    at_once: bool = False,
) -> list[Tensor]:
    """`candidates[prompt][n]` closes with the end token. Gives each prompt's scores.

    `at_once` calls the head a single time: under ZeRO-3, all ranks must call it equally often.
    """
    device = encoded.states.device
    forest = prefix_forest(candidates, start)
    nodes = Packed(forest.tokens, forest.depths.int()[None], Adjacency.from_parents(forest.parents))
    sees_prompt = Adjacency.from_segments(forest.prompts, encoded.prompts)
    hidden = t5.decode_packed(nodes.to(device), encoded.states, sees_prompt.to(device))

    # Float64 sums do not depend on their order, so that equal candidates get equal scores.
    counts = [len(options) for options in candidates]
    scores = torch.zeros(sum(counts), dtype=torch.float64, device=device)
    targets = torch.stack([forest.target_nodes, forest.targets, forest.target_candidates])
    most = HEAD_ROWS // 8 if hidden.is_cpu else HEAD_ROWS  # malloc reuses no block above 32 MB
    size = len(hidden) if at_once else math.ceil(len(hidden) / math.ceil(len(hidden) / most))
    for n, rows in enumerate(hidden.split(size)):
        node, token, candidate = targets[:, forest.target_nodes // size == n].to(device)
        log_probabilities = t5.head(rows).log_softmax(-1, dtype=torch.float32)
        scores.index_add_(0, candidate, log_probabilities[node % size, token].double())
    return list(scores.float().split(counts))
