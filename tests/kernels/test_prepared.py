import pytest
import torch

from seesay_kernels import Adjacency, RelativeBias
from seesay_kernels.reference import attention_weights
from seesay_kernels.torch_prepared import PreparedAttention

SEGMENTS = torch.repeat_interleave(torch.tensor([7, 37, 129, 1, 64]))
PATTERNS = {
    "packed": lambda: Adjacency.from_segments(SEGMENTS),
    "causal": lambda: Adjacency.from_segments(SEGMENTS, causal=True),
    "cross": lambda: Adjacency.from_segments(torch.arange(6).repeat_interleave(30), SEGMENTS),
    "tree": lambda: Adjacency.from_parents((torch.rand(150) * torch.arange(150)).long() - 1),
    "sparse": lambda: Adjacency.from_dense(torch.rand(1, 70, 200) < 0.01),
    "none": lambda: Adjacency.from_dense(torch.zeros(1, 3, 5, dtype=torch.bool)),
    "batched": lambda: Adjacency.from_dense(torch.rand(2, 1, 9) < torch.tensor([[[0.0]], [[0.7]]])),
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
    for sees in (adjacency, adjacency.to_dense()):
        torch.testing.assert_close(PreparedAttention(sees, bias)(q, k, v, 0.5), expected)
