"""The log-likelihood of candidate answers, whose common prefixes are decoded once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Self

import torch
from torch import Tensor

from seesay.models.packing import Movable, Packed, concatenate, prefix_tree
from seesay.models.t5.model import T5, EncoderOutput
from seesay_kernels import Adjacency

Candidates = Sequence[Sequence[list[int]]]  # for each prompt, with the end token

HEAD_ROWS = 2048  # the logits of at most so many nodes at a time: 250 MB
# On a CPU, large tensors leave the cache, and malloc asks the system for each of them anew.
CPU_HEAD_ROWS, CPU_TOKENS = 192, 1500


@dataclass(frozen=True)
class CandidateTree(Movable):
    """A prefix tree of decoder inputs for each prompt, and what is to be predicted at its nodes."""

    nodes: Packed
    prompts: Tensor  # [nodes]
    sees_prompt: Adjacency
    targets: Tensor  # [3, all candidates' tokens]: each one's node, token and candidate
    count: int  # of the candidates

    @classmethod
    def of(cls, candidates: Candidates, start: int, segment_ids: Tensor) -> Self:
        every = list(chain(*candidates))
        roots = [prompt for prompt, own in enumerate(candidates) for _ in own]
        tree = prefix_tree([[start, *tokens[:-1]] for tokens in every], roots)
        tokens, parents, depths, prompts, paths, lengths = map(torch.from_numpy, tree)
        nodes = Packed(tokens, depths.int()[None], Adjacency.from_parents(parents))
        targets = torch.stack([paths, concatenate(every), torch.repeat_interleave(lengths)])
        sees_prompt = Adjacency.from_segments(prompts, segment_ids)
        return cls(nodes, prompts, sees_prompt, targets, len(every))


def log_likelihoods(
    t5: T5,
    states: Tensor,
    tree: CandidateTree,
    head: Callable[[Tensor], Tensor],
    head_rows: int | None = None,
) -> Tensor:
    """By default `head` is called once: under ZeRO-3, all ranks must call it equally often."""
    hidden = t5.decode_packed(tree.nodes, states, tree.sees_prompt)
    # Float64 sums do not depend on their order, so that equal candidates get equal scores.
    scores = hidden.new_zeros(tree.count, dtype=torch.float64)
    size = math.ceil(len(hidden) / math.ceil(len(hidden) / (head_rows or len(hidden))))
    for n, rows in enumerate(hidden.split(size) if head_rows else [hidden]):
        own = tree.targets[0] // size == n if head_rows else slice(None)
        node, token, candidate = tree.targets[:, own]
        log_probabilities = head(rows).log_softmax(-1, dtype=torch.float32)
        scores.index_add_(0, candidate, log_probabilities[node % size, token].double())
    return scores.float()


def score_candidates(
    t5: T5, encoded: EncoderOutput, candidates: Candidates, start: int
) -> Sequence[Tensor]:
    """Each prompt's scores, in bounded memory."""
    on_cpu, ids, scores = encoded.states.is_cpu, encoded.segment_ids, []
    for first, stop in pairwise(_cuts(candidates) if on_cpu else (0, len(candidates))):
        own = slice(*torch.searchsorted(ids, torch.tensor([first, stop])).tolist())
        tree = CandidateTree.of(candidates[first:stop], start, ids[own] - first)
        states, rows = encoded.states[:, own], CPU_HEAD_ROWS if on_cpu else HEAD_ROWS
        scores.append(log_likelihoods(t5, states, tree.to(states.device), t5.head, rows))
    return torch.cat(scores).split([len(own) for own in candidates])


def _cuts(candidates: Candidates) -> Iterator[int]:
    """Around runs of prompts that have `CPU_TOKENS` tokens at most, or are one prompt."""
    budget = 0
    for prompt, options in enumerate(candidates):
        if (budget := budget - (tokens := sum(map(len, options)))) < 0 or not prompt:
            yield prompt
            budget = CPU_TOKENS - tokens
    yield len(candidates)
