"""The job files, and the peer that the benchmark times."""

import re
from pathlib import Path

import pytest
import torch

from benchmarks import raanet_by_round
from benchmarks.harness import Options
from seesay.models.folder import save_model
from seesay.shards import ShardSet
from seesay.training.job import read_job
from seesay.training.objectives import objective_for
from seesay.training.start import first_model
from tests.models.helpers import train
from tests.toy_corpus import ToyCorpus, tiny_bert
from tests.training.pool import pool
from tests.training.runs import assert_matches_plain_pytorch, metrics, plain_run, write_shards

CHECKOUT = Path(__file__).parents[2]
VISDIAL = CHECKOUT / "jobs" / "raanet-visdial.yaml"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Overrides that make a recipe tiny."""
    folder, corpus = tmp_path_factory.mktemp("small"), ToyCorpus(options=True)
    (folder / "glove.txt").write_text("red 1 -1 0.5\n")
    model = f"width=15 word_width=3 head_width=5 min_word_count=1 glove={folder}/glove.txt"
    return [
        f"data={write_shards(folder / 'shards', corpus)}",
        *(f"model.{setting}" for setting in f"{model} local_features=patches".split()),
        *("prepare=null", "validation=null", "steps=4", "batch_size=3", "dropout=0"),
    ]


@pytest.fixture(scope="module")
def ranks():
    with pool() as ranks:
        yield ranks


def test_each_row_of_the_docs_is_a_model_of_its_own():
    page = (CHECKOUT / "docs/papers.md").read_text().partition("\n## RAA-Net")[2]
    rows = re.findall(r"^\|.*\| `(model\.\w+=.*)` \|$", page, re.M)
    assert len({read_job(VISDIAL, row.split()).model for row in ["", *rows]}) == 17


@pytest.mark.parametrize("name", ["visdial", "visdial-dense", "mnist-dialog"])
def test_a_recipe_learns(name, small, tmp_path):
    job = read_job(CHECKOUT / "jobs" / f"raanet-{name}.yaml", small)
    shards = ShardSet(job.data)
    if job.start_from:
        save_model(first_model(read_job(VISDIAL, small), shards), tmp_path)
        job = read_job(
            CHECKOUT / "jobs" / f"raanet-{name}.yaml", [*small, f"start_from={tmp_path}"]
        )
    rates = [job.optimizer.rate(step, 4) for step in range(1, 5)]
    losses = list(train(first_model(job, shards), list(shards), rates, job.optimizer))
    assert losses[-1] < losses[0]


@pytest.mark.system
@pytest.mark.parametrize(
    "variant",
    [
        "model.bert={bert} model.self_attention=false",
        "model.bert={bert} model.global_features=null checkpoint_activations=true",
        "model.decoder=generative model.objective=relevance checkpoint_activations=true",
        "model.reads=question",
        "model.tracker=true checkpoint_activations=true",
    ],
)
def test_variants_learn_the_same_under_zero_3(variant, small, ranks, tmp_path):
    # With a smaller epsilon, Adam blows up the rounding noise in gradients that are zero.
    overrides = [*small, "workers=2", "zero=3", "optimizer.epsilon=1e-4"]
    overrides += variant.format(bert=tiny_bert(tmp_path / "bert")).split()
    job = read_job(VISDIAL, [*overrides, f"output={tmp_path}/fp32"])
    ranks.train(job)
    assert_matches_plain_pytorch(job.output, job)
    job = read_job(VISDIAL, [*overrides, f"output={tmp_path}/bf16", "precision=bf16"])
    ranks.train(job)
    assert metrics(job.output) == pytest.approx(plain_run(job)[0], rel=0.05)


@pytest.mark.parametrize("decoder", raanet_by_round.DECODERS)
def test_the_benchmarks_peer_learns_the_same(decoder):
    ours, peer, dialogs = raanet_by_round.twins(Options(torch.device("cpu"), tiny=True), decoder, 2)
    results = []
    for side, model in (objective_for(ours.eval()), ours), (peer.eval(), peer):
        batch = side.collate(dialogs)
        loss = side(batch) / batch.targets
        results.append((loss, torch.autograd.grad(loss, model.embedding.weight)))
    torch.testing.assert_close(*results)
