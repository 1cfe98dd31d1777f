from hypothesis import example, given
from hypothesis import strategies as st

from seesay.models.packing import prefix_tree

rooted = st.tuples(st.integers(0, 2), st.lists(st.integers(0, 2), min_size=1, max_size=6))


@given(st.lists(rooted, min_size=1, max_size=12))
@example([(0, [1, 2]), (0, [1]), (0, [1, 2]), (1, [1, 2]), (0, [2, 2])])
def test_the_prefix_tree_is_a_naive_trie_depth_first(pairs):
    roots, sequences = zip(*pairs, strict=True)
    prefixes = [(root, *tokens[: n + 1]) for root, tokens in pairs for n in range(len(tokens))]
    nodes = sorted(set(prefixes))
    index = {node: n for n, node in enumerate(nodes)}
    tree = prefix_tree(sequences, roots)
    assert {name: array.tolist() for name, array in tree._asdict().items()} == {
        "tokens": [node[-1] for node in nodes],
        "parents": [index.get(node[:-1], -1) for node in nodes],
        "depths": [len(node) - 2 for node in nodes],
        "roots": [node[0] for node in nodes],
        "paths": [index[prefix] for prefix in prefixes],
        "lengths": list(map(len, sequences)),
    }
