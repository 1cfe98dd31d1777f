from dataclasses import replace
from functools import cache

import pytest
import torch

import seesay
from benchmarks.models import TINY_BLOCKS
from seesay.models.crossmod import CrossMod
from seesay.models.folder import save_model
from seesay.prepare import prepare
from seesay.shards import ShardSet
from tests.serving.live import encoded, live
from tests.toy_corpus import tiny_raanet

FEATURES = ["grid=resnet18,size=64,layer=2,cells=2"]


@pytest.fixture(scope="session")
def mnist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mnist")
    counts = {"train": 0, "val": 0, "test": 8}
    prepare({"task": "mnist-dialog", "grid": 2, **counts, "features": FEATURES}, folder)
    return folder / "test"


@pytest.fixture(scope="session")
def model_folder(mnist, tmp_path_factory):
    """An untrained model. It serves as well as any: its words change with all that it is given."""
    folder = tmp_path_factory.mktemp("served") / "model"
    save_model(tiny_raanet(ShardSet(mnist), local_features="grid"), folder)
    return folder


@pytest.fixture(scope="session")
def albums(tmp_path_factory):
    folder = tmp_path_factory.mktemp("albums")
    counts = {"train": 0, "val": 0, "test": 2, "memories": 20}
    prepare({"task": "comet-generated", **counts, "features": FEATURES}, folder)
    return folder / "test"


@pytest.fixture(scope="session")
def crossmod(tiny_t5, tmp_path_factory):
    """Loads an untrained cross-modulation model for a shard set."""

    @cache
    def load(data, **settings):
        torch.manual_seed(0)
        config = replace(TINY_BLOCKS, t5=tiny_t5, feature="grid", **settings)
        folder = tmp_path_factory.mktemp("crossmod") / "model"
        save_model(CrossMod.create(config, ShardSet(data)), folder)
        return seesay.load(folder, precision="fp32")

    return load


@pytest.fixture(scope="session")
def assistant(model_folder):
    return seesay.load(model_folder, precision="fp32")


@pytest.fixture(scope="session")
def pictures(mnist):
    return sorted((mnist / "images").iterdir())


@pytest.fixture(scope="session")
def bodies(pictures):
    return [{"image": encoded(picture), "question": "what is its color?"} for picture in pictures]


@pytest.fixture(scope="session")
def served(model_folder):
    with live(seesay.load(model_folder, precision="fp32")) as served:
        yield served


@pytest.fixture(scope="session")
def client(served):
    return served.client
