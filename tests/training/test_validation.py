from dataclasses import replace

import pytest
import torch

from seesay.dialog import Turn
from seesay.errors import SeesayError
from seesay.evaluation import evaluate
from seesay.models.folder import load_model
from seesay.shards import ShardSet
from seesay.training.objectives import objective_for
from tests.toy_corpus import ToyCorpus
from tests.training.runs import assert_same_run, checkpoints, metrics, write_shards


@torch.no_grad()
def loss_of(folder, dialogs):
    objective = objective_for(load_model(folder, "cpu"))
    batch = objective.collate(list(dialogs))
    return float(objective(batch)) / batch.targets


@pytest.mark.parametrize("zero", [0, pytest.param(3, marks=pytest.mark.system)])
def test_validation_counts_each_dialog_once_and_leaves_training_alone(run, held_out, zero):
    settings = "workers=2", f"zero={zero}", "dropout=0.1", "micro_batch_size=1"
    output = run(*settings, f"validation={{data: {held_out}, every: 3}}")
    losses = [scores["loss"] for scores in metrics(output, "validation")]
    assert len(losses) == 3  # at steps 3 and 6, and at the end
    assert losses[1] == pytest.approx(
        loss_of(output / "checkpoints/step-000000006", ShardSet(held_out))
    )
    assert metrics(output) == metrics(run(*settings, name="plain"))


def test_a_run_stops_early_with_its_best_model_however_often_it_resumes(run, held_out):
    settings = "steps=200", f"validation={{data: {held_out}, every: 2, patience: 6}}"
    calm = run(*settings, name="calm")
    losses = [scores["loss"] for scores in metrics(calm, "validation")]
    best = 2 * (1 + losses.index(min(losses)))
    assert metrics(calm, "step")[-1] == best + 12 < 200
    assert loss_of(calm / "model", ShardSet(held_out)) == pytest.approx(min(losses))
    assert len(checkpoints(calm)) == 3 and checkpoints(calm)[0] == best
    assert_same_run(run(*settings, stops=[best + 5], crashes=[best + 1, best + 11]), calm)
    times = metrics(calm, "step_s")
    assert metrics(run(*settings, name="calm"), "step_s") == times  # it counts as finished


@pytest.fixture
def with_options(tmp_path):
    corpus, options = ToyCorpus(count=7), ("red", "blue", "two", "left of it")
    for number, dialog in enumerate(corpus.dialogs):
        turn = Turn(dialog.turns[0].question, options[number % 4], options, answer_index=number % 4)
        corpus.dialogs[number] = replace(dialog, turns=(turn,))
    return write_shards(tmp_path / "options", corpus)


@pytest.mark.system
@pytest.mark.parametrize(("metric", "best", "zero"), [("mrr", max, 3), ("mean", min, 0)])
def test_the_tasks_metric_can_choose_the_best(run, with_options, metric, best, zero):
    validation = f"validation={{data: {with_options}, every: 2, metric: {metric}}}"
    output = run(validation, "workers=2", f"zero={zero}")
    values = [scores[metric] for scores in metrics(output, "validation")]
    assert len(set(values)) > 1
    assert evaluate(load_model(output / "model"), str(with_options))[metric] == best(values)


def test_validation_can_take_only_some_dialogs(run, with_options):
    output = run(f"validation={{data: {with_options}, dialogs: 1, metric: mrr}}")
    (scores,) = metrics(output, "validation")
    losses = [loss_of(output / "model", [dialog]) for dialog in ShardSet(with_options)]
    assert pytest.approx(scores["loss"]) in losses
    assert scores["mrr"] == 1 / scores["mean"]  # as only for a single rank


def test_a_metric_that_the_task_lacks_is_refused_before_the_first_step(run, with_options, tmp_path):
    with pytest.raises(SeesayError, match=r"validation.metric is mmr, but it gave .*mrr"):
        run(f"validation={{data: {with_options}, metric: mmr}}")
    assert not (tmp_path / "run/metrics.jsonl").exists()
