"""The two switches of DeepSpeed's that no setting reaches still do what seesay needs."""

import os
import subprocess
import sys

ONE_STEP = """
import sys
from unittest.mock import patch

import deepspeed, torch
from deepspeed.ops.op_builder.builder import OpBuilder
from seesay.backends.deepspeed import initialize

store = torch.distributed.FileStore(sys.argv[1], 1)
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
model = torch.nn.Linear(2, 1)
config = {"train_micro_batch_size_per_gpu": 1, "managed_gradient_accumulation": False}
with (
    patch.object(deepspeed.ops, "_probe_compatible_ops") as probe,
    patch.object(OpBuilder, "jit_load") as build,
    patch.object(deepspeed.DeepSpeedEngine, "allreduce_gradients") as allreduce,
):
    engine = initialize(model, torch.optim.AdamW(model.parameters()), config)
    for forced in False, True:
        engine.enable_backward_allreduce |= forced
        engine.backward(engine(torch.ones(2)).sum())
        engine.step()
        print(f"probed {probe.called}, built {build.called}, reduced {allreduce.called}")
"""


def test_a_step_compiles_nothing_and_a_lone_rank_reduces_nothing(tmp_path):
    """In a new process, since DeepSpeed keeps its process group for good."""
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | alone | {"DS_ACCELERATOR": "cpu"}
    command = [sys.executable, "-c", ONE_STEP, tmp_path / "store"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert [line for line in lines if line.startswith("probed")] == [
        "probed False, built False, reduced False",
        "probed False, built False, reduced True",
    ]
