"""The log-likelihood of candidate answers, whose common prefixes are decoded once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from seesay.models.packing import Movable, Packed, concatenate, prefix_tree
from seesay.models.scoring import Candidates, runs_of_prompts, sum_log_probabilities
from seesay.models.t5.model import T5, EncoderOutput
from seesay_kernels import Adjacency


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
    t5: T5, states: Tensor, tree: CandidateTree, head: Callable[[Tensor], Tensor], in_parts: bool
) -> Tensor:
    hidden = t5.decode_packed(tree.nodes, states, tree.sees_prompt)
    return sum_log_probabilities(hidden, tree.targets, tree.count, head, in_parts)


def score_candidates(
    t5: T5, encoded: EncoderOutput, candidates: Candidates, start: int
) -> Sequence[Tensor]:
    """Each prompt's scores, in bounded memory."""
    device, ids, scores = encoded.states.device, encoded.segment_ids, []
    for run in runs_of_prompts(candidates, device):
        own = slice(*torch.searchsorted(ids, torch.tensor([run.start, run.stop])).tolist())
        tree = CandidateTree.of(candidates[run], start, ids[own] - run.start).to(device)
        scores.append(log_likelihoods(t5, encoded.states[:, own], tree, t5.head, in_parts=True))
    return torch.cat(scores).split([len(own) for own in candidates])
