"""Runs a model over a shard set, and gives the task's metrics."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from seesay.cluster import absolute_url
from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.evaluation.checks import check_data, check_model
from seesay.evaluation.files import written_to
from seesay.evaluation.loading import ready
from seesay.evaluation.plan import survey
from seesay.evaluation.predictor import Predictor
from seesay.evaluation.workers import predict_on_ray
from seesay.inference.generation import GREEDY, Decoding
from seesay.models.folder import load_model
from seesay.models.protocol import DialogModel
from seesay.scoring.bert_score import BertScore
from seesay.scoring.metrics import Metrics, Predictions
from seesay.scoring.tasks import METRICS
from seesay.shards import ShardSet
from seesay.tasks.source import require_positive

__all__ = ["BertScore", "Decoding", "evaluate"]

ROBERTA_LARGE = BertScore()


def evaluate(
    model: DialogModel | str | Path,
    url: str,
    swap_images: bool = False,
    *,
    workers: int = 1,
    batch_size: int = 64,  # in turns
    precision: str = "fp32",
    decoding: Decoding = GREEDY,
    protocol: str | None = None,
    candidates: int = 100,
    bert_score: BertScore | None = ROBERTA_LARGE,
    seed: int = 0,
    submission: Path | None = None,
    dst: Path | None = None,
    responses: Path | None = None,
) -> dict[str, Any]:
    """Asks each turn after the true earlier ones. The arguments are `seesay evaluate`'s options.

    `model` is a model, or its folder. `candidates=0` leaves out COMET's retrieval, and
    `bert_score=None` its BERTScore: they take most of the time.
    """
    require_positive("the batch size", batch_size)
    require_positive("the number of workers", workers)
    if candidates < 0 or candidates == 1:
        raise SeesayError(f"candidates is {candidates}: give 2 or more, or 0 for no retrieval")
    data = ShardSet(url)
    metrics = METRICS.get(data.task, Metrics)(bert_score, candidates, seed)
    metrics.study(data.texts())
    named = {"submission": submission, "dst": dst, "responses": responses}
    files = {name: Path(path) for name, path in named.items() if path}
    plan = survey(data, metrics)
    check_data(data, plan, metrics, files)

    if workers == 1:
        loaded = ready(model, precision, device=None)
    else:  # only to check it
        loaded = model if isinstance(model, DialogModel) else load_model(model, "cpu")
    check_model(loaded, data, plan, metrics, files, protocol, swap_images)
    pieces = plan.pieces(swap_images)
    decoding = replace(decoding, seed=seed if decoding.seed is None else decoding.seed)
    shown = ShardSet(absolute_url(str(url)), loaded.features)
    protocol = protocol or loaded.protocol
    predictor = Predictor(shown, metrics, batch_size, decoding, protocol)
    if workers == 1:
        predicted = predictor.run(loaded, pieces)
    else:
        predicted = predict_on_ray(predictor, model, precision, pieces, workers)
    del loaded  # so that the model is gone before BERTScore's is loaded

    with ExitStack() as stack:
        results = _paired(data, stack.enter_context(closing(predicted)))
        for name, path in files.items():
            results = stack.enter_context(closing(written_to(path, metrics.files[name], results)))
        return metrics.score(results)


def _paired(
    data: ShardSet, predicted: Iterable[Predictions]
) -> Iterator[tuple[Dialog, Predictions]]:
    pairs = zip(data.texts(), predicted, strict=True)
    yield from tqdm(pairs, "evaluate", len(data), leave=False, unit=" dialogs", disable=None)
