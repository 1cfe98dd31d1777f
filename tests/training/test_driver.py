"""Real runs, on one private Ray."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

from seesay.cluster import connect
from seesay.errors import SeesayError
from seesay.models.folder import load_model
from seesay.shards import ShardSet, ShardWriter
from seesay.shards.manifest import Manifest
from seesay.shards.store import Store
from seesay.training.driver import train
from seesay.training.job import read_job
from tests.toy_corpus import ToyCorpus
from tests.training.runs import metrics, plain_run, weights

system = pytest.mark.system


@pytest.fixture(scope="module")
def finished(job_file, tmp_path_factory):
    """Gives the output of the tiny job with some overrides. Each is run once."""

    @cache
    def run(*overrides):
        output = tmp_path_factory.mktemp("run")
        train(read_job(job_file, [f"output={output}", *overrides]))
        return output

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        with connect():
            yield run


def interrupted_copy(output, target):
    """`output` as a run leaves it that is killed while it writes the checkpoint of step 6."""
    shutil.copytree(output, target)
    shutil.rmtree(target / "model")
    (target / "checkpoints/step-000000006/config.json").unlink()
    return target


def assert_matches_plain_pytorch(output, job_file):
    losses, expected = plain_run(read_job(job_file))
    assert metrics(output, "step") == list(range(1, 9))
    assert metrics(output) == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(weights(output), dict(expected), atol=1e-4, rtol=0)


def test_the_job_leaves_a_rank_empty(job_file):
    job = read_job(job_file)
    slices = [ShardSet(job.data).batch(n, job.batch_size, job.seed, 1, 2) for n in range(job.steps)]
    assert any(all(dialog.turns[0].answer is None for dialog in dialogs) for dialogs in slices)


@pytest.mark.parametrize(
    ("workers", "zero"),
    [(2, 2), *(pytest.param(*c, marks=system) for c in [(1, 0), (2, 0), (2, 1), (1, 3), (2, 3)])],
)
def test_workers_and_stages_do_not_change_the_result(finished, job_file, workers, zero):
    output = finished(f"workers={workers}", f"zero={zero}")
    assert_matches_plain_pytorch(output, job_file)
    assert not load_model(output / "model").training


@pytest.mark.parametrize(
    ("workers", "zero"), [(1, 0), *(pytest.param(2, zero, marks=system) for zero in (1, 3))]
)
def test_a_run_resumes_with_other_workers_and_stages(finished, job_file, tmp_path, workers, zero):
    first = finished("workers=2", "zero=2")
    output = interrupted_copy(first, tmp_path / "run")
    train(read_job(job_file, [f"output={output}", f"workers={workers}", f"zero={zero}"]))
    assert_matches_plain_pytorch(output, job_file)
    assert metrics(output, "step_s")[:3] == metrics(first, "step_s")[:3]  # so they were not rerun


@system
@pytest.mark.parametrize("zero", [0, 2, 3])
def test_bf16_with_dropout_resumes_exactly(finished, job_file, tmp_path, zero):
    overrides = ["workers=2", f"zero={zero}", "precision=bf16", "dropout=0.1"]
    first = finished(*overrides)
    output = interrupted_copy(first, tmp_path / "run")
    train(read_job(job_file, [f"output={output}", *overrides]))
    assert metrics(output) == metrics(first)
    torch.testing.assert_close(weights(output), weights(first), atol=0, rtol=0)
    assert metrics(output) == pytest.approx(plain_run(read_job(job_file))[0], abs=0.3)


def test_a_finished_run_is_left_alone(finished, job_file):
    output = finished("workers=2", "zero=2")
    before = {file: file.stat().st_mtime_ns for file in output.rglob("*")}
    assert train(read_job(job_file, [f"output={output}"])) == f"{output}/model"
    assert {file: file.stat().st_mtime_ns for file in output.rglob("*")} == before
    assert read_job(output / "job.yaml").model == read_job(job_file).model


@system
def test_a_run_can_be_made_longer_and_keeps_two_checkpoints(finished, job_file, tmp_path):
    first = finished("workers=2", "zero=2")
    output = shutil.copytree(first, tmp_path / "run")
    train(read_job(job_file, [f"output={output}", "steps=13"]))
    assert metrics(output, "step") == list(range(1, 14))
    assert metrics(output)[:6] == metrics(first)[:6]
    kept = sorted(folder.name for folder in (output / "checkpoints").iterdir())
    assert kept == ["step-000000009", "step-000000012"]


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_job_that_no_longer_fits_is_refused(finished, job_file, tmp_path, interrupted):
    output = finished("workers=2", "zero=2")
    if interrupted:
        output = interrupted_copy(output, tmp_path / "run")
    other = ToyCorpus()
    manifest = Manifest(task="jsonl", settings={}, features=other.features)
    ShardWriter(Store(tmp_path / "other"), manifest).write(other.dialogs)
    for override, message in {
        "model.width=9": "model.width=15, not 9",
        "seed=1": "seed=0, not 1",
        "steps=7": "steps=8, not 7",
        f"data={tmp_path}/other": "other data",
    }.items():
        with pytest.raises(SeesayError, match=message):
            train(read_job(job_file, [f"output={output}", override]))
    assert len(metrics(output)) == 8


def test_a_checkpoint_of_a_newer_release_is_refused(finished, job_file, tmp_path):
    output = interrupted_copy(finished("workers=2", "zero=2"), tmp_path / "run")
    (output / "checkpoints/step-000000003/training.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(SeesayError, match="upgrade seesay"):
        train(read_job(job_file, [f"output={output}"]))


@system
@pytest.mark.parametrize("zero", [0, 2])
def test_a_loss_that_is_not_finite_stops_the_run(finished, job_file, tmp_path, zero):
    overrides = ["optimizer.learning_rate=1e30", "checkpoint_every=1", "workers=2", f"zero={zero}"]
    with pytest.raises(SeesayError, match=r"at step \d .* lower optimizer.learning_rate"):
        train(read_job(job_file, [f"output={tmp_path}", *overrides]))
    assert not (tmp_path / "model").exists()
    last = max((tmp_path / "checkpoints").iterdir())
    assert last.name == f"step-{metrics(tmp_path, 'step')[-1]:09d}"
    assert all(parameter.isfinite().all() for parameter in load_model(last).parameters())


def test_a_workers_error_is_one_line(finished, job_file, tmp_path):
    with pytest.raises(SeesayError, match="reads the features 'regions'") as raised:
        train(read_job(job_file, [f"output={tmp_path}", "model.local_features=regions"]))
    assert "\n" not in str(raised.value)


@system
def test_an_unforeseen_error_leaves_its_traceback(finished, job_file, tmp_path):
    (tmp_path / "model").write_text("a file in the model folder's place")
    with pytest.raises(SeesayError, match=r"NotADirectoryError: .*error-worker-0.txt"):
        train(read_job(job_file, [f"output={tmp_path}", "steps=1"]))
    assert "Traceback" in (tmp_path / "error-worker-0.txt").read_text()


@system
def test_a_checkpoint_of_format_1_resumes(finished, job_file, tmp_path):
    """The stored run must never be written again: it stands for those that users have."""
    stored = Path(__file__).parent / "format-1"
    output = shutil.copytree(stored, tmp_path / "run")
    train(read_job(job_file, [f"output={output}"]))
    assert metrics(output) == pytest.approx(metrics(stored), abs=1e-5)
    assert metrics(output, "step_s")[:3] == metrics(stored, "step_s")[:3]


def test_prepared_data_must_be_the_data_to_train_on(job_file):
    with pytest.raises(SeesayError, match="prepare=null"):
        train(read_job(job_file, ["prepare={task: mnist-dialog}"]))
