from dataclasses import replace

import pytest
import yaml

from seesay.dialog import Turn
from seesay.training.job import read_job
from tests.toy_corpus import ToyCorpus
from tests.training.pool import pool
from tests.training.runs import write_shards


@pytest.fixture(autouse=True)
def no_outside_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(scope="session")
def job_file(tmp_path_factory):
    """A tiny job. Some dialogs have no answer, so that at times a rank has nothing to learn."""
    folder, corpus = tmp_path_factory.mktemp("job"), ToyCorpus(count=11)
    for number in (0, 3, 7):
        corpus.dialogs[number] = replace(corpus.dialogs[number], turns=(Turn("what is it ?"),))
    write_shards(folder / "shards", corpus)
    # Odd sizes, which two ranks cannot split evenly.
    sizes = {"width": 15, "word_width": 7, "heads": 3, "head_width": 5, "min_word_count": 1}
    job = {
        "output": str(folder / "unused"),
        "data": str(folder / "shards"),
        "model": {"name": "raanet", **sizes},
        "optimizer": {
            "learning_rate": 0.01,
            "warmup_steps": 2,
            "weight_decay": 0.1,
            "clip_norm": 0.5,
            "epsilon": 1e-5,  # or Adam blows up the rounding noise in gradients that are zero
            "rate_factors": {"head": 0.5, "embedding": 0},
        },
        "dropout": 0,
        "steps": 8,
        "batch_size": 3,
        "checkpoint_every": 3,
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


@pytest.fixture
def held_out(tmp_path):
    """Random answers, so that the loss on them soon rises."""
    corpus = ToyCorpus(count=18)
    corpus.dialogs = corpus.dialogs[11:]
    return write_shards(tmp_path / "held-out", corpus)


@pytest.fixture(scope="package")
def ranks():
    with pool() as ranks:
        yield ranks


@pytest.fixture
def run(ranks, job_file, tmp_path):
    """Runs the tiny job without Ray, into the folder `name`. Gives that folder."""

    def run(*overrides, name="run", **fate):
        ranks.train(read_job(job_file, [f"output={tmp_path / name}", *overrides]), **fate)
        return tmp_path / name

    return run
