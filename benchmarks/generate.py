"""Greedy answers, from text and image features to tokens, as long as the true answers."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from benchmarks.harness import Options, Result, compare, measure
from benchmarks.models import every_turn, twins
from benchmarks.stock import Stock
from seesay.dialog import Prompt
from seesay.inference.draft import Draft
from seesay.inference.generation import Decoding, Generator

Requests = Sequence[tuple[Prompt, int]]  # with the tokens to write, the end token among them


def run(options: Options) -> Iterator[Result]:
    ours, stock, dialogs = twins(options, 64, option_count=1)
    # Requests come from many users, so no two share a picture.
    turns = [every_turn([dialog])[n % 10] for n, dialog in enumerate(dialogs)]
    answers = [prompt.turn.answer or "" for prompt in turns]
    tokens = ours.vocabulary.encode(answers)
    everything = [(turn, len(tokens[text]) + 1) for turn, text in zip(turns, answers, strict=True)]

    for concurrent in (1, 16):
        requests = everything[: 10 if concurrent == 1 else None]
        generator = Generator(ours, ours.decoder(concurrent, 64), concurrent, 64)
        our_cost = measure(partial(_continuous, generator, requests), options)
        cost = measure(partial(_in_batches, stock, concurrent, requests), options)
        rate = round(len(requests) / our_cost.seconds, 1)
        case = f"generate, {concurrent} at a time"
        yield compare(case, "transformers", our_cost, cost, answers_per_s=rate)


def _continuous(generator: Generator, requests: Requests) -> None:
    generator.decoder.end_token = -1  # random weights end at random
    list(generator.run(Draft(generator.model, prompt, Decoding(n)) for prompt, n in requests))


@torch.no_grad()
def _in_batches(stock: Stock, size: int, requests: Requests) -> None:
    for start in range(0, len(requests), size):
        prompts, lengths = zip(*requests[start : start + size], strict=True)
        inputs = stock.t5_inputs(stock.collate(prompts).to(stock.device))
        stock.t5.generate(**inputs, max_new_tokens=max(lengths), eos_token_id=None).tolist()
