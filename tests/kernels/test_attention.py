"""Both backends against dense float64 maths. Without a GPU, Triton runs in its interpreter."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from seesay_kernels import Adjacency, KeyLengths, RelativeBias, adjacency_attention
from seesay_kernels.reference import attention_weights

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def random_inputs(batch, heads, queries, keys, size, dtype=torch.float32):
    shapes = [(batch, heads, length, size) for length in (queries, keys, keys, queries)]
    return [torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes]


def random_adjacency(batch, queries, keys):
    """Empty, sparse, dense and full tiles, and rows with no neighbour."""
    density = torch.tensor([0, 0.05, 0.6, 1])[torch.randint(4, (batch, 4, 4))]
    density[:, 0, 0] = density[:, 0, 0].clamp(min=0.6)
    density = density.repeat_interleave(64, 1).repeat_interleave(64, 2)[:, :queries, :keys]
    sees = torch.rand(batch, queries, keys) < density
    sees[:, 69::70] = False
    return sees.to(DEVICE)


def random_bias(kind, batch, heads, queries, keys):
    def positions(length):
        if kind == "consecutive":
            return torch.arange(length, device=DEVICE)[None]
        return torch.randint(90, (batch, length), device=DEVICE)

    table = torch.randn(heads, 2 * 70 + 1, device=DEVICE)
    return kind and RelativeBias(table, positions(queries), positions(keys))


def differentiate(attend, q, k, v, grad_out, bias, dtype=None):
    """The output and the gradients of q, k, v and the bias table."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in (q, k, v, *(bias or ())[:1])]
    out = attend(*leaves[:3], bias and bias._replace(table=leaves[3]))
    return out, *torch.autograd.grad(out, leaves, grad_out.to(dtype))


def error(found, exact):
    return float((found.detach() - exact.detach()).norm() / exact.detach().norm().clamp(min=1))


def assert_matches_reference(backend, inputs, sees, bias=None, scale=None, dropout=0.0, kept=1):
    def fast(q, k, v, bias):
        return adjacency_attention(q, k, v, sees, scale, backend, bias=bias, dropout=dropout)

    def exact(q, k, v, bias):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return attention_weights(q, k, sees, scale, bias) * kept / (1 - dropout) @ v

    found = differentiate(fast, *inputs, bias)
    expected = differentiate(exact, *inputs, bias, torch.float64)
    assert found[0].dtype == inputs[0].dtype
    for name, a, b in zip(["out", "q", "k", "v", "table"], found, expected, strict=False):
        assert a.shape == b.shape
        assert error(a, b) < TOLERANCE[inputs[0].dtype], name


def kept_weights(backend, seed, batch, heads, queries, keys, rate):
    """Which weights dropout keeps, read off the output with one-hot values."""
    q, k = (torch.zeros(batch, heads, n, 64, device=DEVICE) for n in (queries, keys))
    sees = torch.ones(1, queries, keys, dtype=torch.bool, device=DEVICE)
    columns = []
    for one_hot in F.pad(torch.eye(keys, device=DEVICE), (0, -keys % 64)).split(64, 1):
        torch.manual_seed(seed)
        v = one_hot.expand_as(k).contiguous()
        columns.append(adjacency_attention(q, k, v, sees, None, backend, dropout=rate))
    return torch.cat(columns, -1)[..., :keys] > 0


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@both_backends
@pytest.mark.parametrize("bias", [None, "consecutive", "scattered"])
@settings(max_examples=10)
@given(
    seed=st.integers(0, 1000),
    batch=st.integers(1, 2),
    shared=st.booleans(),
    queries=st.integers(1, 200),
    keys=st.integers(1, 200),
    scale=st.sampled_from([None, 0.5]),
)
def test_any_problem_matches_float64(backend, bias, seed, batch, shared, queries, keys, scale):
    torch.manual_seed(seed)
    inputs = random_inputs(batch, 2, queries, keys, 32)
    sees = random_adjacency(1 if shared else batch, queries, keys)
    bias = random_bias(bias, len(sees), 2, queries, keys)
    assert_matches_reference(backend, inputs, sees, bias, scale)


