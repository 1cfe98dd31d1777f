import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Triton reads this when a kernel is defined, so it is set before any test imports one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

CHECKOUT = Path(__file__).parent.parent


def missing(reason):
    """Skip on a user's machine. CI has everything, so there it is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared_data():
    folder = CHECKOUT.parent / "shared" / "data"
    if not folder.is_dir():
        missing("needs the real data samples in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def program():
    def find(name):
        return shutil.which(name) or missing(f"needs {name} on PATH")

    return find


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    """A folder with a random Flan-T5 two layers deep, and the real tokenizer."""
    from transformers import AutoTokenizer

    from benchmarks.models import TINY_T5, random_t5

    folder = tmp_path_factory.mktemp("tiny-t5")
    torch.manual_seed(0)
    random_t5(TINY_T5).save_pretrained(folder)
    AutoTokenizer.from_pretrained("google/flan-t5-small").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def twins():
    """A tiny fp32 `CrossMod`, the same weights on stock transformers, and three dialogs."""
    from benchmarks.harness import Options
    from benchmarks.models import twins

    torch.manual_seed(0)
    ours, stock, dialogs = twins(Options(torch.device("cpu"), tiny=True), 3)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return ours.to(device), stock.to(device), dialogs
