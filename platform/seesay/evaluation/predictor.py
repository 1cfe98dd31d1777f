"""Asks a model about pieces of a shard set, in this process or on Ray, and reads no others."""

import math
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from random import Random

import torch

from seesay.cluster import connect, map_on_actors, place
from seesay.dialog import Dialog, Prompt, single_step
from seesay.errors import SeesayError
from seesay.evaluation.plan import Piece
from seesay.inference.precision import for_inference
from seesay.inference.request import Completion, Request
from seesay.inference.sampler import Decoding
from seesay.inference.scheduler import complete
from seesay.models.folder import load_model, pinned_url
from seesay.models.interface import DialogModel
from seesay.shards import ShardSet
from seesay.tasks.metrics import Metrics, Predictions, ranks_from_scores
from seesay.tasks.ratios import Ratio
from seesay.training.objectives import objective_for


def ready(model: DialogModel | str | Path, precision: str, device: str | None) -> DialogModel:
    """A model in memory may be in training, so its weights are never converted in place."""
    if not isinstance(model, DialogModel):
        return for_inference(load_model(model, device), precision)
    model = model.to(device) if device else model
    return model if precision == "fp32" else for_inference(deepcopy(model), precision)


@dataclass(frozen=True)
class Predictor:
    data: ShardSet  # with the features that the model reads
    metrics: Metrics
    batch_size: int
    decoding: Decoding
    loss: bool = False

    def run(
        self, model: DialogModel, pieces: Iterable[Piece]
    ) -> Generator[Predictions, None, None]:
        training = model.training
        try:
            for piece in pieces:
                yield from self._predict(model.eval(), piece)
        finally:
            model.train(training)

    def run_on_ray(
        self, model: DialogModel | str | Path, precision: str, pieces: Sequence[Piece], workers: int
    ) -> Generator[Predictions, None, None]:
        """Workers load a model's folder themselves. A model in memory is sent to them."""
        source = model if isinstance(model, DialogModel) else pinned_url(model)

        def start() -> Callable[[Piece], list[Predictions]]:
            torch.set_num_threads(placement.threads)
            loaded = ready(source, precision, "cuda" if placement.on_gpus else "cpu")
            return lambda piece: list(self.run(loaded, [piece]))

        with connect():
            placement = place(min(workers, len(pieces)))
            kind = "GPU" if placement.on_gpus else "CPU"
            print(f"Evaluating on {placement.workers} {kind} worker(s)", file=sys.stderr)
            # At most one core is reserved, so that other actors on the node cannot block the run.
            cores = 0 if placement.on_gpus else math.floor(min(1, placement.cores) * 100) / 100
            share = {"num_gpus": int(placement.on_gpus), "num_cpus": cores}
            shares = [{**share, "scheduling_strategy": "SPREAD"}] * placement.workers
            with closing(map_on_actors(start, pieces, shares)) as results:
                yield from chain.from_iterable(results)

    def _predict(self, model: DialogModel, piece: Piece) -> list[Predictions]:
        metrics, results = self.metrics, [(d, Predictions({}, {})) for d in self._read(piece)]
        if model.generates:
            asked = [(Prompt(d, n), given) for d, given in results for n in metrics.written(d)]
            requests = [Request(metrics.steps(model, p), self._seeded(p)) for p, _ in asked]
            for (prompt, given), done in zip(asked, self._complete(model, requests), strict=True):
                given.written[prompt.round] = done.turn

        choices = [
            (metrics.ranking_prompt(Prompt(dialog, n), given.written.get(n)), turn, given)
            for dialog, given in results
            for n, turn in metrics.ranked(dialog).items()
        ]
        requests = [Request(single_step(prompt, turn.options)) for prompt, turn, _ in choices]
        ranked = self._complete(model, requests)
        for (prompt, turn, given), done in zip(choices, ranked, strict=True):
            given.ranks[prompt.round] = ranks_from_scores(turn, done.scores)
            given.chosen[prompt.round] = done.turn
        if self.loss:
            for _, about_one in groupby(results, lambda result: metrics.group(result[0])):
                dialogs, predictions = zip(*about_one, strict=True)
                predictions[0].loss = _loss(model, dialogs, self.batch_size)
        return [given for _, given in results]

    def _read(self, piece: Piece) -> list[Dialog]:
        if piece.lenders == list(piece.dialogs):
            return self.data.read(piece.dialogs)
        lenders = sorted(set(piece.lenders))
        lent = dict(zip(lenders, self.data.read(lenders), strict=True))
        dialogs = self._texts.read(piece.dialogs)
        return [
            self.metrics.swapped(d, lent[n].features)
            for d, n in zip(dialogs, piece.lenders, strict=True)
        ]

    @cached_property
    def _texts(self) -> ShardSet:
        return ShardSet(self.data.url, features=())

    def _complete(self, model: DialogModel, requests: Sequence[Request]) -> list[Completion]:
        done: list[Completion] = []
        try:
            done.extend(complete(model, requests, self.batch_size))  # keeps those before a fault
        except SeesayError as error:
            dialog, number, _ = requests[len(done)].prompt
            raise SeesayError(f"dialog {dialog.id}, round {number + 1}: {error}") from error
        return done

    def _seeded(self, prompt: Prompt) -> Decoding:
        """With one seed, all turns would be lucky or unlucky together."""
        key = self.decoding.seed, prompt.dialog.id, prompt.round, prompt.after_call
        return replace(self.decoding, seed=Random(repr(key)).getrandbits(63))


@torch.no_grad()
def _loss(model: DialogModel, dialogs: Sequence[Dialog], at_once: int) -> Ratio | None:
    """As in training: summed, and over how many targets."""
    objective = objective_for(model)
    found = list(filter(objective.examples, dialogs))
    batches = (objective.collate(found[n : n + at_once]) for n in range(0, len(found), at_once))
    parts = [(float(objective(batch.to(model.device))), batch.targets) for batch in batches]
    return Ratio(*map(sum, zip(*parts, strict=True))) if parts else None
