"""Prompts as packed tensors, and their pictures or albums as graphs: the paper's matrix A."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seesay.errors import SeesayError
from seesay.models.crossmod.albums import Kind, album_graph
from seesay.models.crossmod.prompt import QUERY, PromptTokens
from seesay.models.packing import Movable, Packed, concatenate, distinct, pack
from seesay_kernels import Adjacency

Grid = tuple[int, int]


@dataclass(frozen=True)
class TextWithQueries(Packed):
    query_rows: Tensor  # [prompts × queries]

    def embed(self, words: Tensor, queries: Tensor) -> Tensor:
        """[1, T, width]"""
        return F.embedding(self.tokens, words).index_copy(0, self.query_rows, queries)[None]


@dataclass(frozen=True)
class Contexts(Movable):
    """The graphs of several dialogs, end to end. A node is a row of features, words, or both."""

    rows: Tensor  # [R, feature width]
    row_nodes: Tensor  # [R]
    words: Tensor  # [T]
    word_nodes: Tensor  # [T]
    word_shares: Tensor  # [T, 1]: one over the number of its node's words
    positions: Tensor  # [nodes]: where in its picture a node lies, or its `Kind` in an album
    edges: Adjacency


@dataclass(frozen=True)
class BlockInputs(Movable):
    contexts: Contexts
    sees_context: Adjacency  # query tokens → their dialog's nodes
    rows: Tensor  # [prompts, most rows]: its dialog's among `contexts.rows`, then -1
    history: TextWithQueries
    utterance: TextWithQueries


@dataclass(frozen=True)
class Inputs(Movable):
    # The distinct tokens, which all other tokens here index: each is embedded and projected once.
    words: Tensor
    prompt: TextWithQueries  # the T5 encoder's
    blocks: BlockInputs | None  # None for a model that reads only text


def pack_inputs(
    prompts: Sequence[PromptTokens], grid: Grid | None, size: int = 0
) -> tuple[Inputs, Tensor]:
    """Also gives the encoder's segment ids. With no `grid`, the contexts are albums.

    For fixed shapes, `size` pads each text to so many tokens, and gives each prompt a context.
    """
    text, segment_ids = pack([prompt.for_t5() for prompt in prompts], size)
    if not prompts[0].queries:
        words, word_of = distinct_tokens(text.tokens)
        return Inputs(words, _with_queries(text, word_of), None), segment_ids

    firsts, indices = (prompts, range(len(prompts))) if size else distinct(prompts, _context_key)
    contexts, node_ids = _pack_pictures(firsts, grid) if grid else _pack_albums(firsts)
    context_ids = torch.tensor(indices)
    query_ids = context_ids.repeat_interleave(len(prompts[0].queries))
    counts = node_ids[contexts.row_nodes].bincount()
    rows = pad_sequence(list(torch.arange(len(contexts.rows)).split(counts.tolist())), True, -1)

    texts = [pack(each, size)[0] for each in zip(*(p.for_blocks() for p in prompts), strict=True)]
    words, word_of = distinct_tokens(text.tokens, contexts.words, *(each.tokens for each in texts))
    history, utterance = (_with_queries(each, word_of) for each in texts)
    contexts = replace(contexts, words=word_of[contexts.words])
    sees_context = Adjacency.from_segments(query_ids, node_ids)
    blocks = BlockInputs(contexts, sees_context, rows[context_ids], history, utterance)
    return Inputs(words, _with_queries(text, word_of), blocks), segment_ids


def distinct_tokens(*tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens that occur, and a table of each token's index among those."""
    used = torch.cat(tokens).clamp(min=0).bincount() > 0
    return used.nonzero()[:, 0], (used.cumsum(0) - 1).clamp(min=0)


def _with_queries(text: Packed, word_of: Tensor) -> TextWithQueries:
    rows = (text.tokens == QUERY).nonzero()[:, 0]
    return TextWithQueries(word_of[text.tokens], text.positions, text.adjacency, rows)


def _context_key(prompt: PromptTokens) -> Hashable:
    """Dialogs about one picture hold the very same array. Requests have no names to go by."""
    dialog = prompt.prompt.dialog
    return id(dialog.features.get(prompt.config.feature)), dialog.caption, id(dialog.album)


def _pack_pictures(prompts: Sequence[PromptTokens], grid: Grid) -> tuple[Contexts, Tensor]:
    """Each has its caption's node, then its patches. Also gives the nodes' segment ids."""
    nodes = torch.arange(len(prompts) * (1 + grid[0] * grid[1])).view(len(prompts), -1)
    contexts = Contexts(
        _rows(prompts),
        nodes[:, 1:].flatten(),
        *_words([prompt.caption for prompt in prompts], nodes[:, 0]),
        nodes.flatten() % nodes.shape[1],
        picture_edges(grid, len(prompts)),
    )
    return contexts, nodes.flatten() // nodes.shape[1]


def _pack_albums(prompts: Sequence[PromptTokens]) -> tuple[Contexts, Tensor]:
    """A memory has its picture and its alias; a group takes an alias to tell it from others."""
    kinds: list[Kind] = []
    texts, edges, sizes = [], [], []
    for each in prompts:
        dialog, tokens, aliases = each.prompt.dialog, each.tokens, each.special.aliases
        if not dialog.album or len(dialog.album.memories) != len(
            dialog.features[each.config.feature]
        ):
            raise SeesayError("this model needs an album, with one row of features for each memory")
        graph = album_graph(dialog.album, each.config.hierarchy)
        edges.append(torch.tensor(graph.edges, dtype=torch.int64).view(-1, 2).T + len(kinds))
        kinds += graph.kinds
        texts += [
            tokens[n] if isinstance(n, str) else [aliases[n % len(aliases)]] for n in graph.names
        ]
        sizes.append(len(graph.kinds))
    positions = torch.tensor(kinds)
    contexts = Contexts(
        _rows(prompts),
        (positions == Kind.MEMORY).nonzero()[:, 0],
        *_words(texts, torch.arange(len(kinds))),
        positions,
        undirected(torch.cat(edges, dim=1), len(kinds)),
    )
    return contexts, torch.repeat_interleave(torch.tensor(sizes))


def _rows(prompts: Sequence[PromptTokens]) -> Tensor:
    arrays = [each.prompt.dialog.features[each.config.feature] for each in prompts]
    return torch.from_numpy(np.concatenate(arrays))


def _words(texts: Sequence[Sequence[int]], nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    lengths = torch.tensor([len(text) for text in texts])
    segment_ids = torch.repeat_interleave(lengths)
    return concatenate(texts), nodes[segment_ids], 1 / lengths[segment_ids, None]


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # or a later training step could not use what is cached
def picture_edges(grid: Grid, count: int) -> Adjacency:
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