@both_backends
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("size", [32, 40, 64, 128])
def test_dtypes_and_head_sizes(backend, dtype, size):
    if (backend, dtype, DEVICE) == ("triton", torch.bfloat16, "cpu"):
        pytest.skip("Triton's interpreter cannot multiply bf16")
    inputs = random_inputs(1, 2, 130, 140, size, dtype)
    bias = random_bias("consecutive", 1, 2, 130, 140)
    assert_matches_reference(backend, inputs, random_adjacency(1, 130, 140), bias)


@both_backends
@pytest.mark.parametrize(("key_heads", "queries", "dropout"), [(2, 90, 0), (1, 1, 0), (3, 70, 0.2)])
def test_query_heads_share_keys_and_values(backend, key_heads, queries, dropout):
    q, k, v, grad_out = random_inputs(2, 6, queries, 100, 32)
    k, v, sees = k[:, :key_heads], v[:, :key_heads], random_adjacency(2, queries, 100)
    bias = random_bias("scattered", 2, 6, queries, 100)
    kept = kept_weights(backend, 1, 2, 6, queries, 100, dropout) if dropout else 1
    torch.manual_seed(1)
    assert_matches_reference(backend, [q, k, v, grad_out], sees, bias, None, dropout, kept)
    with torch.no_grad():  # on a CPU, this takes a third path
        expected = adjacency_attention(q, k, v, sees, backend=backend)
        assert error(adjacency_attention(q, k, v, sees), expected) < 1e-5


@both_backends
@pytest.mark.parametrize("length", [1, 7, 37, 64, 129])
def test_odd_lengths(backend, length):
    inputs = random_inputs(2, 2, length, length, 32)
    assert_matches_reference(backend, inputs, random_adjacency(2, length, length))


@both_backends
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
def test_empty_inputs(backend, batch, queries, keys):
    inputs = random_inputs(batch, 2, queries, keys, 32)
    assert_matches_reference(backend, inputs, random_adjacency(batch, queries, keys))


@both_backends
def test_packed_text_with_positions_that_restart(backend):
    lengths = torch.tensor([3, 150, 1, 40, 62], device=DEVICE)
    segments = torch.repeat_interleave(lengths)
    positions = torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None]
    bias = RelativeBias(torch.randn(2, 141, device=DEVICE), positions, positions)
    sees = (segments[:, None] == segments)[None]
    assert_matches_reference(backend, random_inputs(1, 2, 256, 256, 32), sees, bias)


@both_backends
@pytest.mark.parametrize("queries", [1, 3, 16])
def test_decoding_against_a_cache(backend, queries):
    filled = torch.tensor([1, 70, 128, 0], device=DEVICE)
    places = torch.arange(200, device=DEVICE)
    newest = filled[:, None] + torch.arange(queries, device=DEVICE) - 1
    bias = RelativeBias(torch.randn(2, 141, device=DEVICE), newest, places[None])
    inputs = random_inputs(4, 2, queries, 200, 32)
    assert_matches_reference(backend, inputs, places <= newest[..., None], bias)


@both_backends
@pytest.mark.parametrize("keys", [64, 200])
def test_key_lengths_act_as_their_dense_mask(backend, keys):
    sees = KeyLengths(torch.tensor([1, 70, 128, 0, 200], device=DEVICE).clamp(max=keys), keys)
    inputs, bias = random_inputs(5, 2, 1, keys, 32), random_bias("scattered", 5, 2, 1, keys)

    def results(sees):
        def attend(q, k, v, bias):
            return adjacency_attention(q, k, v, sees, None, backend, bias=bias)

        return differentiate(attend, *inputs, bias)

    assert torch.equal(sees.tiles.to_dense(), sees.to_dense())
    torch.testing.assert_close(results(sees), results(sees.to_dense()))


