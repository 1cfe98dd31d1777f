"""The job files, for a few steps at a small size."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from seesay.models.folder import save_model
from seesay.shards import ShardSet
from seesay.training.job import read_job
from seesay.training.start import first_model
from tests.models.helpers import train
from tests.models.small_crossmod import FEATURES, album_dialogs, picture_dialogs
from tests.training.pool import pool
from tests.training.runs import metrics, plain_run, write_shards

CHECKOUT = Path(__file__).parents[2]
RECIPES = sorted(path.stem for path in CHECKOUT.glob("jobs/crossmod-*.yaml"))


@pytest.fixture(scope="module")
def small_job(tmp_path_factory, tiny_t5):
    folder = tmp_path_factory.mktemp("small")
    for feature, dialogs in (("cls", album_dialogs()), ("patches", picture_dialogs())):
        corpus = SimpleNamespace(features={feature: FEATURES[feature]}, dialogs=dialogs)
        write_shards(folder / feature, corpus)

    def read(name, *overrides):
        path = CHECKOUT / "jobs" / f"{name}.yaml"
        sizes = f"t5={tiny_t5} queries=2 width=16 heads=2 feed_forward=16 groups=1"
        small = [f"model.{size}" for size in sizes.split()]
        small += [f"data={folder / read_job(path).model.feature}", "prepare=null", "dropout=0"]
        return read_job(path, [*small, "steps=3", "batch_size=2", *overrides])

    return read


def test_each_row_of_the_docs_is_a_model_of_its_own():
    page = (CHECKOUT / "docs/papers.md").read_text().partition("\n## RAA-Net")[0]
    rows = re.findall(r"^\|.*\| `(model\..*)` \|$", page, re.M)
    comet = CHECKOUT / "jobs/crossmod-comet.yaml"
    assert len({read_job(comet, row.split()).model for row in ["", *rows]}) == 11


def test_the_papers_schedule():
    job = read_job(CHECKOUT / "jobs/crossmod-comet.yaml")
    rates = [job.optimizer.rate(step, job.steps) for step in (1, 1000, 2000, job.steps)]
    assert rates == pytest.approx([1e-4, 5.5e-4, 1e-3, 0], abs=1e-6)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_learns(name, small_job, tmp_path):
    job = small_job(name)
    shards = ShardSet(job.data)
    if job.start_from:
        save_model(first_model(small_job("crossmod-visdial"), shards), tmp_path)
        job = small_job(name, f"start_from={tmp_path}")
    rates = [job.optimizer.rate(step, 3) for step in range(1, 4)]
    losses = list(train(first_model(job, shards), list(shards), rates, job.optimizer))
    assert losses[-1] < losses[0]


@pytest.mark.system
def test_variants_learn_the_same_under_zero_3(small_job, tmp_path):
    common = "workers=2 zero=3 checkpoint_activations=true start_from=null optimizer.epsilon=1e-4"
    variants = ["comet model.pointer=true model.protocol=end-to-end", "comet model.reads=text"]
    with pool() as ranks:
        for n, (name, *more) in enumerate(map(str.split, [*variants, "visdial-dense"])):
            for precision, tolerance in (("fp32", 1e-5), ("bf16", 0.05)):
                output = f"output={tmp_path}/{n}-{precision}", f"precision={precision}"
                job = small_job(f"crossmod-{name}", *common.split(), *more, *output)
                ranks.train(job)
                assert metrics(job.output) == pytest.approx(plain_run(job)[0], rel=tolerance)
