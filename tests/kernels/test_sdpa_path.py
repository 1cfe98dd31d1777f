import pytest
import torch

from seesay_kernels import Adjacency, KeyLengths, RelativeBias, adjacency_attention, sdpa_path
from seesay_kernels.reference import attention_weights

SEGMENTS = torch.repeat_interleave(torch.tensor([7, 37, 129, 1, 64]))
PATTERNS = {
    "packed": lambda: Adjacency.from_segments(SEGMENTS),
    "causal": lambda: Adjacency.from_segments(SEGMENTS, causal=True),
    "cross": lambda: Adjacency.from_segments(torch.arange(6).repeat_interleave(30), SEGMENTS),
    "tree": lambda: Adjacency.from_parents((torch.rand(150) * torch.arange(150)).long() - 1),
    "sparse": lambda: Adjacency.from_dense(torch.rand(1, 70, 200) < 0.01),
    "none": lambda: Adjacency.from_dense(torch.zeros(1, 3, 5, dtype=torch.bool)),
    "batched": lambda: Adjacency.from_dense(torch.rand(2, 1, 9) < torch.tensor([[[0.0]], [[0.7]]])),
    "decoding": lambda: KeyLengths(torch.tensor([0, 5]), 9),
}


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_it_equals_the_reference(pattern, biased):
    torch.manual_seed(0)
    adjacency = PATTERNS[pattern]()
    _, queries, keys = adjacency.shape
    q, k, v = (torch.randn(2, length, 3, 8).transpose(1, 2) for length in (queries, keys, keys))
    places = torch.randint(30, (2, queries)), torch.randint(30, (1, keys), dtype=torch.int32)
    bias = RelativeBias(torch.randn(3, 21), *places) if biased else None
    expected = attention_weights(q, k, adjacency.to_dense(), 0.5, bias) @ v
    torch.testing.assert_close(sdpa_path.attend(q, k, v, adjacency, 0.5, bias), expected)

    leaves = [x.requires_grad_() for x in (q, k, v)]
    found = sdpa_path.attend(q, k, v, adjacency, 0.5, bias)
    expected, grad = (
        attention_weights(q, k, adjacency.to_dense(), 0.5, bias) @ v,
        torch.randn_like(q),
    )
    torch.testing.assert_close(
        *(torch.autograd.grad(out, leaves, grad) for out in (found, expected))
    )


def test_what_inference_has_prepared_can_be_trained_on():
    adjacency, x = PATTERNS["causal"](), torch.randn(1, 2, len(SEGMENTS), 8, requires_grad=True)
    with torch.inference_mode():
        adjacency_attention(x, x, x, adjacency)
    outs = (adjacency_attention(x, x, x, adjacency, backend=name) for name in ("auto", "torch"))
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))


@torch.no_grad()
def test_a_bias_that_changes_in_place_is_not_taken_from_the_cache():
    adjacency, positions = PATTERNS["packed"](), torch.arange(len(SEGMENTS))[None]
    q, k, v = torch.randn(3, 1, 3, len(SEGMENTS), 8)
    bias = RelativeBias(torch.empty(3, 21), positions, positions)
    for _ in range(2):
        bias.table.normal_()
        expected = attention_weights(q, k, adjacency.to_dense(), None, bias) @ v
        torch.testing.assert_close(adjacency_attention(q, k, v, adjacency, bias=bias), expected)
    assert adjacency in sdpa_path._prepared
