"""Compiles the Triton kernels for an A100 and an H100 with no GPU, and reports what they use.

python -m benchmarks.kernel_resources > docs/kernel-resources.csv
"""

import csv
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, product
from multiprocessing import get_context
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from seesay_kernels import Adjacency, triton_path
from seesay_kernels.problem import Problem

CAPABILITIES = (80, 90)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
HEAD_SIZES = (32, 64, 128)  # the others are padded to these


def launches(dtype: torch.dtype, size: int, extras: bool) -> dict[str, triton_path.Launch]:
    """Every kernel, bare or with both bias and dropout."""
    x = torch.empty(1, 128, 12, size, dtype=dtype).transpose(1, 2)
    adjacency = Adjacency.from_segments(torch.zeros(128, dtype=torch.int32))
    table, integers = (torch.empty(12, 257), torch.empty(1, 128).int()) if extras else (None, None)
    tiles = adjacency.spans, adjacency.others, adjacency.bits
    problem = Problem(x, x, x, table, *tiles, integers, integers, integers, 1.0, 0.1 * extras)
    logsumexp = torch.empty(1, 12, 128)
    queries, keys = triton_path.backward_launches(problem, table, x, x, logsumexp, x, x, x)
    return {
        "forward": triton_path.forward_launch(problem, x, logsumexp),
        "decoding": triton_path.forward_launch(problem._replace(q=x[:, :, :1]), x, logsumexp),
        "backward_queries": queries,
        "backward_keys": keys,
    }


def resources(launch: triton_path.Launch, capability: int) -> dict[str, int]:
    # Triton asks its driver only which chip to compile for.
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled = launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.settings)
    with NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:
        cubin.write(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]),
        "shared_bytes": compiled.metadata.shared,
    }


def rows(capability: int) -> list[dict[str, object]]:
    return [
        {
            "chip": f"sm_{capability}",
            "dtype": str(dtype).removeprefix("torch."),
            "head_size": size,
            "bias_and_dropout": extras,
            "kernel": name,
            **resources(launch, capability),
        }
        for dtype, size, extras in product(DTYPES, HEAD_SIZES, (False, True))
        for name, launch in launches(dtype, size, extras).items()
    ]


if __name__ == "__main__":
    with ProcessPoolExecutor(len(CAPABILITIES), get_context("spawn")) as chips:
        table = list(chain(*chips.map(rows, CAPABILITIES)))
    writer = csv.DictWriter(sys.stdout, table[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(table)
