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
from seesay.evaluation.plan import metrics_of
from seesay.models.folder import load_model, write_model
from seesay.shards import ShardWriter
from seesay.storage import Folder
from seesay.training.job import Job, Validation
from seesay.training.loader import DataLoader
from seesay.training.output import Best
from seesay.training.step import all_reduce
from seesay.training.zero import ZeroStrategy

LEAST_PICTURES = 10  # resampling fewer gives an interval that is far too narrow


class Validator:
    """Every rank must call each method."""

    def __init__(self, strategy: ZeroStrategy, job: Job, settings: Validation) -> None:
        self.strategy, self.settings = strategy, settings
        self.loader = DataLoader(str(settings.data), strategy.objective, job, settings.dialogs)
        self.metrics = metrics_of(self.loader.shards.task)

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
        if len(set(self.loader.order.pictures.tolist())) < LEAST_PICTURES:
            return scores, [-math.inf, math.inf]
        return scores, intervals.get(metric, [scores[metric]] * 2)

    def validate(self, step: int, best: Best | None) -> tuple[dict[str, float], Best]:
        """The scores, and the model to keep from now on."""
        (scores, (low, high)), metric = self.scores(), self.settings.metric
        sign = -1 if metric in ("loss", *self.metrics.lower_is_better) else 1
        if best is None or sign * scores[metric] > sign * best.value:
            return scores, Best(step, scores[metric])
        # A small set's best is mostly luck, and would cut training short at random.
        if self.settings.keep == "latest" and low <= best.value <= high:
            return scores, Best(step, best.value)
        return scores, best._replace(waited=best.waited + 1)

    @torch.no_grad()
    def _loss(self) -> float:
        strategy = self.strategy
        totals = torch.zeros(2, dtype=torch.float64, device=strategy.device)
        strategy.objective.eval()
        for batches in self.loader.batches(self.loader.epoch()):
            for batch, weight in batches:
                totals[0] += strategy.forward(batch.to(strategy.device)) * weight
                totals[1] += batch.targets * weight
        strategy.objective.train()
        loss, targets = all_reduce(strategy, totals)
        return float(loss / targets)

    def _task_metrics(self) -> dict[str, Any]:
        """On a whole copy in the first rank: under ZeRO-3, no rank could generate on its own."""
        weights = self.strategy.weights()
        shared: list[dict[str, Any]] = [{}]
        if self.strategy.rank == 0:
            with TemporaryDirectory() as folder:
                write_model(self.strategy.model, weights, Path(folder))
                model = load_model(folder, self.strategy.device)
                url = self._chosen_dialogs(f"{folder}/data")
                options = self.metrics.for_validation
                metrics = evaluate(model, url, precision=self.strategy.precision, **options)
            shared = [metrics]
        distributed.broadcast_object_list(shared)
        return shared[0]

    def _chosen_dialogs(self, scratch: str) -> str:
        """The URL of a shard set with only the dialogs that count."""
        shards = self.loader.shards
        if self.settings.dialogs is None:
            return shards.url
        manifest = replace(shards.manifest, features=dict(shards.features), shards=[])
        dialogs = (shards.read([index])[0] for index in self.loader.indices.tolist())
        ShardWriter(Folder(scratch), manifest).write(dialogs)
        return scratch
