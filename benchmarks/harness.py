"""Timing, and the records that every benchmark takes and gives."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch

Work = Callable[[], object]
# Figures from seesay's outputs and from the peer's, which agree if both did the same work.
Agreement = Mapping[str, tuple[float, float]]

AGREEMENT = 0.01  # bf16 rounds to 0.4%
ROUNDS = 5
ROUND_S = 0.05


@dataclass(frozen=True)
class Options:
    device: torch.device
    dialogs: Path | None = None  # a VisDial file
    tiny: bool = False  # sizes that only show that the benchmark runs
    cases: str = ""  # run only the cases that start with this
    bf16: bool = False  # on a CPU too

    @property
    def precision(self) -> Literal["fp32", "bf16"]:
        """The peer's, and ours beside it."""
        return "bf16" if self.bf16 or self.device.type == "cuda" else "fp32"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def precisions(self) -> list[str]:
        """Those in which seesay answers."""
        return ["fp32", "int8"] if self.precision == "fp32" else ["bf16"]


@dataclass(frozen=True)
class Result:
    case: str
    peer: str
    seesay_s: float
    peer_s: float
    details: Mapping[str, float | str] = field(default_factory=dict)
    work: Agreement = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        return self.peer_s / self.seesay_s

    @property
    def same_work(self) -> bool:
        return all(math.isclose(*pair, rel_tol=AGREEMENT) for pair in self.work.values())


class Cost(NamedTuple):
    seconds: float
    peak_mib: float  # of tensors, above what was in use before


def measure(work: Work, options: Options) -> Cost:
    """The median wall time of a call among back-to-back calls, after a warm-up."""
    work()
    peak_mib = peak_bytes(work, options.device) / 2**20
    first_s = _time(work, 1, options.device)
    if options.tiny:
        return Cost(first_s, peak_mib)
    calls = max(round(ROUND_S / first_s), 1)
    rounds = [_time(work, calls, options.device) for _ in range(ROUNDS if first_s < 2 else 2)]
    return Cost(statistics.median(rounds), peak_mib)


def in_turns[Part](
    works: Sequence[Callable[[Part], object]],
    warm_up: Part,
    parts: Sequence[Part],
    options: Options,
) -> list[float]:
    """Each work's seconds for all `parts`. They take turns, so that a noisy minute hits them alike.

    On a CPU no part has been seen before. A GPU first compiles kernels for all of them.
    """
    for part in parts if options.device.type == "cuda" else [warm_up]:
        for work in works:
            work(part)
    times = [[_time(partial(work, part), 1, options.device) for work in works] for part in parts]
    return [sum(column) for column in zip(*times, strict=True)]


def compare(
    case: str, peer: str, ours: Cost, theirs: Cost, work: Agreement, **details: float | str
) -> Result:
    memory = {"seesay_mib": round(ours.peak_mib), "peer_mib": round(theirs.peak_mib)}
    return Result(case, peer, ours.seconds, theirs.seconds, memory | details, work)


def _time(work: Work, calls: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize()
    return (time.perf_counter() - start) / calls


def peak_bytes(work: Work, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *sizes]).cumsum(0).max())
