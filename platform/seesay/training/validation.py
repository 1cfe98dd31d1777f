"""Scores the model in the course of a run, and keeps track of its best."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from msgspec.structs import replace
from torch import distributed

from seesay.errors import SeesayError
from seesay.evaluation import evaluate
from seesay.models.folder import load_model, write_model
from seesay.shards import ShardWriter
from seesay.shards.store import Store
from seesay.training.feed import Feed
from seesay.training.job import Job, Validation
from seesay.training.output import Best
from seesay.training.step import sum_over_ranks
from seesay.training.zero import ZeroEngine

LOWER_IS_BETTER = ("loss", "mean")  # VisDial's mean is a rank
LEAST_PICTURES = 10  # resampling fewer gives an interval that is far too narrow


class Validator:
    """Every rank must call each method."""

    def __init__(self, engine: ZeroEngine, job: Job, settings: Validation) -> None:
        self.engine, self.settings = engine, settings
        self.feed = Feed(str(settings.data), engine.model, job, settings.dialogs)

    def scores(self) -> tuple[dict[str, float], list[float]]:
        """All of them, and the 95% interval of the one that decides."""
        metric, scores, intervals = self.settings.metric, {"loss": self._loss()}, {}
        if metric != "loss":
            metrics = self._task_metrics()
            scores = {name: v for name, v in metrics.items() if isinstance(v, int | float)} | scores
            intervals = metrics.get("intervals", {})
        if not math.isfinite(scores.get(metric, math.nan)):
            found = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
            raise SeesayError(f"validation.metric is {metric}, but it gave {found}")
        if len(set(self.feed.order.pictures.tolist())) < LEAST_PICTURES:
            return scores, [-math.inf, math.inf]
        return scores, intervals.get(metric, [scores[metric]] * 2)

    @torch.no_grad()
    def _loss(self) -> float:
        engine = self.engine
        totals = torch.zeros(2, dtype=torch.float64, device=engine.device)
        engine.engine.eval()
        for parts in self.feed.batches(self.feed.epoch()):
            for batch, weight in parts:
                totals[0] += engine.forward(batch.to(engine.device)) * weight
                totals[1] += batch.targets * weight
        engine.engine.train()
        loss, targets = sum_over_ranks(engine, totals)
        return float(loss / targets)

    def _task_metrics(self) -> dict[str, Any]:
        """On a whole copy in the first rank: under ZeRO-3, no rank could generate on its own."""
        weights = self.engine.weights()
        shared: list[dict[str, Any]] = [{}]
        if self.engine.rank == 0:
            with TemporaryDirectory() as folder:
                write_model(self.engine.model, weights, Path(folder))
                model = load_model(folder, self.engine.device)
                url = self._chosen_dialogs(f"{folder}/data")
                # COMET's retrieval and BERTScore would take far longer than all the rest.
                metrics = evaluate(
                    model, url, precision=self.feed.job.precision, candidates=0, bert_score=None
                )
            shared = [metrics]
        distributed.broadcast_object_list(shared)
        return shared[0]

    def _chosen_dialogs(self, scratch: str) -> str:
        """The URL of a shard set with only the dialogs that count."""
        shards = self.feed.shards
        if self.settings.dialogs is None:
            return shards.url
        manifest = replace(shards.manifest, features=dict(shards.features), shards=[])
        dialogs = (shards.read([index])[0] for index in self.feed.indices.tolist())
        ShardWriter(Store(scratch), manifest).write(dialogs)
        return scratch


def updated(
    best: Best | None, step: int, scores: dict[str, float], interval: list[float], rule: Validation
) -> Best:
    sign, value = -1 if rule.metric in LOWER_IS_BETTER else 1, scores[rule.metric]
    if best is None or sign * value > sign * best.value:
        return Best(step, value)
    # A small set's best is mostly luck, and would cut training short at random.
    as_good = rule.keep == "latest" and interval[0] <= best.value <= interval[1]
    return Best(step, best.value) if as_good else best._replace(waited=best.waited + 1)
