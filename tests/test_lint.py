"""`make lint` keeps other libraries' private names in backends/."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PRIVATE = {
    "import torch\n\nprint(torch.cpu._is_avx2_supported())\n": "SLF001",
    "from ray._private import worker\n\nprint(worker)\n": "PLC2701",
    "import ray._private.worker as worker\n\nprint(worker)\n": "PLC2701",
    "import torch\n\nprint(torch.ops.quantized.linear_dynamic)\n": "TID251",
    "import torch\n\nprint(torch.ops.mkldnn)\n": "TID251",
    "from deepspeed.ops import adam\n\nprint(adam)\n": "TID251",
    "from unittest.mock import patch\n\nprint(patch)\n": "TID251",
}
OUTSIDE = [
    "platform/seesay/training/new.py",
    "platform/seesay_cli/new.py",
    "kernels/seesay_kernels/new.py",
    "serving/seesay_serving/new.py",
]


def broken_rules(source, path):
    command = [sys.executable, "-m", "ruff", "check", "--output-format=json", "--stdin-filename"]
    run = subprocess.run(
        [*command, path], input=source, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True
    )
    rules = {finding["code"] for finding in json.loads(run.stdout)}
    assert run.returncode == bool(rules)
    return rules


@pytest.mark.parametrize("source", PRIVATE, ids=lambda source: source.split("\n")[0])
def test_a_private_name_passes_only_in_backends(source):
    assert broken_rules(source, "platform/seesay/backends/new.py") == set()
    for path in OUTSIDE:
        assert PRIVATE[source] in broken_rules(source, path), path
