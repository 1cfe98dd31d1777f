"""T5's KV cache, and a decoding step on it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from seesay.errors import SeesayError
from seesay.models.cuda_graphs import CudaGraph
from seesay.models.layers import LayerCache
from seesay.models.packing import positions_in_segments
from seesay.models.t5.model import T5, EncoderOutput
from seesay_kernels import KeyLengths


class T5Cache:
    """A slot is a batch item. On a GPU, a step is one CUDA graph over all slots."""

    def __init__(self, t5: T5, start_token: int, slots: int, max_tokens: int) -> None:
        self.t5, self.start_token = t5, start_token
        shape = t5.shape
        size = shape.decoder_layers, 2, slots, shape.heads, max_tokens, shape.head_size
        self.cache = t5.embedding.weight.new_zeros(size)  # [layers, 2, slots, H, L, D]
        self.sources = self.cache[..., :0, :]  # for cross-attention; grows with the longest prompt
        self.written = [0] * slots
        self.prompts = [slice(0)] * slots  # the part of `sources` in use; beams share the object
        self.inputs = torch.zeros(3, slots, dtype=torch.int64, device=self.cache.device)
        self.graph: CudaGraph | None = None

    def insert(self, slots: Sequence[int], encoded: EncoderOutput) -> list[int]:
        if encoded.states.sum().isnan():  # in the cache, that would spoil other answers too
            raise SeesayError("the prompt gave NaN: check its features and the model's weights")
        lengths = encoded.segment_ids.bincount(minlength=len(slots))
        self._reserve(int(lengths.max()))
        positions = positions_in_segments(encoded.segment_ids, lengths)
        rows = torch.tensor(slots)[encoded.segment_ids]
        rows, positions = torch.stack([rows, positions]).to(self.cache.device)
        sources = self.t5.cross_keys_and_values(encoded.states)
        for stored, source in zip(self.sources, sources, strict=True):
            stored[:, rows, :, positions] = torch.cat(list(source)).permute(2, 0, 1, 3)
        for slot, length in zip(slots, lengths.tolist(), strict=True):
            self.written[slot], self.prompts[slot] = 0, slice(length)
        return [self.start_token] * len(slots)

    def step(self, slots: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """The decoder's output for each slot's next token: [slots, width]"""
        # An idle slot sees no prompt, and writes where nothing will read it.
        last = self.cache.shape[-2] - 1
        inputs = [(0, min(written, last), 0) for written in self.written]
        for slot, token in zip(slots, tokens, strict=True):
            inputs[slot] = token, self.written[slot], self.prompts[slot].stop
            self.written[slot] += 1
        self.inputs.copy_(torch.tensor(inputs).T, non_blocking=True)
        if self.cache.is_cuda:
            return self._replay()[torch.tensor(slots).to(self.cache.device, non_blocking=True)]
        count = max(slots) + 1
        _, position, source_length = map(max, zip(*inputs[:count], strict=True))
        return self._decode(count, position + 1, source_length)[list(slots)]

    def reorder(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        taken = [(self.written[source], self.prompts[source]) for source in sources]
        cache = self.cache[..., : max(written for written, _ in taken), :]
        cache[:, :, list(slots)] = cache[:, :, list(sources)]
        # The beams of one answer have their prompt in common, so it is copied only once.
        copies = {
            slot: self.sources[:, :, source, :, prompt].clone()
            for source, slot, (_, prompt) in zip(sources, slots, taken, strict=True)
            if self.prompts[slot] is not prompt
        }
        for slot, (written, prompt) in zip(slots, taken, strict=True):
            self.written[slot], self.prompts[slot] = written, prompt
            if slot in copies:
                self.sources[:, :, slot, :, prompt] = copies[slot]

    @torch.inference_mode()  # a step is a thousand small operations, and this trims each
    def _decode(self, count: int, length: int, source_length: int) -> Tensor:
        """The first `count` slots' hidden states, from so much of each cache: [count, width]"""
        tokens, positions, source_lengths = self.inputs[:, :count]
        cache = self.cache[:, :, :count, :, :length]
        sources = self.sources[:, :, :count, :, :source_length]
        key_positions = torch.arange(length, device=cache.device)
        return self.t5.decode(
            tokens[:, None],
            KeyLengths(positions + 1, length),
            self.t5.decoder.bias(positions[:, None], key_positions[None]),
            (source.unbind() for source in sources),
            KeyLengths(source_lengths, source_length),
            [LayerCache(keys, values, positions) for keys, values in cache],
        )[:, 0]

    def _replay(self) -> Tensor:
        if self.graph is None:
            everything = len(self.written), self.cache.shape[-2], self.sources.shape[-2]
            self.graph = CudaGraph(partial(self._decode, *everything), self.cache.device)
        return self.graph.replay()

    def _reserve(self, length: int) -> None:
        if (capacity := self.sources.shape[-2]) < length:
            growth = max(1 << (length - 1).bit_length(), 64) - capacity
            self.sources = torch.nn.functional.pad(self.sources, (0, 0, 0, growth))
            self.graph = None
