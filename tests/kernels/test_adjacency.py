import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.t5.modeling_t5 import T5Attention

from seesay_kernels import Adjacency, t5_buckets

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
lengths = st.integers(0, 200)
generators = st.integers(0, 1000).map(torch.Generator().manual_seed)


def assert_is(adjacency, sees):
    """Reads the lists as the kernels do: from the queries' side, then from the keys'."""
    assert adjacency.shape == sees.shape
    assert torch.equal(adjacency.to_dense().cpu(), sees)
    adjacency = adjacency.to("cpu")
    strips = [
        (side[batch], first)
        for batch in range(len(sees))
        for side in (sees, sees.mT)
        for first in range(0, side.shape[1], 64)
    ]
    for (side, first), span in zip(strips, adjacency.spans.view(-1, 3).tolist(), strict=True):
        start, full_start, end = span
        tiles = dict(enumerate(side[first : first + 64].split(64, 1)))
        listed = adjacency.others[start:end].tolist()
        assert sorted(listed) == [n for n, tile in tiles.items() if tile.any()]
        for entry, other in enumerate(listed, start):
            tile = torch.zeros(64, 64, dtype=torch.bool)
            tile[: len(tiles[other]), : tiles[other].shape[1]] = tiles[other]
            assert torch.equal(adjacency.bits[entry, :, None] >> torch.arange(64) & 1, tile.long())
            assert tile.all() == (entry >= full_start)


@given(generators, st.integers(1, 3), lengths, lengths, st.sampled_from([0, 0.001, 0.5, 1]))
def test_from_dense(generator, batch, queries, keys, density):
    sees = torch.rand(batch, queries, keys, generator=generator) < density
    assert_is(Adjacency.from_dense(sees.to(DEVICE)), sees)


@given(generators, st.integers(1, 200), st.integers(1, 200), st.integers(0, 300))
def test_from_edges(generator, queries, keys, count):
    ends = [torch.randint(n, (count,), generator=generator).repeat(2) for n in (queries, keys)]
    sees = torch.zeros(1, queries, keys, dtype=torch.bool)
    sees[0, ends[0], ends[1]] = True
    assert_is(Adjacency.from_edges(*(x.to(DEVICE) for x in ends), queries, keys), sees)


@given(generators, lengths, lengths)
def test_from_ranges(generator, queries, keys):
    starts, ends = torch.randint(keys + 1, (2, queries), generator=generator)
    sees = (starts[:, None] <= torch.arange(keys)) & (torch.arange(keys) < ends[:, None])
    assert_is(Adjacency.from_ranges(starts.to(DEVICE), ends.to(DEVICE), keys), sees[None])


@given(generators, lengths, lengths, st.integers(0, 20), st.booleans(), st.booleans())
def test_from_segments(generator, queries, keys, segments, contiguous, causal):
    ids = [torch.randint(-1, segments + 1, (n,), generator=generator) for n in (queries, keys)]
    query_ids, key_ids = (x.sort().values if contiguous else x for x in ids)
    sees = (query_ids[:, None] == key_ids) & (key_ids >= 0)
    adjacency = Adjacency.from_segments(query_ids.to(DEVICE), key_ids.to(DEVICE), causal=causal)
    assert_is(adjacency, (sees.tril() if causal else sees)[None])


@given(generators, lengths, st.sampled_from([1, 3, 200]))
def test_from_parents(generator, size, farthest):
    gaps = torch.randint(farthest, (size,), generator=generator) + 1
    parents = (torch.arange(size) - gaps).clamp(min=-1).tolist()
    sees = torch.eye(size, dtype=torch.bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            sees[node] |= sees[parent]
    parents = torch.tensor(parents, dtype=torch.int64, device=DEVICE)
    assert_is(Adjacency.from_parents(parents), sees[None])
    assert_is(Adjacency.from_parents(parents, size // 3), sees[None, size // 3 :])


def test_size_follows_the_occupied_tiles():
    adjacency = Adjacency.from_segments(torch.arange(1_000_000) // 100)
    assert adjacency.bits.nbytes < 64 * 1_000_000


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Adjacency.from_dense(torch.ones(1, 2, 2)), "must be bool"),
        (lambda: Adjacency.from_edges(torch.tensor([0]), torch.tensor([5]), 5), "from 0 to 4"),
        (lambda: Adjacency.from_edges(torch.tensor([0]), torch.tensor([1, 2]), 5), "do not pair"),
        (lambda: Adjacency.from_segments(torch.zeros(3)), "vector of integers"),
        (lambda: Adjacency.from_parents(torch.tensor([1, 0])), "before their children"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (16, 50)])
def test_t5_buckets_are_those_of_transformers_at_any_distance(bidirectional, buckets, reach):
    distance = torch.arange(-1000, 1000)
    expected = T5Attention._relative_position_bucket(distance, bidirectional, buckets, reach)
    found = t5_buckets(bidirectional, buckets, reach)[distance.clamp(-reach, reach) + reach]
    assert torch.equal(found, expected)
