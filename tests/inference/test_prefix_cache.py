from itertools import takewhile

import torch
from hypothesis import given
from hypothesis import strategies as st

from seesay.inference.prefix_cache import PrefixCache

sequences = st.lists(st.lists(st.integers(-1, 2), min_size=1, max_size=8), max_size=20)


def states_of(tokens):
    """As a causal model's, each depends on all tokens so far. A token takes 8 bytes."""
    return torch.tensor([hash(tuple(map(str, tokens[: n + 1]))) for n in range(len(tokens))])[
        :, None
    ]


def shared(tokens, other):
    return sum(takewhile(bool, map(int.__eq__, tokens, other)))


@given(sequences)
def test_it_gives_the_longest_known_prefix_and_holds_each_once(every):
    cache = PrefixCache(2**20)
    for n, tokens in enumerate(every):
        known = max((shared(tokens, other) for other in every[:n]), default=0)
        found = cache.get(tokens)
        assert torch.equal(found, states_of(tokens)[:known]) if known else found is None
        cache.put(tokens, states_of(tokens))
    prefixes = {tuple(tokens[: n + 1]) for tokens in every for n in range(len(tokens))}
    assert cache.bytes_held == 8 * len(prefixes)


@given(sequences, st.integers(0, 20))
def test_it_keeps_the_latest_within_its_budget(every, room):
    cache = PrefixCache(8 * room)
    for tokens in every:
        cache.put(tokens, states_of(tokens))
        assert cache.bytes_held <= 8 * room
        assert len(tokens) > room or torch.equal(cache.get(tokens), states_of(tokens))
    held = [(tokens, found) for tokens in every if (found := cache.get(tokens)) is not None]
    assert all(torch.equal(found, states_of(tokens)[: len(found)]) for tokens, found in held)
    prefixes = {tuple(tokens[: n + 1]) for tokens, found in held for n in range(len(found))}
    assert cache.bytes_held == 8 * len(prefixes)
