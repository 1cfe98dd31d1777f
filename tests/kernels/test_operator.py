"""The operator among the rest of PyTorch."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from seesay_kernels import Adjacency, RelativeBias, adjacency_attention
from seesay_kernels.dropout import draw_seed
from seesay_kernels.ops import attend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def packed_text(length):
    """The differentiable inputs, positions, and an adjacency."""
    leaves = [torch.randn(1, 2, length, 32, device=DEVICE, requires_grad=True) for _ in range(3)]
    leaves.append(torch.randn(2, 21, device=DEVICE, requires_grad=True))
    index = torch.arange(length, device=DEVICE)
    return leaves, index[None] % 30, Adjacency.from_segments(index // 30)


def layer(q, k, v, table, positions, adjacency, backend="auto", dropout=0.0):
    bias = RelativeBias(table, positions, positions)
    return adjacency_attention(q, k, v, adjacency, None, backend, bias=bias, dropout=dropout).sin()


def with_gradients(function, leaves, *rest):
    out = function(*leaves, *rest)
    return out.detach(), *torch.autograd.grad(out.sum(), leaves)


def run_python(code, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    return subprocess.run([sys.executable, *code], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(triton, extras):
    (q, k, v, table), positions, adjacency = packed_text(70)
    table, positions, seed = (table, positions, draw_seed(q.device)) if extras else [None] * 3
    tiles = adjacency.spans, adjacency.others, adjacency.bits
    arguments = q, k, v, table, *tiles, positions, positions, seed, 0.2, 0.1 * extras, triton
    assert set(torch.library.opcheck(attend, arguments).values()) == {"SUCCESS"}


def test_opcheck_of_packing():
    sees = torch.rand(2, 70, 130, device=DEVICE) < 0.5
    results = torch.library.opcheck(torch.ops.seesay.pack_adjacency.default, (sees,))
    assert set(results.values()) == {"SUCCESS"}


@both_backends
@pytest.mark.parametrize("dense", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiles_once_with_no_graph_break(backend, dense):
    torch.compiler.reset()
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=True)
    for length in (70, 128, 9, 201):
        leaves, positions, adjacency = packed_text(length)
        rest = positions, adjacency.to_dense().contiguous() if dense else adjacency, backend
        torch.testing.assert_close(
            with_gradients(compiled, leaves, *rest),
            with_gradients(layer, leaves, *rest),
            atol=1e-4,
            rtol=1e-4,
        )


@both_backends
def test_checkpointing_repeats_the_dropout(backend):
    leaves, *rest = packed_text(70)
    results = []
    for function in (layer, lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False)):
        torch.manual_seed(0)
        results.append(with_gradients(function, leaves, *rest, backend, 0.3))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_lengths_do_not_recompile_the_kernels():
    from triton import knobs

    leaves, *rest = packed_text(70)
    with_gradients(layer, leaves, *rest)
    compiled = []
    with knobs.runtime.scope():
        knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
        for length in (17, 64, 128, 1000, 1024):
            leaves, *rest = packed_text(length)
            with_gradients(layer, leaves, *rest)
        assert compiled == []
        layer(*(x[..., :21].half() for x in leaves), *rest)
        assert len(compiled) == 1  # the hook does see a new dtype


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_cuda_graph_replays_with_new_inputs_and_new_dropout(dropout):
    leaves, positions, adjacency = packed_text(100)
    rest = positions, adjacency.to_dense(), "auto", dropout
    with_gradients(layer, leaves, *rest)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = with_gradients(layer, leaves, *rest)
    for seed in range(2):
        leaves[0].detach().normal_()
        rest[1].copy_(torch.rand(1, 100, 100) < 0.2)
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        expected = with_gradients(layer, leaves, *rest)
        torch.testing.assert_close(captured, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 5, 32)}, r"q must be \[B, H, Lq, D\]"),
        ({"v": torch.zeros(1, 2, 6, 32)}, r"k and v \[B, G, Lk, D\]"),
        (dict.fromkeys("kv", torch.zeros(1, 3, 5, 32)), "where G divides H"),
        ({"k": torch.zeros(1, 2, 5, 32).half()}, "share a floating dtype"),
        ({"k": torch.zeros(1, 2, 5, 32, device="meta")}, "on one device"),
        ({"adjacency": torch.ones(1, 5, 5)}, "must be bool"),
        ({"adjacency": torch.ones(1, 5, 6).bool()}, r"adjacency must be \[1 or 1, 5, 5\]"),
        ({"adjacency": torch.ones(3, 5, 5).bool()}, r"not \[3, 5, 5\]"),
        ({"backend": "cuda"}, "backend must be"),
        ({"dropout": 1.0}, "dropout must be"),
        ({"scale": 0.0}, "scale must be"),
        ({"bias": RelativeBias(torch.zeros(2, 4), *torch.zeros(2, 1, 5).int())}, r"2R \+ 1"),
        ({"bias": RelativeBias(torch.zeros(2, 3), *torch.zeros(2, 1, 5))}, "int32 or int64"),
        ({"bias": RelativeBias(torch.zeros(2, 3), *torch.zeros(2, 1, 4).int())}, "query_positions"),
        (dict.fromkeys("qkv", torch.zeros(1, 2, 5, 256)) | {"backend": "triton"}, "up to 128"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = dict.fromkeys("qkv", torch.zeros(1, 2, 5, 32))
    with pytest.raises(ValueError, match=message):
        adjacency_attention(**good | {"adjacency": torch.ones(1, 5, 5).bool()} | change)


def test_triton_on_the_cpu_needs_the_interpreter():
    code = """
import torch
from seesay_kernels import adjacency_attention
x = torch.zeros(1, 1, 2, 32)
adjacency_attention(x, x, x, torch.ones(1, 2, 2).bool(), backend="triton")
"""
    result = run_python(["-c", code], TRITON_INTERPRET="0")
    assert "ValueError: backend='triton' needs CUDA tensors" in result.stderr


@pytest.mark.system
def test_40000_packed_tokens_fit_in_2_gb_on_the_cpu():
    code = """
import torch
from seesay_kernels import Adjacency, RelativeBias, adjacency_attention
q, k, v, grad = (torch.randn(1, 12, 40_000, 64, requires_grad=True) for _ in range(4))
index = torch.arange(40_000)
bias = RelativeBias(torch.randn(12, 257, requires_grad=True), index[None], index[None])
adjacency_attention(q, k, v, Adjacency.from_segments(index // 140), bias=bias).backward(grad)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    peak_kib = int(run_python(["-c", code]).stdout)
    print("peak bytes of the whole process:", peak_kib * 1024)
    assert peak_kib * 1024 < 2e9


@pytest.mark.system
def test_every_configuration_compiles_within_shared_memory():
    result = run_python(["-m", "benchmarks.kernel_resources"], TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr
    rows = [line.split(",") for line in result.stdout.splitlines()[1:]]
    assert len(rows) == 2 * 3 * 3 * 2 * 4
    for chip, *configuration, shared_bytes in rows:
        assert int(shared_bytes) <= {"sm_80": 163, "sm_90": 227}[chip] * 1024, configuration
