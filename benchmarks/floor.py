"""How fast a CPU could do some work, if the linear layers were all that it had to run."""

from collections.abc import Callable, Sequence, Sized
from contextlib import ExitStack
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from benchmarks.harness import Options, measure
from seesay.inference.cpu_layers import Fp32Linear

Part = TypeVar("Part", bound=Sized)

SIDE = 2048
FAR_BEYOND_CACHE = 2**27  # numbers


@cache
def peaks() -> tuple[float, float]:
    """The fp32 operations a second of a plain product, and the bytes a second of a plain sum."""
    square, long = torch.randn(SIDE, SIDE), torch.ones(FAR_BEYOND_CACHE)
    options = Options(torch.device("cpu"))
    onednn = partial(torch.ops.mkldnn._linear_pointwise, square, square, None, "none", [], "")
    product_s = min(measure(work, options).seconds for work in (partial(square.mm, square), onednn))
    return 2 * SIDE**3 / product_s, long.nbytes / measure(long.sum, options).seconds


def describe_floor(
    model: nn.Module, work: Callable[[Part], object], parts: Sequence[Part]
) -> dict[str, float]:
    """For a request. A layer takes its arithmetic or the reading of its weights, if longer."""
    (flops, bytes_per_s), times_s = peaks(), []

    def count(layer: Fp32Linear, inputs: tuple[Tensor]) -> None:
        arithmetic = 2 * inputs[0].numel() * len(layer.weight)
        times_s.append(max(arithmetic / flops, layer.weight.nbytes / bytes_per_s))

    with ExitStack() as hooks:
        for layer in (layer for layer in model.modules() if isinstance(layer, Fp32Linear)):
            hooks.enter_context(layer.register_forward_pre_hook(count))
        for part in parts:
            work(part)
    return {
        "floor_ms": round(1e3 * sum(times_s) / sum(map(len, parts))),
        "peak_gflop_per_s": round(flops / 1e9),
        "peak_gb_per_s": round(bytes_per_s / 1e9),
    }
