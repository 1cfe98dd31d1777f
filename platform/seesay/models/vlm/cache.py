"""A decoder-only model's keys and values, for the answers that are being written."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from seesay.models.vlm.prompt import ChatPrompt
from seesay_kernels import KeyLengths

GROWTH = 128  # tokens


class SlotCache:
    """A slot is a batch item. It is as large as the slots in use need, and no larger for long."""

    def __init__(self) -> None:
        self.storage = torch.zeros(0, 2, 0, 0, 0, 0)  # [layers, 2, slots, H, tokens, D]
        self.lengths: dict[int, int] = {}
        self.prefilled: dict[int, Tensor] = {}  # the last hidden states of the newest prompts

    def insert(self, slots: Sequence[int], prefilled: Sequence[ChatPrompt]) -> list[int]:
        for slot, prompt in reversed(list(zip(slots, prefilled, strict=True))):  # so it grows once
            assert prompt.states is not None and prompt.hidden is not None
            layers, _, heads, length, size = prompt.states.shape
            if not self.storage.numel():
                self.storage = prompt.states.new_zeros(layers, 2, 0, heads, 0, size)
            self._grow(slot + 1, length)
            self.storage[:, :, slot, :, :length] = prompt.states
            self.lengths[slot], self.prefilled[slot] = length, prompt.hidden
        return [prompt.tokens[-1] for prompt in prefilled]

    def reorder(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        moves = dict(zip(slots, sources, strict=True))
        self._grow(max(slots) + 1, longest := max(self.lengths[source] for source in sources))
        used = self.storage[..., :longest, :]
        used[:, :, list(slots)] = used[:, :, list(sources)]
        self.lengths |= {slot: self.lengths[source] for slot, source in moves.items()}
        origins = {slot: slot for slot in self.prefilled} | moves
        self.prefilled = {n: self.prefilled[m] for n, m in origins.items() if m in self.prefilled}

    def states(self, slot: int) -> Tensor:
        """[layers, 2, H, tokens, D]"""
        return self.storage[:, :, slot, :, : self.lengths[slot]]

    def step(self, slots: Sequence[int]) -> "Step":
        """Room for one more token in each of `slots`, which are all that are in use."""
        # A slot that is idle, or just prefilled, writes where nothing will read it.
        positions = [0] * (max(slots) + 1)
        for slot in slots:
            positions[slot] = self.lengths[slot]
            self.lengths[slot] += slot not in self.prefilled
        count, length = len(positions), max(positions) + 1
        if self.storage.shape[2] * self.storage.shape[4] > 4 * (count + 4) * (length + GROWTH):
            self.storage = self.storage[:, :, :count, :, :length].clone()
        self._grow(count, length)
        return Step(self.storage[:, :, :count, :, :length], positions)

    def _grow(self, slots: int, tokens: int) -> None:
        more_slots = max(slots - self.storage.shape[2], 0)
        more_tokens = (
            tokens + GROWTH - self.storage.shape[4] if tokens > self.storage.shape[4] else 0
        )
        if more_slots or more_tokens:
            self.storage = F.pad(self.storage, (0, 0, 0, more_tokens, 0, 0, 0, more_slots))


class Step:
    """One token for each batch item, which sees itself and the cache before it."""

    def __init__(self, cache: Tensor, positions: list[int]) -> None:
        self.layers = [tuple(layer) for layer in cache]
        self.positions = torch.tensor(positions, device=cache.device)[:, None]
        self.sees = KeyLengths(self.positions[:, 0] + 1, cache.shape[-2])
        self._where = self.positions[:, None, None].expand_as(cache[0, 0, :, :, :1])

    def with_earlier(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        return keys.scatter_(2, self._where, k), values.scatter_(2, self._where, v)