@both_backends
@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
        lambda x: x.repeat_interleave(2, 2).repeat_interleave(3, 3)[:, :, 1::2, 2::3],
        lambda x: x[:1, :1].expand_as(x),
    ],
    ids=["token-major", "transposed", "sliced", "expanded"],
)
def test_any_strides(backend, layout):
    inputs = [layout(x) for x in random_inputs(2, 2, 70, 90, 32)]
    assert_matches_reference(backend, inputs, random_adjacency(2, 90, 70).mT)


@both_backends
def test_a_row_with_no_neighbour_gives_zeros_and_finite_gradients(backend):
    sees = torch.ones(1, 140, 70, dtype=torch.bool, device=DEVICE)
    sees[:, 3] = sees[:, 64:128] = False

    def attend(q, k, v, bias):
        return adjacency_attention(q, k, v, sees, None, backend)

    out, *grads = differentiate(attend, *random_inputs(1, 2, 140, 70, 32), None)
    assert not out[:, :, ~sees[0, :, 0]].any()
    assert not grads[0][:, :, ~sees[0, :, 0]].any()
    assert all(grad.isfinite().all() for grad in grads)


@both_backends
def test_large_scores_do_not_overflow(backend):
    q, k, v, _ = random_inputs(1, 2, 70, 140, 32)
    sees = random_adjacency(1, 70, 140)
    exact = attention_weights(q.double() * 30, k.double(), sees, 1.0) @ v.double()
    assert error(adjacency_attention(q * 30, k, v, sees, 1.0, backend), exact) < 1e-4


@both_backends
def test_dropout_uses_one_mask_in_both_passes(backend):
    inputs = random_inputs(2, 2, 70, 100, 32)
    sees, bias = random_adjacency(2, 70, 100), random_bias("consecutive", 2, 2, 70, 100)
    kept = kept_weights(backend, 5, 2, 2, 70, 100, 0.3)
    torch.manual_seed(5)
    assert_matches_reference(backend, inputs, sees, bias, dropout=0.3, kept=kept)


def test_backends_drop_the_same_weights():
    masks = [kept_weights(backend, 1, 2, 2, 70, 100, 0.1) for backend in ("torch", "triton")]
    assert torch.equal(*masks)


def test_dropout_is_unbiased_and_uncorrelated():
    kept = torch.stack([kept_weights("torch", seed, 2, 4, 256, 256, 0.1) for seed in range(2)])
    noise = (kept.double() - 0.9) / 0.3  # zero mean and unit variance
    limit = 4 * (noise.numel() / 2) ** -0.5
    assert abs(noise.mean()) < limit
    for axis in range(5):  # seeds, batch items, heads, queries, keys
        assert abs((noise * noise.roll(1, axis)).mean()) < limit
    corners = noise * noise.roll(1, 3)
    assert abs((corners * corners.roll(1, 4)).mean()) < limit
    assert float(noise.mean(-1).std()) == pytest.approx(1 / 16, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_bf16_error_is_at_most_twice_sdpas(size):
    inputs = random_inputs(4, 8, 250, 250, size, torch.bfloat16)
    sees = random_adjacency(4, 250, 250) | torch.eye(250, dtype=torch.bool, device=DEVICE)
    packed = Adjacency.from_dense(sees)

    def sdpa(q, k, v, _):
        return F.scaled_dot_product_attention(q, k, v, sees[:, None])

    ours = differentiate(lambda q, k, v, _: adjacency_attention(q, k, v, packed), *inputs, None)
    theirs = differentiate(sdpa, *inputs, None)
    exact = differentiate(sdpa, *inputs, None, torch.float64)
    ratios = [error(a, x) / error(b, x) for a, b, x in zip(ours, theirs, exact, strict=True)]
    print("error over SDPA's, for the output and the gradients of q, k and v:", ratios)
    assert max(ratios) <= 2
