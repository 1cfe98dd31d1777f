"""The keys and values of recent token sequences, in a radix tree."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from seesay.models.interface import Tokens


@dataclass(eq=False)
class _Node:
    tokens: np.ndarray
    states: Tensor  # [..., tokens, D]
    siblings: dict[int, "_Node"]  # its parent's children, by their first tokens
    children: dict[int, "_Node"] = field(default_factory=dict)


class PrefixCache:
    """For one thread, and bounded in bytes. The least recently used leaf goes first."""

    def __init__(self, max_bytes: int = 0) -> None:
        self.max_bytes, self.bytes_held = max_bytes, 0
        self._roots: dict[int, _Node] = {}
        self._by_use = OrderedDict[
            _Node, None
        ]()  # the oldest first, and so children before parents

    def get(self, tokens: Tokens) -> Tensor | None:
        """The states of the longest prefix of `tokens` that it holds."""
        path = self._walk(np.asarray(tokens))
        self._touch([node for node, _ in path])
        return torch.cat([node.states[..., :n, :] for node, n in path], -2) if path else None

    def put(self, tokens: Tokens, states: Tensor) -> None:
        if states.nbytes > self.max_bytes:
            return
        path = self._walk(given := np.asarray(tokens))
        nodes, known = [node for node, _ in path], sum(shared for _, shared in path)
        if known < len(given):
            if path and path[-1][1] < len(nodes[-1].tokens):
                nodes[-1] = self._split(*path[-1])
            siblings = nodes[-1].children if nodes else self._roots
            nodes.append(leaf := _Node(given[known:], states[..., known:, :].clone(), siblings))
            siblings[given[known]] = leaf
            self.bytes_held += leaf.states.nbytes
        self._touch(nodes)
        while self.bytes_held > self.max_bytes:
            oldest, _ = self._by_use.popitem(last=False)
            del oldest.siblings[oldest.tokens[0]]
            self.bytes_held -= oldest.states.nbytes

    def _walk(self, tokens: np.ndarray) -> list[tuple[_Node, int]]:
        """The nodes along `tokens`, each with how many of its own it shares."""
        path, children = [], self._roots
        while len(tokens) and (node := children.get(tokens[0])):
            equal = node.tokens[: len(tokens)] == tokens[: len(node.tokens)]
            path.append((node, shared := len(equal) if equal.all() else int(equal.argmin())))
            tokens, children = tokens[shared:], node.children if shared == len(node.tokens) else {}
        return path

    def _split(self, node: _Node, length: int) -> _Node:
        """Gives its new parent. Both get copies: a view would keep the other's half alive."""
        first, rest = node.states[..., :length, :].clone(), node.states[..., length:, :].clone()
        parent = _Node(node.tokens[:length], first, node.siblings, {node.tokens[length]: node})
        node.siblings[node.tokens[0]] = parent
        node.tokens, node.states, node.siblings = node.tokens[length:], rest, parent.children
        return parent

    def _touch(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._by_use[node] = None
            self._by_use.move_to_end(node)
