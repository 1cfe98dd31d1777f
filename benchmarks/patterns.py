"""The adjacencies that the cross-modulation model really uses, and a full one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Options
from benchmarks.text import dialogs_and_tokenizer
from seesay.models.packing import prefix_tree
from seesay_kernels import Adjacency

QUERY_TOKENS = 32
CONTEXT_NODES = 14 * 14 + 1
ATTRIBUTES = 4  # of a memory


@dataclass(frozen=True)
class Pattern:
    """Independent items (albums, turns, trees, dialogs), packed end to end."""

    name: str
    query_lengths: list[int]  # of each item
    key_lengths: list[int]
    build: Callable[[], Adjacency]
    # The cheapest test that we know of whether a query sees a key, by their packed indices.
    sees: Callable[[Tensor, Tensor], Tensor]
    positions: Tensor | None = None  # given where the model adds T5's bias


def patterns(options: Options, tokens: int) -> Iterator[Pattern]:
    """Each with about `tokens` queries."""
    device = options.device
    dialogs, tokenizer = dialogs_and_tokenizer(options, tokens // 300 + 1)

    def ids(text: str | None) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    for memories in (10,) if options.tiny else (100, 1000):
        yield _graphs(memories, tokens, device)

    turn_lengths = []
    for dialog in dialogs:
        history = len(ids(dialog.caption))
        for turn in dialog.turns:
            history += len(ids(turn.question)) + 2
            turn_lengths.append(QUERY_TOKENS + history)
            history += len(ids(turn.answer))
    yield _turns(_up_to(turn_lengths, tokens), device)

    turns = [turn for dialog in dialogs for turn in dialog.turns][: tokens // 400 + 1]
    yield _trees([[[*ids(option), 1] for option in turn.options] for turn in turns], device)

    queries = _up_to([QUERY_TOKENS * len(dialog.turns) for dialog in dialogs], tokens)
    yield _segments("query", queries, [CONTEXT_NODES] * len(queries), device)

    lengths = [min(tokens, 4096)] * max(tokens // 4096, 1)
    yield _segments("full", lengths, lengths, device)


def _up_to(lengths: list[int], tokens: int) -> list[int]:
    return lengths[: max(sum(total <= tokens for total in accumulate(lengths)), 1)]


def _item_ids(lengths: list[int], device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(lengths, device=device)).int()


def _segments(
    name: str,
    query_lengths: list[int],
    key_lengths: list[int],
    device: torch.device,
    positions: Tensor | None = None,
) -> Pattern:
    query_ids, key_ids = _item_ids(query_lengths, device), _item_ids(key_lengths, device)
    return Pattern(
        name,
        query_lengths,
        key_lengths,
        lambda: Adjacency.from_segments(query_ids, key_ids),
        lambda query, key: query_ids[query] == key_ids[key],
        positions,
    )


def _turns(lengths: list[int], device: torch.device) -> Pattern:
    positions = torch.cat([torch.arange(length) for length in lengths]).int().to(device)
    return _segments("packed", lengths, lengths, device, positions)


def _trees(candidates: list[list[list[int]]], device: torch.device) -> Pattern:
    roots = [prompt for prompt, own in enumerate(candidates) for _ in own]
    forest = prefix_tree([[0, *tokens[:-1]] for own in candidates for tokens in own], roots)
    # Depth first, a node's descendants are the nodes from it up to its last one.
    last = list(range(len(forest.parents)))
    for node, parent in reversed(list(enumerate(forest.parents.tolist()))):
        if parent >= 0:
            last[parent] = max(last[parent], last[node])
    ends, parents = (
        torch.tensor(last, device=device).int(),
        torch.from_numpy(forest.parents).to(device),
    )
    lengths = torch.from_numpy(forest.roots).bincount().tolist()
    return Pattern(
        "tree",
        lengths,
        lengths,
        lambda: Adjacency.from_parents(parents),
        lambda query, key: (key <= query) & (query <= ends[key]),
        torch.from_numpy(forest.depths).int().to(device),
    )


def _graphs(memories: int, tokens: int, device: torch.device) -> Pattern:
    edges = _album_edges(memories).to(device)
    size = int(edges.max()) + 1
    albums = max(round(tokens / size), 1)
    queries, keys = torch.cat([edges + album * size for album in range(albums)]).T
    one_album = torch.zeros(size, size, dtype=torch.bool, device=device)
    one_album[edges[:, 0], edges[:, 1]] = True
    return Pattern(
        f"graph-{memories}",
        [size] * albums,
        [size] * albums,
        lambda: Adjacency.from_edges(queries, keys, albums * size),
        lambda query, key: (query // size == key // size) & one_album[query % size, key % size],
    )


def _album_edges(memories: int) -> Tensor:
    """[edges, 2]. Each memory is followed by its attributes; events, days and trips come last."""
    random = np.random.default_rng(0)
    stride = 1 + ATTRIBUTES
    nodes = memories * stride
    edges = [(m, m + a) for m in range(0, nodes, stride) for a in range(1, stride)]
    members: np.ndarray = np.arange(memories) * stride
    of_memory = members
    for level in ("event", "day", "trip"):
        group: np.ndarray = np.cumsum(
            random.random(len(members)) < 0.4, dtype=int
        )  # 2.5 members on average
        group += nodes - group[0]
        edges += zip(members, group, strict=True)
        of_memory = group[np.searchsorted(members, of_memory)]
        edges += zip(range(0, memories * stride, stride), of_memory, strict=True)
        members, nodes = np.unique(group), int(group[-1]) + 1
        if level != "event":
            edges += pairwise(members)
    pairs = torch.from_numpy(np.array(edges))
    return torch.cat([pairs, pairs.flip(1), torch.arange(nodes)[:, None].expand(-1, 2)])
