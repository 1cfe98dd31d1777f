"""Runs a model over a shard set or a user's file, and gives the task's metrics."""

from collections.abc import Iterator, Mapping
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
from seesay.evaluation.questions import opened
from seesay.evaluation.review import Review
from seesay.evaluation.workers import predict_on_ray
from seesay.files import user_path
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
    url: str | Path,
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
    predictions: str | Path | None = None,
    report: str | Path | None = None,
    loss: bool = False,
    images: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    skip_bad: bool = False,
) -> dict[str, Any]:
    """Asks each turn after the true earlier ones. The arguments are `seesay evaluate`'s options.

    `model` is a model, or its folder. `candidates=0` leaves out COMET's retrieval, and
    `bert_score=None` its BERTScore: they take most of the time.
    """
    require_positive("the batch size", batch_size)
    require_positive("the number of workers", workers)
    if candidates < 0 or candidates == 1:
        raise SeesayError(f"candidates is {candidates}: give 2 or more, or 0 for no retrieval")
    named = {"submission": submission, "dst": dst, "responses": responses}
    files = {name: user_path(path) for name, path in named.items() if path}
    review = Review(predictions, report)
    seeded = seed if decoding.seed is None else decoding.seed
    decoding = replace(decoding, seed=seeded, confidence=review.wanted)

    with ExitStack() as stack:
        questions = stack.enter_context(opened(str(url), model, images, columns, skip_bad))
        data = questions.shards
        metrics = METRICS.get(data.task, Metrics)(bert_score, candidates, seed)
        metrics.study(data.texts())
        plan = survey(data, metrics)
        check_data(data, plan, metrics, files)
        if (review.wanted or loss) and not metrics.pairs:
            raise SeesayError(f"{data.task} dialogs have no --predictions, --report or --loss")

        if workers == 1:
            loaded = ready(model, precision, device=None)
        else:  # only to check it
            loaded = model if isinstance(model, DialogModel) else load_model(model, "cpu")
        check_model(loaded, data, plan, metrics, files, protocol, swap_images)
        paired = swap_images and metrics.pairs
        pieces = (plan.pieces(swap_images=False) if paired else []) + plan.pieces(swap_images)
        shown = ShardSet(absolute_url(questions.url), loaded.features)
        protocol = protocol or loaded.protocol
        predictor = Predictor(shown, metrics, batch_size, decoding, protocol, loss)
        if workers == 1:
            predicted = predictor.run(loaded, pieces)
        else:
            predicted = predict_on_ray(predictor, model, precision, pieces, workers)
        del loaded  # so that the model is gone before BERTScore's is loaded

        stack.enter_context(closing(predicted))
        results = review.noting(_paired(data, predicted, not paired), metrics)
        unswapped = metrics.tally(results) if paired else None
        results = _paired(data, predicted, last=True) if paired else results
        for name, path in files.items():
            results = stack.enter_context(closing(written_to(path, metrics.files[name], results)))
        if unswapped:
            figures = metrics.figures(metrics.tally(results), unswapped)
        else:
            figures = metrics.score(results)
        review.write(questions, metrics.figures(unswapped) if unswapped else figures)
        return figures


def _paired(
    data: ShardSet, predicted: Iterator[Predictions], last: bool
) -> Iterator[tuple[Dialog, Predictions]]:
    """One pass over the set. The last runs `predicted` out, which lets go of the model."""
    pairs = zip(data.texts(), predicted, strict=last)
    yield from tqdm(pairs, "evaluate", len(data), leave=False, unit=" dialogs", disable=None)
