"""The paper's adjacency matrix A: a dialog's context as nodes and edges."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from seesay.dialog import Album, Memory
from seesay.models.crossmod.config import Hierarchy
from seesay_kernels import Adjacency


class Kind(IntEnum):
    """Of an album's node. Kinds that an edge can join lie a distance apart that no others do.

    So the operator's bias for each distance is a bias for each kind of edge.
    """

    ATTRIBUTE = 0
    MEMORY = 1
    EVENT = 3
    DAY = 6
    TRIP = 12


class AlbumGraph(NamedTuple):
    """The memories come first, in the album's order."""

    kinds: list[Kind]
    names: list[int | str]  # an attribute's text, or the number of a node among those of its kind
    edges: list[tuple[int, int]]  # each once, in either direction


def album_graph(album: Album, hierarchy: Hierarchy) -> AlbumGraph:
    nodes: dict[tuple[Kind, int | str], int] = {
        (Kind.MEMORY, n): n for n in range(len(album.memories))
    }
    edges: list[tuple[int, int]] = []

    def add(kind: Kind, name: int | str, joined: Iterable[int]) -> int:
        node = nodes.setdefault((kind, name), len(nodes))
        edges.extend((node, other) for other in joined)
        return node

    for n, memory in enumerate(album.memories):
        for text in attributes(memory):
            add(Kind.ATTRIBUTE, text, [n])

    days = list(chain(*album.trips))
    events = list(chain(*days))
    levels: dict[Kind, Sequence[Any]] = {Kind.EVENT: events, Kind.DAY: days, Kind.TRIP: album.trips}
    below: list[tuple[int, Sequence[int]]] = []  # each group of the last level, and its memories
    for kind in list(levels)[: get_args(Hierarchy).index(hierarchy)]:
        parts, below = iter(below), []
        for number, group in enumerate(levels[kind]):
            children = [] if kind is Kind.EVENT else [next(parts) for _ in group]
            memories = group if kind is Kind.EVENT else [m for _, ms in children for m in ms]
            below.append((add(kind, number, [*memories, *(c for c, _ in children)]), memories))
        if kind is not Kind.EVENT:
            edges += pairwise(node for node, _ in below)
    return AlbumGraph([kind for kind, _ in nodes], [name for _, name in nodes], edges)


def attributes(memory: Memory) -> list[str]:
    """Not its narration, which would tell the model what the picture shows."""
    place = ", ".join(memory.location.values())
    return list(filter(None, [memory.time[:10], place, *memory.participants, *memory.activities]))


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # or a later training step could not use what is cached
def image_edges(grid: tuple[int, int], count: int) -> Adjacency:
    """Of `count` pictures. Each has a caption joined to all patches, and those to four others."""
    size = 1 + grid[0] * grid[1]
    cells = torch.arange(1, size).view(grid)
    pairs = [(cells[:, :-1], cells[:, 1:]), (cells[:-1], cells[1:]), (cells * 0, cells)]
    edges = torch.cat([torch.stack(pair).flatten(1) for pair in pairs], dim=1)
    return undirected(
        (edges[:, None] + size * torch.arange(count)[:, None]).flatten(1), count * size
    )


def undirected(edges: Tensor, nodes: int) -> Adjacency:
    """From [2, edges]. Every node is also joined to itself."""
    queries, keys = torch.cat([edges, edges.flip(0), torch.arange(nodes).expand(2, -1)], dim=1)
    return Adjacency.from_edges(queries, keys, nodes)
