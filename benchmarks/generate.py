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
from seesay.inference.request import Request
from seesay.inference.sampler import Decoding
from seesay.inference.scheduler import Scheduler
from seesay.models.crossmod import FlanT5

Requests = Sequence[tuple[Prompt, int]]  # with the tokens to write, the end token among them
Server = Callable[[Requests], list[int]]  # gives how many tokens it wrote for each

MAX_TOKENS = FlanT5.default_max_tokens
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

    def race(concurrent: int, servers: Sequence[Server]) -> list[tuple[float, int]]:
        """Each server's seconds for an answer, and the tokens that it wrote for all."""
        written: list[list[int]] = [[] for _ in servers]
        works = [partial(_count, *pair) for pair in zip(servers, written, strict=True)]
        totals = in_turns(works, requests[-2:], parts(concurrent), options)
        count = sum(map(len, parts(concurrent)))
        return [(s / count, sum(each[-count:])) for s, each in zip(totals, written, strict=True)]

    models = in_each_precision(ours, options)
    for concurrent in PARTS:
        servers = [_continuous(model, concurrent) for model in models.values()]
        peer = partial(_transformers, stock, concurrent)
        *found, (peer_s, peer_tokens) = race(concurrent, [*servers, peer])
        for precision, (seconds, count) in zip(models, found, strict=True):
            case = f"generate, {concurrent} at a time, {precision}"
            details: dict[str, float | str] = {"peer_in": options.precision}
            if precision == options.precision:
                details |= describe_floor(ours, servers[0], parts(concurrent), options)
            yield Result(
                case, "transformers", seconds, peer_s, details, {"tokens": (count, peer_tokens)}
            )

    if "int8" in models and ctranslate.installed():
        alone = FlanT5(replace(ours.config, reads="text"), models["int8"].t5, ours.vocabulary)
        modes = [ctranslate.CTranslate(stock.t5, workers=n) for n in {1, torch.get_num_threads()}]
        for concurrent in PARTS:
            fitting = [mode for mode in modes if mode.workers <= concurrent]
            peers = [partial(_ctranslate, mode, alone, concurrent) for mode in fitting]
            (seconds, count), *found = race(
                concurrent, [_continuous(alone.eval(), concurrent), *peers]
            )
            peer_s, peer_tokens = best = min(found)
            details = {"peer_in": "int8", "workers": str(fitting[found.index(best)].workers)}
            case = f"generate, {concurrent} at a time, int8, T5 alone"
            yield Result(
                case, "ctranslate2", seconds, peer_s, details, {"tokens": (count, peer_tokens)}
            )


def _count(serve: Server, written: list[int], requests: Requests) -> None:
    written += serve(requests)


def _continuous(model: FlanT5, slots: int) -> Server:
    scheduler, model.end_token = (
        Scheduler(model, slots, MAX_TOKENS),
        -1,
    )  # random weights end at random

    def serve(requests: Requests) -> list[int]:
        asked = (Request.of(model, prompt, decoding=Decoding(n)) for prompt, n in requests)
        return [completion.tokens for completion in scheduler.run(asked)]

    return serve


@torch.no_grad()
def _transformers(stock: Stock, size: int, requests: Requests) -> list[int]:
    written = []
    for start in range(0, len(requests), size):
        prompts, lengths = zip(*requests[start : start + size], strict=True)
        inputs = stock.t5_inputs(stock.collate(prompts).to(stock.device))
        rows = stock.t5.generate(**inputs, max_new_tokens=max(lengths), eos_token_id=None).tolist()
        written += [len(row[1 : 1 + length]) for row, length in zip(rows, lengths, strict=True)]
    return written


def _ctranslate(
    peer: ctranslate.CTranslate, ours: FlanT5, size: int, requests: Requests
) -> list[int]:
    written: list[int] = []
    for start in range(0, len(requests), size):
        prompts, lengths = zip(*requests[start : start + size], strict=True)
        texts = [tokens.for_t5() for tokens in ours.tokenize(prompts)]
        written += map(len, peer.generate(texts, lengths, may_end=False))
    return written
