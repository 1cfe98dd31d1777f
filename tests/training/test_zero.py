"""However the work is split, the result is that of a plain loop."""

from dataclasses import replace

import pytest
import torch

from seesay import linear
from seesay.dialog import Turn
from seesay.shards import ShardSet
from seesay.training.job import read_job
from tests.toy_corpus import ToyCorpus
from tests.training.runs import (
    assert_matches_plain_pytorch,
    assert_same_run,
    interrupt,
    metrics,
    plain_run,
    weights,
    write_shards,
)

system = pytest.mark.system
STAGES = [0, 1, 2, 3]


@pytest.fixture(autouse=True)
def tiny_models_multiply_as_real_ones_do(monkeypatch):
    monkeypatch.setattr(linear, "LEAST_WORK", 1)


def test_the_job_leaves_a_rank_empty(job_file):
    job = read_job(job_file)
    slices = [ShardSet(job.data).batch(n, job.batch_size, job.seed, 1, 2) for n in range(job.steps)]
    assert any(all(dialog.turns[0].answer is None for dialog in dialogs) for dialogs in slices)


@pytest.mark.parametrize("zero", STAGES)
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("micro", [pytest.param("null", marks=system), 1])
def test_workers_stages_and_accumulation_change_nothing(run, job_file, workers, zero, micro):
    output = run(f"workers={workers}", f"zero={zero}", f"micro_batch_size={micro}")
    assert_matches_plain_pytorch(output, read_job(job_file))


@system
@pytest.mark.parametrize("zero", STAGES[1:])
def test_an_offloaded_optimizer_learns_and_resumes_alike(run, job_file, zero):
    settings = "workers=2", f"zero={zero}", "offload_optimizer=true", "micro_batch_size=1"
    assert_matches_plain_pytorch(run(*settings, stops=[4]), read_job(job_file))


@pytest.mark.parametrize(("workers", "zero"), [(1, 0), (2, 3)])
def test_a_run_resumes_with_other_workers_and_stages(run, job_file, workers, zero):
    output = run("workers=2", "zero=2")
    first_times = metrics(output, "step_s")[:3]
    interrupt(output, 6)
    assert_matches_plain_pytorch(run(f"workers={workers}", f"zero={zero}"), read_job(job_file))
    assert metrics(output, "step_s")[:3] == first_times  # so they were not run again


@system
@pytest.mark.parametrize("zero", STAGES)
def test_bf16_with_dropout_resumes_exactly(run, job_file, zero):
    settings = "workers=2", f"zero={zero}", "precision=bf16", "dropout=0.1", "micro_batch_size=1"
    calm = run(*settings, name="calm")
    assert_same_run(run(*settings, stops=[4], crashes=[8]), calm)
    assert metrics(calm) == pytest.approx(plain_run(read_job(job_file))[0], abs=0.3)


def test_zero_3_can_load_and_export_with_no_step_between(run):
    output = run("workers=2", "zero=3", "checkpoint_every=4")
    before = weights(output)
    interrupt(output, 0)
    torch.testing.assert_close(weights(run("workers=2", "zero=3")), before, atol=0, rtol=0)


@pytest.fixture
def crossmod(tiny_t5):
    sizes = "queries: 2, width: 16, heads: 2, feed_forward: 24, groups: 2"
    model = f"model={{name: crossmod, t5: {tiny_t5}, feature: grid, {sizes}}}"
    return [model, "steps=3", "optimizer.learning_rate=1e-3", "optimizer.rate_factors={}"]


@system
@pytest.mark.parametrize("zero", STAGES)
def test_crossmod_learns_alike_under_every_stage(run, job_file, crossmod, zero):
    output = run(*crossmod, "workers=2", f"zero={zero}", "micro_batch_size=1", stops=[2])
    assert_matches_plain_pytorch(output, read_job(job_file, crossmod))


@pytest.mark.parametrize(
    "settings",
    [
        ["zero=0"],
        pytest.param(["zero=2", "precision=bf16"], marks=system),
        pytest.param(["zero=3"], marks=system),
        pytest.param(["zero=3", "optimizer.rate_factors={t5: 0}"], marks=system),
    ],
    ids=" ".join,
)
def test_layers_that_run_again_draw_the_same_dropout(run, crossmod, settings):
    settings = [*crossmod, "workers=2", "dropout=0.2", *settings]
    assert_same_run(run(*settings, "checkpoint_activations=true"), run(*settings, name="kept"))


@system
def test_the_first_stage_learns_and_resumes_alike_under_zero_3(run, crossmod):
    """Its objective calls only parts of the model. Its classes are the micro-batch's tokens, so a
    plain loop over whole batches has another loss."""
    settings = *crossmod, "model.align=true", "workers=2"
    whole, parted = run(*settings, name="whole"), run(*settings, "zero=3", stops=[2])
    assert metrics(parted) == pytest.approx(metrics(whole), abs=1e-5)
    torch.testing.assert_close(weights(parted), weights(whole), atol=1e-4, rtol=0)


def test_fine_tuning_streams_only_the_annotated_dialogs(run, tmp_path):
    corpus = ToyCorpus(count=30)
    for number in (4, 17, 29):
        judged = Turn("what colour ?", "red", ("red", "blue", "two"), relevance=(1.0, 0.5, 0.0))
        corpus.dialogs[number] = replace(corpus.dialogs[number], turns=(judged,))
    data = write_shards(tmp_path / "dense", corpus)
    settings = f"start_from={run(name='first')}/model", "model.objective=relevance", "workers=2"
    output = run(*settings, f"data={data}", "steps=20")
    assert len(set(metrics(output, "tokens"))) == 1  # each step has all three
    assert metrics(output)[-1] < metrics(output)[0]
