"""Scores the model in the course of a run, and keeps track of its best."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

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


class Validator:
    """Every rank must call each method."""

    def __init__(self, engine: ZeroEngine, job: Job, settings: Validation) -> None:
        self.engine, self.settings = engine, settings
        self.feed = Feed(str(settings.data), engine.model, job, settings.dialogs)

    def scores(self) -> dict[str, float]:
        scores = {"loss": self._loss()}
        if self.settings.metric != "loss":
            scores = self._task_metrics() | scores
        if not math.isfinite(scores.get(self.settings.metric, math.nan)):
            found = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
            raise SeesayError(f"validation.metric is {self.settings.metric}, but it gave {found}")
        return scores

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

    def _task_metrics(self) -> dict[str, float]:
        """On a whole copy in the first rank: under ZeRO-3, no rank could generate on its own."""
        weights = self.engine.weights()
        shared: list[dict[str, float]] = [{}]
        if self.engine.rank == 0:
            with TemporaryDirectory() as folder:
                write_model(self.engine.model, weights, Path(folder))
                model = load_model(folder, self.engine.device)
                url = self._chosen_dialogs(f"{folder}/data")
                # COMET's retrieval and BERTScore would take far longer than all the rest.
                metrics = evaluate(
                    model, url, precision=self.feed.job.precision, candidates=0, bert_score=None
                )
            shared = [{name: v for name, v in metrics.items() if isinstance(v, int | float)}]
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


def updated(best: Best | None, step: int, scores: dict[str, float], metric: str) -> Best:
    sign = -1 if metric in LOWER_IS_BETTER else 1
    if best is None or sign * scores[metric] > sign * best.value:
        return Best(step, scores[metric])
    return best._replace(waited=best.waited + 1)
