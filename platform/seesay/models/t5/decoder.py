"""Decoding one token at a time, against keys and values that are computed once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seesay.errors import SeesayError
from seesay.models.attention import Cache
from seesay.models.packing import places_in_sequences
from seesay.models.t5.model import T5
from seesay.models.t5.vocabulary import Vocabulary
from seesay_kernels import Adjacency


class Encoded(NamedTuple):
    states: Tensor  # [1, T, width]: the encoder's output
    prompts: Tensor  # [T], on the CPU: the prompt that each state belongs to
    leads: Sequence[list[int]] = ()  # for each prompt, tokens that come before any scored option
    pointers: Tensor | None = None  # [prompts, memories]: see crossmod/pointer.py


class T5Decoder:
    """A slot is a batch item of the cache. On a GPU, a step is one CUDA graph over all slots."""

    def __init__(self, t5: T5, vocabulary: Vocabulary, slots: int, max_tokens: int) -> None:
        self.t5, self.start_token, self.end_token = t5, vocabulary.start, vocabulary.end
        shape = t5.shape
        size = shape.decoder_layers, 2, slots, shape.heads, max_tokens, shape.head_size
        self.cache = t5.embedding.weight.new_zeros(
            size
        )  # [layers, keys and values, slots, H, L, D]
        self.sources = self.cache[..., :0, :]  # the same for the prompts; grows with the longest
        self.written = [0] * slots
        self.prompts = [slice(0)] * slots  # the part of `sources` in use; forks share the object
        self.inputs = torch.zeros(3, slots, dtype=torch.int64, device=self.cache.device)
        self.graph: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def start(self, slots: Sequence[int], encoded: Encoded) -> None:
        if encoded.states.sum().isnan():  # in the cache, that would spoil other answers too
            raise SeesayError("the prompt gave NaN: check its features and the model's weights")
        lengths = encoded.prompts.bincount(minlength=len(slots))
        self._reserve(int(lengths.max()))
        places = places_in_sequences(encoded.prompts, lengths)
        rows, places = torch.stack([torch.tensor(slots)[encoded.prompts], places]).to(
            self.cache.device
        )
        for stored, source in zip(self.sources, self.t5.sources(encoded.states), strict=True):
            stored[:, rows, :, places] = torch.cat(list(source)).permute(2, 0, 1, 3)
        for slot, length in zip(slots, lengths.tolist(), strict=True):
            self.written[slot], self.prompts[slot] = 0, slice(length)

    def step(self, slots: Sequence[int], tokens: Sequence[int]) -> Tensor:
        # An idle slot sees no prompt, and writes where nothing will read it.
        last = self.cache.shape[-2] - 1
        inputs = [(0, min(written, last), 0) for written in self.written]
        for slot, token in zip(slots, tokens, strict=True):
            inputs[slot] = token, self.written[slot], self.prompts[slot].stop
            self.written[slot] += 1
        self.inputs.copy_(torch.tensor(inputs).T)
        if self.cache.is_cuda:
            return self.t5.head(self._replay()[list(slots)])
        count = max(slots) + 1
        _, place, source_length = map(max, zip(*inputs[:count], strict=True))
        hidden = self._decode(count, place + 1, source_length)
        return self.t5.head(hidden[list(slots)])

    def fork(self, sources: Sequence[int], slots: Sequence[int]) -> None:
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
        tokens, places, source_lengths = self.inputs[:, :count, None]
        cache = self.cache[:, :, :count, :, :length]
        sources = self.sources[:, :, :count, :, :source_length]
        cached, prompted = (torch.arange(x.shape[-2], device=x.device) for x in (cache, sources))
        masks = cached <= places[..., None], prompted < source_lengths[..., None]
        sees, sees_source = masks if cache.is_cpu else map(Adjacency.from_dense, masks)
        return self.t5.decode(
            tokens,
            sees,
            self.t5.decoder.bias(places, cached[None]),
            (source.unbind() for source in sources),
            sees_source,
            [Cache(keys, values, places[:, 0]) for keys, values in cache],
        )[:, 0]

    def _replay(self) -> Tensor:
        if self.graph is None:
            everything = len(self.written), self.cache.shape[-2], self.sources.shape[-2]
            self._decode(*everything)  # compiles the kernels, which a capture cannot
            graph = torch.cuda.CUDAGraph()
            # Other threads go on using the GPU meanwhile, to extract features.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self.graph = graph, self._decode(*everything)
        graph, hidden = self.graph
        graph.replay()
        return hidden

    def _reserve(self, length: int) -> None:
        if (capacity := self.sources.shape[-2]) < length:
            growth = max(1 << (length - 1).bit_length(), 64) - capacity
            self.sources = torch.nn.functional.pad(self.sources, (0, 0, 0, growth))
            self.graph = None
