"""What a run leaves, what it refuses to touch, and how it meets failures."""

import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from seesay.errors import SeesayError
from seesay.models.folder import load_model
from seesay.training.job import read_job
from tests.toy_corpus import ToyCorpus
from tests.training.runs import assert_same_run, checkpoints, interrupt, metrics, write_shards

FORMAT_1 = Path(__file__).parent / "format-1"  # never write it again: it stands for users' runs


def test_a_finished_run_is_left_alone(run, job_file):
    output = run()
    assert sorted(path.name for path in output.iterdir() if path.name.startswith(".")) == []
    before = {file: file.stat().st_mtime_ns for file in output.rglob("*")}
    run()
    assert {file: file.stat().st_mtime_ns for file in output.rglob("*")} == before
    assert read_job(output / "job.yaml") == read_job(job_file, [f"output={output}"])


def test_a_run_can_be_made_longer_and_keeps_two_checkpoints(run):
    first = metrics(run())
    output = run("steps=13")
    assert metrics(output, "step") == list(range(1, 14))
    assert metrics(output)[:6] == first[:6]
    assert checkpoints(output) == [9, 12]


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_job_that_no_longer_fits_is_refused(run, tmp_path, interrupted):
    output, other = run(), write_shards(tmp_path / "other", ToyCorpus())
    if interrupted:
        interrupt(output, 6)
    for override, message in {
        "model.width=9": "model.width=15, not 9",
        "seed=1": "seed=0, not 1",
        "steps=7": "steps=8, not 7",
        f"data={other}": "other data",
        f"start_from={output}/checkpoints/step-000000003": "start_from=None",
        f"validation.data={other}": "validation.metric=None, not loss",
    }.items():
        with pytest.raises(SeesayError, match=message):
            run(override)
    assert len(metrics(output)) == 8


def test_a_checkpoint_of_a_newer_release_is_refused(run, tmp_path):
    output = shutil.copytree(FORMAT_1, tmp_path / "run")
    (output / "checkpoints/step-000000003/training.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(SeesayError, match="upgrade seesay"):
        run()


def test_a_checkpoint_of_format_1_resumes_unless_a_newer_setting_is_used(run, tmp_path):
    output = shutil.copytree(FORMAT_1, tmp_path / "run")
    for override, message in {
        "model.reads=text": "model.reads=all, not text",
        "optimizer.warmup_from=0.001": "optimizer.warmup_from=0.0, not 0.001",
    }.items():
        with pytest.raises(SeesayError, match=message):
            run(override)
    run()
    assert metrics(output) == pytest.approx(metrics(FORMAT_1), abs=1e-5)
    assert metrics(output, "step_s")[:3] == metrics(FORMAT_1, "step_s")[:3]


def test_a_checkpoint_of_format_2_resumes(run, tmp_path):
    sample = FORMAT_1.with_name("format-2")
    output = shutil.copytree(sample, tmp_path / "run")
    run()
    assert metrics(output) == pytest.approx(metrics(sample), abs=1e-5)
    assert metrics(output, "step_s")[:3] == metrics(sample, "step_s")[:3]


@pytest.mark.parametrize("zero", [2, *(pytest.param(z, marks=pytest.mark.system) for z in (0, 3))])
def test_a_loss_that_is_not_finite_stops_the_run(run, tmp_path, zero):
    with pytest.raises(SeesayError, match=r"at step \d .* lower optimizer.learning_rate"):
        run("optimizer.learning_rate=1e30", "checkpoint_every=1", "workers=2", f"zero={zero}")
    output = tmp_path / "run"
    assert not (output / "model").exists()
    assert checkpoints(output)[-1] == metrics(output, "step")[-1]
    last = load_model(max((output / "checkpoints").iterdir()))
    assert all(parameter.isfinite().all() for parameter in last.parameters())


def test_restarts_are_counted_only_since_the_last_checkpoint(run, capsys):
    calm = run("dropout=0.1", name="calm")
    assert_same_run(run("dropout=0.1", "max_restarts=2", crashes=[2, 2, 5, 5, 8]), calm)
    assert "Restart 2 of 2: crash at step 5" in capsys.readouterr().err
    with pytest.raises(SeesayError, match="training stopped: crash at step 5"):
        run("max_restarts=2", crashes=[5, 5, 5], name="hopeless")


def test_tensorboard_reads_each_step_once(run, held_out):
    validation = f"validation={{data: {held_out}, every: 4}}"
    output = run(validation, crashes=[6, 8], stops=[2])
    board = EventAccumulator(str(output / "tensorboard")).Reload()
    names = "loss learning_rate gradient_norm tokens_per_second data_wait_ratio memory_bytes"
    for name in names.split():
        assert [event.step for event in board.Scalars(name)] == list(range(1, 9))
        assert [event.value for event in board.Scalars(name)] == pytest.approx(
            metrics(output, name)
        )
    assert [event.step for event in board.Scalars("validation/loss")] == [4, 8]
    assert all(0 <= ratio <= 1 for ratio in metrics(output, "data_wait_ratio"))
    assert all(1e8 < size < 1e11 for size in metrics(output, "memory_bytes"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.local_features=regions", "reads the features 'regions'"),
        ("optimizer.rate_factors={encodr: 0}", "no part 'encodr'"),
        ("model.objective=relevance", "holds no dense annotation"),
        ("validation.data=nowhere", "nowhere holds no shards"),
        ("prepare={task: mnist-dialog}", "prepare=null"),
    ],
)
def test_a_job_that_cannot_work_starts_no_worker(run, tmp_path, override, message):
    with pytest.raises(SeesayError, match=message):
        run(override)
    assert not (tmp_path / "run/metrics.jsonl").exists()
