"""Beyond the paper: a first stage of attention that remembers where it last looked.

Equations 7 to 9 find "it" anew in each round, from one summary of the history, which cannot follow
"the digit left of it" and then "its colour". Here every sentence marks regions, by its own words
and by the marks that the sentence before it left.
B dialogs, R rounds, T history sentences, K regions, D the model's width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from seesay.models.raanet.inputs import Regions

MOVES = ((0, 0), (0, -1), (0, 1), (-1, 0), (1, 0))  # down and across a grid
GAIN = 3  # these few numbers must soon outweigh a match, and Adam's steps are all of one size


class Words(NamedTuple):
    """Each sentence as the sum of its words, so that a word means the same wherever it stands."""

    history: Tensor  # [B, T, word width]
    questions: Tensor  # [B, R, word width]
    numbers: Tensor  # [B, R]: the last history sentence before each question


class Tracker(nn.Module):
    moves: Tensor | None

    def __init__(self, word_width: int, width: int, grid: tuple[int, int] | None) -> None:
        super().__init__()
        self.register_buffer("moves", _moves(grid) if grid else None, persistent=False)
        self.see = nn.Sequential(nn.ReLU(), nn.LayerNorm(width))
        self.query = nn.Linear(word_width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.steer = nn.Linear(word_width, 1 + (len(MOVES) if grid else 1))
        self.sharpen = nn.Linear(word_width, 1)
        self.count = nn.Linear(1, width, bias=False)

    def forward(self, words: Words, regions: Regions) -> tuple[Tensor, Tensor]:
        """V′ [B, R, D], and its weights."""
        rows, real = self.see(regions.rows), regions.real[:, None]
        keys, values = map(regions.by_dialog, (self.key(rows), self.value(rows)))
        matches, steps = self._read(words.history, keys)
        marks = [torch.zeros_like(matches[:, 0])]  # [B, K] each, from 0 to 1
        for match, step in zip(matches.unbind(1), steps.unbind(1), strict=True):
            marks.append((match + self._move(marks[-1], step)).sigmoid())
        before = torch.stack(marks[1:], dim=1).take_along_dim(words.numbers[..., None], dim=1)

        match, step = self._read(words.questions, keys)
        scores = match + self._move(before, step)
        # Weights that add up to 1 cannot say how many regions matched.
        share = (scores.sigmoid() * real).sum(-1, keepdim=True) / real.sum(-1, keepdim=True)
        # Counting may teach it to mark what does not match, so the sharpness can turn negative.
        sharpness = 1 + GAIN * self.sharpen(words.questions)
        weights = (scores * sharpness).masked_fill(~real, -torch.inf).softmax(dim=-1)
        return weights @ values + self.count(2 * share - 1), weights.detach()

    def _read(self, sentences: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """How well each sentence matches each region, and how much it makes of each move."""
        steered = GAIN * self.steer(sentences)
        match = self.query(sentences) @ keys.mT / keys.shape[-1] ** 0.5
        return match + steered[..., :1], steered[..., 1:]

    def _move(self, marks: Tensor, step: Tensor) -> Tensor:
        """[…, K] and […, moves] → […, K]. With no grid, a mark can only stay."""
        if self.moves is None:
            return marks * step
        moved = torch.tensordot(marks, self.moves.to(marks.dtype), dims=1)  # […, K, moves]
        return (moved @ step[..., None])[..., 0]


def _moves(grid: tuple[int, int]) -> Tensor:
    """[K, K, moves]: whether that move leads from the first cell to the second."""
    cells = torch.cartesian_prod(*map(torch.arange, grid))
    return ((cells - cells[:, None])[:, :, None] == torch.tensor(MOVES)).all(dim=-1)
