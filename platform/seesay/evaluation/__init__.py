"""Runs a model over a shard set or a user's file, and gives the task's metrics."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from seesay.dialog import Dialog
from seesay.errors import SeesayError, require_positive
from seesay.evaluation.plan import check_model, metrics_for, survey
from seesay.evaluation.predictor import Predictor, ready
from seesay.evaluation.questions import opened
from seesay.evaluation.report import Review, written_to
from seesay.inference.sampler import GREEDY, Decoding
from seesay.models.folder import load_model
from seesay.models.interface import DialogModel
from seesay.shards import ShardSet
from seesay.storage import absolute_url
from seesay.tasks.comet.bert_score import BertScore
from seesay.tasks.metrics import Predictions

__all__ = ["BertScore", "Decoding", "evaluate"]


def evaluate(
    model: DialogModel | str | Path,
    url: str | Path,
    swap_images: bool = False,
    *,
    workers: int = 1,
    batch_size: int = 64,  # in turns
    precision: str = "fp32",
    decoding: Decoding = GREEDY,
    seed: int = 0,
    predictions: str | Path | None = None,
    report: str | Path | None = None,
    loss: bool = False,
    images: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    skip_bad: bool = False,
    **task_options: Any,
) -> dict[str, Any]:
    """Asks each turn after the true earlier ones. The arguments are `seesay evaluate`'s options.

    `model` is a model, or its folder. `task_options` are those of the task's `Metrics`.
    """
    require_positive("the batch size", batch_size)
    require_positive("the number of workers", workers)
    review = Review(predictions, report)
    seeded = seed if decoding.seed is None else decoding.seed
    decoding = replace(decoding, seed=seeded, confidence=review.wanted)

    with ExitStack() as stack:
        questions = stack.enter_context(opened(str(url), model, images, columns, skip_bad))
        data = questions.shards
        metrics, files = metrics_for(data, seed, task_options)
        metrics.study(data.texts())
        plan = survey(data, metrics, files)
        if (review.wanted or loss) and not metrics.pairs:
            raise SeesayError(f"{data.task} dialogs have no --predictions, --report or --loss")

        if workers == 1:
            loaded = ready(model, precision, device=None)
        else:  # only to check it
            loaded = model if isinstance(model, DialogModel) else load_model(model, "cpu")
        check_model(loaded, data, plan, metrics, files, swap_images)
        if loaded.reads_chats and not decoding.max_tokens:  # or it may ramble for 2,048 tokens
            enough = max(DialogModel.default_max_tokens, plan.answer_bytes + 1)
            decoding = replace(decoding, max_tokens=min(enough, loaded.default_max_tokens))
        paired = swap_images and metrics.pairs
        pieces = (plan.pieces(swap_images=False) if paired else []) + plan.pieces(swap_images)
        shown = ShardSet(absolute_url(questions.url), loaded.features)
        predictor = Predictor(shown, metrics, batch_size, decoding, loss)
        if workers == 1:
            predicted = predictor.run(loaded, pieces)
        else:
            predicted = predictor.run_on_ray(model, precision, pieces, workers)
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
