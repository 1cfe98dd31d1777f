"""Greedy answers, as long as the true ones: from image features and text, and from text alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from benchmarks import ctranslate
from benchmarks.floor import describe_floor
from benchmarks.harness import Options, Result, in_turns
from benchmarks.models import in_each_precision, twins
from benchmarks.stock import Stock
from seesay.dialog import Prompt
from seesay.inference.draft import MAX_TOKENS, Draft
from seesay.inference.generation import Decoding, Generator
from seesay.models.crossmod import CrossMod

Requests = Sequence[tuple[Prompt, int]]  # with the tokens to write, the end token among them
Server = Callable[[Requests], object]

PARTS = {1: (6, 5), 16: (2, 48)}  # for so many at a time: how many parts, of how many requests
TINY_PARTS = {1: (1, 2), 16: (1, 20)}


def run(options: Options) -> Iterator[Result]:
    ours, stock, dialogs = twins(options, 22 if options.tiny else 98, option_count=1)
    # Requests come from many users, so no two share a picture.
    prompts = [Prompt(dialog, n % 10) for n, dialog in enumerate(dialogs)]
    answers = [prompt.turn.answer or "" for prompt in prompts]
    tokens = ours.vocabulary.encode(answers)
    lengths = [min(len(tokens[text]) + 1, MAX_TOKENS) for text in answers]
    requests = list(zip(prompts, lengths, strict=True))

    def parts(concurrent: int) -> list[Requests]:
        count, size = (TINY_PARTS if options.tiny else PARTS)[concurrent]
        return [requests[n * size : (n + 1) * size] for n in range(count)]

    def race(concurrent: int, servers: Sequence[Server]) -> list[float]:
        """Each server's seconds for an answer."""
        totals = in_turns(servers, requests[-2:], parts(concurrent), options)
        return [total / sum(map(len, parts(concurrent))) for total in totals]

    models = in_each_precision(ours, options)
    for concurrent in PARTS:
        servers = [_continuous(model, concurrent) for model in models.values()]
        *times, peer_s = race(concurrent, [*servers, partial(_transformers, stock, concurrent)])
        for precision, seconds in zip(models, times, strict=True):
            case = f"generate, {concurrent} at a time, {precision}"
            details: dict[str, float | str] = {"peer_in": options.precision}
            if precision == options.precision:
                details |= describe_floor(ours, servers[0], parts(concurrent), options)
            yield Result(case, "transformers", seconds, peer_s, details)

    if "int8" in models and ctranslate.installed():
        alone = CrossMod(replace(ours.config, reads="text"), {}, models["int8"].t5, ours.vocabulary)
        modes = [ctranslate.CTranslate(stock.t5, workers=n) for n in {1, torch.get_num_threads()}]
        for concurrent in PARTS:
            fitting = [mode for mode in modes if mode.workers <= concurrent]
            peers = [partial(_ctranslate, mode, alone, concurrent) for mode in fitting]
            seconds, *times = race(concurrent, [_continuous(alone.eval(), concurrent), *peers])
            details = {"peer_in": "int8", "workers": str(fitting[times.index(min(times))].workers)}
            case = f"generate, {concurrent} at a time, int8, T5 alone"
            yield Result(case, "ctranslate2", seconds, min(times), details)


def _continuous(model: CrossMod, slots: int) -> Server:
    generator = Generator(model, model.decoder(slots, MAX_TOKENS), slots, MAX_TOKENS)
    generator.decoder.end_token = -1  # random weights end at random

    def serve(requests: Requests) -> None:
        for draft in generator.run(Draft(model, prompt, Decoding(n)) for prompt, n in requests):
            assert draft.tokens == draft.decoding.max_tokens, draft.outcome

    return serve


@torch.no_grad()
def _transformers(stock: Stock, size: int, requests: Requests) -> None:
    for start in range(0, len(requests), size):
        prompts, lengths = zip(*requests[start : start + size], strict=True)
        inputs = stock.t5_inputs(stock.collate(prompts).to(stock.device))
        stock.t5.generate(**inputs, max_new_tokens=max(lengths), eos_token_id=None).tolist()


def _ctranslate(peer: ctranslate.CTranslate, ours: CrossMod, size: int, requests: Requests) -> None:
    for start in range(0, len(requests), size):
        prompts, lengths = zip(*requests[start : start + size], strict=True)
        texts = [script.for_t5() for script in ours.collator.scripts(prompts)]
        assert tuple(map(len, peer.generate(texts, lengths, may_end=False))) == lengths
