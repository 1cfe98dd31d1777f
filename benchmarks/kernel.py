"""`adjacency_attention` beside eager attention, SDPA and FlexAttention."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks.attention_peers import Biased, Contender, Part, peers, t5_table, whole
from benchmarks.harness import Cost, Options, Result, Work, compare, measure
from benchmarks.patterns import Pattern, patterns
from seesay_kernels import RelativeBias, adjacency_attention

HEADS, HEAD_SIZE = 12, 64  # Flan-T5-base, and the paper's blocks
TOKENS = {"cpu": 4096, "cuda": 32768}


def run(options: Options) -> Iterator[Result]:
    for pattern in patterns(options, 256 if options.tiny else TOKENS[options.device.type]):
        if pattern.name.startswith(options.cases):
            yield from _race(pattern, options)


def _race(pattern: Pattern, options: Options) -> Iterator[Result]:
    dtype = options.dtype
    queries, keys = sum(pattern.query_lengths), sum(pattern.key_lengths)
    inputs = [
        torch.randn(length, HEADS, HEAD_SIZE, device=options.device, dtype=dtype)
        for length in (queries, keys, keys, queries)
    ]
    t5_weight = torch.randn(32, HEADS, device=options.device)

    ours = seesay(pattern, t5_weight)
    expected = _packed_output(ours, inputs)
    our_costs = {task: measure(work, options) for task, work in tasks(ours, inputs).items()}

    costs: dict[tuple[str, str, str], list[tuple[Cost, str, float]]] = defaultdict(list)
    for peer in peers(pattern, t5_weight, dtype):
        try:
            found = _packed_output(peer, inputs)
            torch.testing.assert_close(
                found, expected, atol=8 * torch.finfo(dtype).eps ** 0.75, rtol=0.05
            )
            for task, work in tasks(peer, inputs).items():
                attempt = measure(work, options), peer.layout, _size(found)
                costs[task, peer.name, ""].append(attempt)
                if peer.layout == "same tensors" and peer.name == "sdpa" and task != "build":
                    costs[task, peer.name, ", same tensors"].append(attempt)
        except RuntimeError as error:  # such as cuDNN, which gives no gradient for a bias
            print(f"{pattern.name}: {peer.name} ({peer.layout}) stops: {error}".splitlines()[0])

    for (task, name, note), tried in sorted(costs.items()):
        cost, layout, size = min(tried)
        case = f"build {pattern.name}" if task == "build" else f"{pattern.name} {task}{note}"
        agreement = {"mean_output": (_size(expected), size)}
        yield compare(case, name, our_costs[task], cost, agreement, layout=layout)


def seesay(pattern: Pattern, t5_weight: Tensor) -> Contender:
    adjacency, positions = pattern.build(), pattern.positions

    def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None = None) -> Tensor:
        bias = None
        if table is not None and positions is not None:
            bias = RelativeBias(table, positions[None], positions[None])
        return adjacency_attention(q, k, v, adjacency, bias=bias)

    call: Callable[..., Tensor] = (
        attend if positions is None else Biased(attend, t5_table(t5_weight))
    )
    return Contender("seesay", "", [Part(*whole(pattern, t5_weight.device), call)], pattern.build)


def tasks(contender: Contender, inputs: list[Tensor]) -> dict[str, Work]:
    """Everyone gets the inputs in their own layout, free of charge."""
    laid_out = [(part.attend, _lay_out(part, inputs)) for part in contender.parts]
    leaves = [x.requires_grad_() for _, tensors in laid_out for x in tensors[:3]]
    leaves += [attend.bias for attend, _ in laid_out if isinstance(attend, Biased)]
    grads = [tensors[3] for _, tensors in laid_out]

    def forward() -> list[Tensor]:
        return [attend(q, k, v) for attend, (q, k, v, _) in laid_out]

    return {
        "build": contender.build,
        "forward": torch.no_grad()(forward),
        "forward+backward": lambda: torch.autograd.grad(forward(), leaves, grads),
    }


def _size(output: Tensor) -> float:
    return float(output.float().abs().mean())


def _lay_out(part: Part, inputs: list[Tensor]) -> list[Tensor]:
    """q, k, v and the output's gradient, as [items, H, L, D]"""
    rows = part.queries, part.keys, part.keys, part.queries
    return [x[index].transpose(1, 2) for x, index in zip(inputs, rows, strict=True)]


@torch.no_grad()
def _packed_output(contender: Contender, inputs: list[Tensor]) -> Tensor:
    packed = torch.full_like(inputs[0], torch.nan)
    for part in contender.parts:
        real = part.queries >= 0
        packed[part.queries[real]] = part.attend(*_lay_out(part, inputs)[:3]).transpose(1, 2)[real]
    return packed
