"""How fast a CPU could do some work, if the linear layers were all that it had to run."""

from collections.abc import Callable, Sequence, Sized
from contextlib import ExitStack
from functools import cache, partial

import torch
from torch import Tensor, nn

from benchmarks.harness import Options, measure
from seesay.backends import onednn
from seesay.backends.onednn import Avx2Linear, Avx512Linear

SIDE = 2048
FAR_BEYOND_CACHE = 2**27  # numbers


@cache
def peaks(options: Options) -> tuple[float, float]:
    """The operations a second of a plain matmul, and the bytes a second of a plain sum."""
    square, long = torch.randn(SIDE, SIDE, dtype=options.dtype), torch.ones(FAR_BEYOND_CACHE)
    matmuls = (partial(matmul, square, square) for matmul in (torch.mm, onednn.linear))
    matmul_s = min(measure(matmul, options).seconds for matmul in matmuls)
    return 2 * SIDE**3 / matmul_s, long.nbytes / measure(long.sum, options).seconds


def describe_floor[Part: Sized](
    model: nn.Module, work: Callable[[Part], object], parts: Sequence[Part], options: Options
) -> dict[str, float]:
    """For a request. A layer takes its arithmetic or the reading of its weights, if longer."""
    layers = [layer for layer in model.modules() if isinstance(layer, Avx2Linear | Avx512Linear)]
    if options.tiny or not layers:
        return {}
    (flops, bytes_per_s), times_s = peaks(options), []

    def count(layer: Avx2Linear | Avx512Linear, inputs: tuple[Tensor]) -> None:
        arithmetic = 2 * inputs[0].numel() * len(layer.weight)
        size = layer.weight.numel() * options.dtype.itemsize
        times_s.append(max(arithmetic / flops, size / bytes_per_s))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(count))
        for part in parts:
            work(part)
    return {
        "floor_ms": round(1e3 * sum(times_s) / sum(map(len, parts))),
        "peak_gflop_per_s": round(flops / 1e9),
        "peak_gb_per_s": round(bytes_per_s / 1e9),
    }
