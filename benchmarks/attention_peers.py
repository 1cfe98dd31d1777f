"""What PyTorch offers for the same attention, each in the layouts that suit it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from benchmarks.harness import Work
from benchmarks.patterns import Pattern
from seesay_kernels import t5_buckets

REACH = 128


class Part(NamedTuple):
    """One call of an attention function, on rows of the packed tensors."""

    queries: Tensor  # [items, Lq], where -1 is padding
    keys: Tensor  # [items, Lk]
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]


class Contender(NamedTuple):
    name: str
    layout: str
    parts: list[Part]
    build: Work  # makes the masks


def peers(pattern: Pattern, t5_weight: Tensor, dtype: torch.dtype) -> Iterator[Contender]:
    """`t5_weight` is [buckets, H]."""
    device = t5_weight.device
    sdpa = F.scaled_dot_product_attention
    dense: list[tuple[str, str, Callable[..., Tensor]]] = [
        ("eager", "", _eager),
        ("sdpa", "", sdpa),
    ]
    layouts = {"padded": _padded(pattern, 1, device)}
    if len(set(pattern.query_lengths)) > 1:
        layouts["grouped by length"] = _padded(pattern, 4, device)
    if device.type == "cuda":
        dense[1:] = [
            ("sdpa", f", {backend.name.lower()}", sdpa_kernel(backend)(sdpa))
            for backend in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
        ]
    else:
        layouts["same tensors"] = [whole(pattern, device)]

    for layout, groups in layouts.items():

        def build(groups: list[tuple[Tensor, Tensor]] = groups) -> list[Tensor]:
            return [_additive_mask(pattern, *group, dtype) for group in groups]

        masks = build()
        for name, variant, attend in dense:
            parts = [
                Part(*group, _with_mask(attend, pattern, *group, mask, t5_weight))
                for group, mask in zip(groups, masks, strict=True)
            ]
            yield Contender(name, layout + variant, parts, build)

    if device.type == "cuda":
        for block in (128, 64):
            yield _flex(pattern, t5_weight, block)


def whole(pattern: Pattern, device: torch.device) -> tuple[Tensor, Tensor]:
    queries = torch.arange(sum(pattern.query_lengths), device=device)
    return queries[None], torch.arange(sum(pattern.key_lengths), device=device)[None]


def _padded(pattern: Pattern, groups: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    def rows(lengths: list[int], items: Tensor) -> Tensor:
        sizes = torch.tensor(lengths)[items, None]
        starts = torch.tensor([0, *accumulate(lengths)])[items, None]
        places = torch.arange(-(-int(sizes.max()) // 8) * 8)  # SDPA copies a mask of another width
        return torch.where(places < sizes, starts + places, -1).to(device)

    by_length = torch.tensor(pattern.query_lengths).argsort().chunk(groups)
    return [(rows(pattern.query_lengths, i), rows(pattern.key_lengths, i)) for i in by_length]


def _additive_mask(pattern: Pattern, queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
    """[items, 1, Lq or 1, Lk]"""
    sees = (keys >= 0)[:, None]
    if pattern.name not in ("packed", "query", "full") or len(keys) < 2:
        sees = sees & pattern.sees(queries[:, :, None], keys[:, None])
    return torch.where(sees, 0, -1e4).to(dtype)[:, None]


def _with_mask(
    attend: Callable[..., Tensor],
    pattern: Pattern,
    queries: Tensor,
    keys: Tensor,
    mask: Tensor,
    t5_weight: Tensor,
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    if pattern.positions is None:
        return lambda q, k, v: attend(q, k, v, mask)
    query_at, key_at = pattern.positions[queries], pattern.positions[keys]
    if pattern.name == "packed" and len(queries) > 1:  # every padded turn counts from 0
        query_at = key_at = torch.arange(keys.shape[1], device=keys.device)[None]
    distance = (key_at[:, None] - query_at[:, :, None]).clamp(-REACH, REACH) + REACH
    buckets = t5_buckets(True).to(mask.device)[distance]
    # As in transformers, the bias is made once for all layers. So that is not timed, and the
    # gradient stops at the bias, where seesay's goes on to the table.
    bias = (F.embedding(buckets, t5_weight).permute(0, 3, 1, 2) + mask).to(mask.dtype)
    return Biased(attend, bias.detach().contiguous().requires_grad_())


@dataclass(frozen=True)
class Biased:
    """An attention function with one more input to differentiate."""

    attend: Callable[..., Tensor]
    bias: Tensor

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(q, k, v, self.bias if torch.is_grad_enabled() else self.bias.detach())


def _eager(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return (q * q.shape[-1] ** -0.5 @ k.mT + mask).softmax(-1) @ v


def _flex(pattern: Pattern, t5_weight: Tensor, block: int) -> Contender:
    queries, keys = whole(pattern, t5_weight.device)
    torch.compiler.reset()  # or these many variants pass the limit on recompiling
    make_mask = torch.compile(create_block_mask)

    def build() -> BlockMask:
        return make_mask(
            lambda b, h, query, key: pattern.sees(query, key),
            *(None, None, queries.shape[1], keys.shape[1], t5_weight.device, block),
        )

    # The default tiles of the backward pass are too large for blocks of 64.
    mode = "default" if block == 128 else "max-autotune-no-cudagraphs"
    attend = partial(torch.compile(flex_attention, dynamic=False, mode=mode), block_mask=build())
    layout, positions = f"blocks of {block}", pattern.positions
    if positions is None:
        return Contender("flex", layout, [Part(queries, keys, attend)], build)

    def biased(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        def add_bias(score: Tensor, b: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            distance = (positions[key] - positions[query]).clamp(-REACH, REACH)
            return score + table[head, distance + REACH]

        return attend(q, k, v, add_bias)

    return Contender(
        "flex", layout, [Part(queries, keys, Biased(biased, t5_table(t5_weight)))], build
    )


def t5_table(t5_weight: Tensor) -> Tensor:
    return t5_weight[t5_buckets(True)].T.contiguous().requires_grad_()
