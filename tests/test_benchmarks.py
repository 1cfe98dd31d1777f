import json
import subprocess
import sys
from pathlib import Path

import pytest

# What a bare GPU machine lacks. transformers itself treats the last three as optional.
ABSENT = "ctranslate2 ray deepspeed pydantic msgspec webdataset fastapi h5py mlxtend"
ABSENT += " PIL torchvision timm"


def test_the_gpu_command_runs_at_tiny_sizes_with_only_pytorch_and_transformers(tmp_path):
    saved = tmp_path / "results.json"
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
sys.argv[1:] = ["gpu", "--json", "--out", "{saved}"]
runpy.run_module("benchmarks", run_name="__main__")
"""
    environment = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "PATH": ""}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent.parent,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    cases = {result["case"].replace("-", " ").replace(",", " ").split()[0] for result in results}
    patterns = {"graph", "packed", "tree", "query", "full", "build"}
    assert cases == patterns | {"train", "rank", "generate"}
    peers = {"eager", "sdpa", "transformers", "transformers-grouped", "raanet-by-round"}
    assert {r["peer"] for r in results} == peers
    assert json.loads(saved.read_text()) == results
    for result in results:
        assert result["work"], result["case"]
        for name, (ours, theirs) in result["work"].items():
            assert ours == pytest.approx(theirs, rel=1e-3), (result["case"], name)
            assert ours != 0


@pytest.mark.system
@pytest.mark.parametrize(
    ("arguments", "peers"),
    [
        (["dialog", "--cases=vlm rank"], ["transformers-cached"]),
        (["shards", "--cases=stream"], ["webdataset"] * 2),
        (["finetune", "--cases=questions"], ["transformers-cached", "trl"]),
    ],
    ids=["dialog", "shards", "finetune"],
)
def test_the_other_peers_do_the_same_work(arguments, peers):
    command = [sys.executable, "-m", "benchmarks", *arguments, "--tiny", "--json"]
    results = json.loads(subprocess.check_output(command, cwd=Path(__file__).parent.parent))
    assert [result["peer"] for result in results] == peers
    for ours, theirs in (pair for result in results for pair in result["work"].values()):
        assert 0 != ours == pytest.approx(theirs, rel=1e-4)
