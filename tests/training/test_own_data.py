"""From a user's file to a model with one command: the recipes, epochs and the first stage."""

import json
from pathlib import Path

import pytest
import torch

import seesay
from seesay.errors import SeesayError
from seesay.evaluation import evaluate
from seesay.shards import ShardSet
from seesay.tasks.metrics import Metrics
from seesay.training.data import resolved
from seesay.training.job import Validation, read_job
from seesay.training.output import Best
from seesay.training.validation import Validator
from tests.data.helpers import noise
from tests.toy_corpus import tiny_bert
from tests.training.runs import assert_same_run, metrics, weights

JOBS = Path(__file__).parents[2] / "jobs"
RECIPES = "own-data.yaml", "own-data-raanet.yaml"


@pytest.fixture
def own_job(tmp_path, tiny_vit, tiny_t5):
    """A recipe on ten pictures with four questions each, with tiny pretrained models."""
    rows = ["image,question,answer"]
    for n in range(10):
        noise(n).save(tmp_path / f"{n}.png")
        rows += [f"{n}.png,question {q}?,answer {(n + q) % 3}" for q in range(4)]
    (file := tmp_path / "a: #1.csv").write_text("\n".join(rows))

    def job(recipe, *overrides, name="run"):
        small = [f"prepare.features=['patches={tiny_vit}', 'cls={tiny_vit}']", "batch_size=16"]
        if recipe == "own-data.yaml":
            small += [f"model.t5={tiny_t5}", "align.epochs=2", "model.width=16"]
        else:
            small += [f"model.bert={tiny_bert(tmp_path / 'bert')}"]
        places = (
            f"prepare.dialogs={file}",
            f"prepare.images={tmp_path}",
            f"output={tmp_path / name}",
        )
        return read_job(JOBS / recipe, [*places, *small, *overrides])

    return job


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_command_prepares_holds_out_and_trains_for_epochs(ranks, own_job, tmp_path, recipe):
    name = "run [1] *"
    ranks.train(job := own_job(recipe, "epochs=2", "checkpoint_every=1", name=name))
    output = tmp_path / name
    assert [len(ShardSet(output / "data" / split)) for split in ("train", "val")] == [36, 4]
    assert metrics(output, "step") == [1, 2, 3, 4, 5, 6]
    assert len(metrics(output, "validation")) == 2
    assert len(list(output.glob("checkpoints/*"))) <= 3
    assert [path.parent for path in output.glob("**/model/config.json")] == [output / "model"]
    assert not list(output.glob("**/.*"))
    assert "accuracy" in evaluate(output / "model", job.prepare["dialogs"])
    before = metrics(output, "step_s")
    ranks.train(job)
    ranks.train(read_job(output / "job.yaml"))
    assert metrics(output, "step_s") == before


def test_everything_can_be_trained_on_for_so_many_steps(ranks, own_job, tmp_path):
    ranks.train(own_job(RECIPES[1], "prepare.holdout=0", "validation=null", "steps=2"))
    assert len(ShardSet(tmp_path / "run/data")) == 40
    assert metrics(tmp_path / "run", "step") == [1, 2]


def test_the_first_stage_is_a_job_of_its_own_that_never_answers(ranks, own_job, tmp_path):
    plain = "validation=null", "steps=2"
    ranks.train(job := own_job(RECIPES[0], *plain))
    ranks.train(resolved(own_job(RECIPES[0], *plain, name="first")).first_stage())
    aligned = tmp_path / "first/align"
    assert metrics(aligned) == metrics(tmp_path / "run/align")
    ranks.train(
        own_job(RECIPES[0], *plain, "align=null", f"start_from={aligned}/model", name="two")
    )
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "two"), atol=0, rtol=0)
    with pytest.raises(SeesayError, match="T5 has not learnt"):
        seesay.load(aligned / "model")
    with pytest.raises(SeesayError, match="T5 has not learnt"):
        evaluate(aligned / "model", job.prepare["dialogs"])


@pytest.mark.system
def test_a_run_resumes_in_either_stage(ranks, own_job, tmp_path):
    settings = RECIPES[0], "steps=8", "checkpoint_every=1", "validation=null", "workers=2"
    ranks.train(own_job(*settings, name="calm"))
    with pytest.raises(SeesayError, match="crash at step 2"):
        ranks.train(own_job(*settings, "max_restarts=0"), crashes=[2])
    assert not (tmp_path / "run/metrics.jsonl").exists()
    with pytest.raises(SeesayError, match="crash at step 7"):
        ranks.train(own_job(*settings, "max_restarts=0"), crashes=[7])
    with pytest.raises(SeesayError, match=r"align\.epochs=2\.0, not 3"):
        ranks.train(own_job(*settings, "align.epochs=3"))
    ranks.train(own_job(*settings))
    assert_same_run(tmp_path / "run", tmp_path / "calm")
    assert json.loads((tmp_path / "run/model/config.json").read_text())["config"]["align"] is False


@pytest.mark.parametrize("recipe", RECIPES)
def test_without_dialogs_a_recipe_trains_on_shards(recipe):
    job = read_job(JOBS / recipe)
    assert (job.prepare, job.data, job.validation.data) == (
        None,
        "data/mine/train",
        "data/mine/val",
    )
    with pytest.raises(SeesayError, match=r"prepare\.images needs prepare\.dialogs=FILE"):
        read_job(JOBS / recipe, ["prepare.images=photos"])


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        (
            0,
            "model.tracker=true",
            "model.tracker is a setting of raanet, and this job trains cross",
        ),
        (1, "model.t5=x", "model.t5 is a setting of crossmod, and this job trains raanet"),
        (1, "align.epochs=1", "align is a stage of crossmod"),
        (0, "model.reads=text", "align needs reads=all.*set align=null"),
        (0, "align={batch_size: 2}", "align.steps is missing"),
        (0, "epochs=0", "epochs is 0"),
        (0, "validation.every=day", "validation.every is 'day'"),
    ],
)
def test_a_wrong_key_is_named(recipe, override, message):
    with pytest.raises(SeesayError, match=message):
        read_job(JOBS / RECIPES[recipe], [override])


@pytest.mark.parametrize(("keep", "steps"), [("best", [1, 1, 1, 4]), ("latest", [1, 2, 2, 4])])
def test_the_latest_is_kept_unless_it_is_clearly_worse_than_the_best(keep, steps):
    validator, best, kept = object.__new__(Validator), None, []  # with no model to score
    validator.settings, validator.metrics = Validation(metric="accuracy", keep=keep), Metrics
    for step, value in enumerate([0.50, 0.46, 0.42, 0.51], 1):
        validator.scores = lambda v=value: ({"accuracy": v}, [v - 0.05, v + 0.05])
        _, best = validator.validate(step, best)
        kept.append(best.step)
    assert kept == steps and best == Best(4, 0.51)
