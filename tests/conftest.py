import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

# Triton reads this when a kernel is defined, so it is set before any test imports one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

CHECKOUT = Path(__file__).parent.parent
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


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


@pytest.fixture(scope="session", autouse=True)
def feature_caches(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEESAY_CACHE", str(folder := tmp_path_factory.mktemp("caches")))
        yield (folder / str(number) for number in count())


@pytest.fixture(autouse=True)
def feature_cache(feature_caches, monkeypatch):
    monkeypatch.setenv("SEESAY_CACHE", str(folder := next(feature_caches)))
    return folder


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


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """The folder of a small ViT with random weights."""
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    folder = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ViTModel(ViTConfig(num_hidden_layers=2, patch_size=112, **sizes)).save_pretrained(folder)
    ViTImageProcessor().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def browser(program):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)


@pytest.fixture
def twins():
    """A tiny fp32 `CrossMod`, the same weights on stock transformers, and three dialogs."""
    from benchmarks.harness import Options
    from benchmarks.models import twins

    torch.manual_seed(0)
    ours, stock, dialogs = twins(Options(torch.device("cpu"), tiny=True), 3)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return ours.to(device), stock.to(device), dialogs


@pytest.fixture(scope="session")
def tiny_vlms(tmp_path_factory):
    """Gives a family's folder: a model of transformers' with random weights, and its processor."""
    from benchmarks.vlms import tiny_internvl, tiny_smolvlm

    makers = {"smolvlm": tiny_smolvlm, "internvl": tiny_internvl}
    return cache(lambda family: makers[family](tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def uv(program):
    return lambda *words: subprocess.run([program("uv"), "-q", *words], cwd=CHECKOUT, check=True)


@pytest.fixture(scope="session")
def wheel(uv, tmp_path_factory):
    uv("build", "--out-dir", folder := tmp_path_factory.mktemp("wheel"))
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def installed(uv, wheel, tmp_path_factory):
    """The command, from an environment with the wheel and only its dependencies."""
    folder = tmp_path_factory.mktemp("installed")
    uv("export", "--frozen", "--no-hashes", "--no-emit-project", "-o", folder / "locked.txt")
    uv("venv", "--python", sys.executable, folder / "env")
    uv("pip", "install", "--python", folder / "env", "-c", folder / "locked.txt", wheel)
    yield folder / "env/bin/seesay"
    shutil.rmtree(folder / "env")  # gigabytes, which pytest would keep for three sessions


@pytest.fixture(scope="session")
def demo(installed, tmp_path_factory):
    """A finished quick demo, with all that it started and the ports that those exposed."""
    import psutil

    from tests.processes import exposed_ports, family, is_serving, survivors

    folder = tmp_path_factory.mktemp("demo")
    started, exposed, looks = set(), set(), 0
    with (folder / "log").open("w") as log:
        run = subprocess.Popen([installed, "demo", "--quick"], cwd=folder, stdout=log, stderr=log)
        while run.poll() is None:
            with suppress(psutil.NoSuchProcess, AssertionError):  # at times nothing listens
                started.update(processes := family(run.pid))
                exposed.update(exposed_ports(processes))
                looks += is_serving(processes)
            time.sleep(0.5)
    output = (folder / "log").read_text()
    assert run.returncode == 0, output
    assert looks
    out = folder / "runs" / "demo"
    image = out / "data" / "test" / "images" / "test-00000.png"
    left = survivors(started)
    return SimpleNamespace(out=out, output=output, exposed=exposed, left=left, image=image)
