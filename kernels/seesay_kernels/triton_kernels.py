# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# ruff: noqa: ANN001, ANN201, ANN202
"""Flash attention over the listed tiles of an `Adjacency`.

A program owns one strip of one head and walks that strip's list. `forward` and `backward_queries`
own queries; `backward_keys` owns keys and works on transposed tiles. So no program adds to
another's rows. GROUP query heads share one head of keys and values. Scores stay unscaled until they
are exponentiated, in base 2.
"""

import math

import triton
import triton.language as tl

from seesay_kernels import bits, dropout

TILE = tl.constexpr(bits.TILE)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))
MULTIPLIER_0, MULTIPLIER_1 = map(tl.constexpr, dropout.MULTIPLIERS)

# Triton would compile again whenever one of these became 1 or a multiple of 16.
kernel = triton.jit(
    do_not_specialize=[
        "query_count",
        "key_count",
        "spans_step",
        "query_at_step",
        "key_at_step",
        "threshold",
    ]
)


@triton.jit
def _place(count, heads):
    """This program's batch item, head and strip."""
    strips = tl.cdiv(count, TILE)
    program = tl.program_id(0)
    return (program // heads // strips).to(tl.int64), program % heads, program // heads % strips


@triton.jit
def _block(X, strides, batch, head, strip, count, ROWS: tl.constexpr, SIZE: tl.constexpr):
    """Pointers to a strip of X [B, H, L, D], and which of them are inside it."""
    WIDTH: tl.constexpr = max(triton.next_power_of_2(SIZE), 16)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    X += batch * strides[0] + head.to(tl.int64) * strides[1]
    X += strip.to(tl.int64) * TILE * strides[2]
    inside = rows < count - strip * TILE
    if SIZE < WIDTH:
        inside = inside & (columns < SIZE)
    return X + (rows * strides[2] + columns * strides[3]), inside


@triton.jit
def _load(X, strides, batch, head, strip, count, ROWS: tl.constexpr, SIZE: tl.constexpr):
    pointers, inside = _block(X, strides, batch, head, strip, count, ROWS, SIZE)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def _store(X, x, batch, head, strip, count, heads, SIZE: tl.constexpr):
    """Write a strip of a token-major X."""
    strides = tl.cast(count, tl.int64) * heads * SIZE, SIZE, heads * SIZE, 1
    pointers, inside = _block(X, strides, batch, head, strip, count, x.shape[0], SIZE)
    tl.store(pointers, x.to(X.dtype.element_ty), inside)


@triton.jit
def _dot(a, b, total=None):
    # Three TF32 products give fp32's accuracy on the tensor cores. So do six in bf16, with which
    # large heads still fit an A100's shared memory. Half precision ignores the choice.
    LARGE: tl.constexpr = b.shape[0] * b.shape[1] > TILE * TILE and not INTERPRETED
    return tl.dot(a.to(b.dtype), b, total, input_precision="bf16x6" if LARGE else "tf32x3")


@triton.jit
def _positions(Positions, offset, index, count):
    return tl.load(Positions + offset + index, index < count, other=0).to(tl.int32)


# `tl.load` and `tl.atomic_add` would first move a tile of addresses through shared memory, out of
# the tensor cores' layout. These two leave it where it is. The interpreter runs no assembly.
@triton.jit
def _gather(pointers):
    if INTERPRETED:
        return tl.load(pointers)
    else:  # noqa: RET505  (Triton would compile what follows a return)
        return tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [pointers], tl.float32, is_pure=True, pack=1
        )


@triton.jit
def _scatter_add(pointers, values):
    """Needs four warps to a 64×64 tile: with more, two threads could hold the same value."""
    if INTERPRETED:
        tl.atomic_add(pointers, values, values != 0)
    else:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.neu.f32 p, $2, 0.0; @p red.global.add.f32 [$1], $2; }",
            "=r,l,f", [pointers.to(tl.int64), values], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def _bias(Table, head, distance, REACH: tl.constexpr):
    clamped = tl.minimum(tl.maximum(distance, -REACH), REACH)
    return _gather(Table + head * (2 * REACH + 1) + REACH + clamped)


@triton.jit
def _mask(scores, Bits, entry, full_start):
    """-inf where a partial tile has no edge."""
    if entry < full_start:
        words = tl.load(Bits + tl.cast(entry, tl.int64) * TILE + tl.arange(0, scores.shape[0]))
        low, high = words.to(tl.int32)[:, None], (words >> 32).to(tl.int32)[:, None]
        columns = tl.arange(0, TILE)[None, :]
        edges = tl.where(columns < 32, low, high) & (1 << columns % 32)
        scores = tl.where(edges != 0, scores, -float("inf"))
    return scores


@triton.jit
def _mix(x):
    x *= MULTIPLIER_0
    return (x ^ (x >> 15)) * MULTIPLIER_1


@triton.jit
def _salt(seed, index):
    x = _mix(_mix(index + seed) ^ seed)
    return x ^ (x >> 16 & 0xFFFF)


@triton.jit
def _seeds(Seed, batch_head):
    """The seeds of the queries' salts and of the keys'."""
    return _salt(tl.load(Seed), batch_head.to(tl.int32)), tl.load(Seed + 1)


@triton.jit
def _kept(row_seed, rows, column_seed, columns, threshold):
    return _mix(_salt(row_seed, rows)[:, None] ^ _salt(column_seed, columns)[None, :]) >= threshold


# fmt: off
@kernel
def forward(
    Out, LogSumExp,
    Q, K, V, q_strides, k_strides, v_strides, query_count, key_count, heads, scale,
    Spans, Others, Bits, spans_step,
    Table, QueryAt, KeyAt, query_at_step, key_at_step,
    Seed, threshold, kept_scale,
    SIZE: tl.constexpr, GROUP: tl.constexpr, REACH: tl.constexpr, ROWS: tl.constexpr,
):
    batch, head, strip = _place(query_count, heads)
    Spans += batch * spans_step + strip * 3
    start, full_start, end = tl.load(Spans), tl.load(Spans + 1), tl.load(Spans + 2)
    queries = strip * TILE + tl.arange(0, ROWS)
    q = _load(Q, q_strides, batch, head, strip, query_count, ROWS, SIZE)
    if Table is not None:
        query_at = _positions(QueryAt, batch * query_at_step, queries, query_count)
    if Seed is not None:
        query_seed, key_seed = _seeds(Seed, batch * heads + head)

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row with no edge gives no NaN
    total = tl.zeros([ROWS], tl.float32)
    out = tl.zeros(q.shape, tl.float32)
    for entry in range(start, end):
        other = tl.load(Others + entry)
        keys = other * TILE + tl.arange(0, TILE)
        k = _load(K, k_strides, batch, head // GROUP, other, key_count, TILE, SIZE)
        v = _load(V, v_strides, batch, head // GROUP, other, key_count, TILE, SIZE)
        scores = _dot(q, tl.trans(k))
        if Table is not None:
            key_at = _positions(KeyAt, batch * key_at_step, keys, key_count)
            scores += _bias(Table, head, key_at[None, :] - query_at[:, None], REACH) * (1 / scale)
        scores = _mask(scores, Bits, entry, full_start)

        new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
        weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if Seed is not None:
            weights = tl.where(_kept(query_seed, queries, key_seed, keys, threshold), weights, 0.0)
        out = _dot(weights, v, out * decay[:, None])

    total = tl.where(total == 0, 1.0, total)
    _store(Out, out * (kept_scale / total)[:, None], batch, head, strip, query_count, heads, SIZE)
    row = (batch * heads + head) * query_count + queries
    tl.store(LogSumExp + row, peak + tl.log2(total), queries < query_count)


@kernel
def backward_queries(
    GradQ, GradTable, Delta, GradOut, grad_out_strides, Out, out_strides, LogSumExp,
    Q, K, V, q_strides, k_strides, v_strides, query_count, key_count, heads, scale,
    Spans, Others, Bits, spans_step,
    Table, QueryAt, KeyAt, query_at_step, key_at_step,
    Seed, threshold, kept_scale,
    SIZE: tl.constexpr, GROUP: tl.constexpr, REACH: tl.constexpr, COPIES: tl.constexpr,
):
    """Also writes Delta, the sum of out · grad_out for each query, which `backward_keys` reads."""
    batch, head, strip = _place(query_count, heads)
    Spans += batch * spans_step + strip * 3
    start, full_start, end = tl.load(Spans), tl.load(Spans + 1), tl.load(Spans + 2)
    queries = strip * TILE + tl.arange(0, TILE)
    q = _load(Q, q_strides, batch, head, strip, query_count, TILE, SIZE)
    grad_out = _load(GradOut, grad_out_strides, batch, head, strip, query_count, TILE, SIZE)
    out = _load(Out, out_strides, batch, head, strip, query_count, TILE, SIZE)
    row = (batch * heads + head) * query_count + queries
    logsumexp = tl.load(LogSumExp + row, queries < query_count, other=0.0)
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    tl.store(Delta + row, delta, queries < query_count)
    if Table is not None:
        query_at = _positions(QueryAt, batch * query_at_step, queries, query_count)
    if GradTable is not None:
        Middle = GradTable + ((batch + strip) % COPIES * heads + head) * (2 * REACH + 1) + REACH
        far_before, far_after = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    if Seed is not None:
        query_seed, key_seed = _seeds(Seed, batch * heads + head)

    grad_q = tl.zeros(q.shape, tl.float32)
    for entry in range(start, end):
        other = tl.load(Others + entry)
        keys = other * TILE + tl.arange(0, TILE)
        k = _load(K, k_strides, batch, head // GROUP, other, key_count, TILE, SIZE)
        v = _load(V, v_strides, batch, head // GROUP, other, key_count, TILE, SIZE)
        scores = _dot(q, tl.trans(k))
        if Table is not None:
            key_at = _positions(KeyAt, batch * key_at_step, keys, key_count)
            distance = key_at[None, :] - query_at[:, None]
            scores += _bias(Table, head, distance, REACH) * (1 / scale)
        scores = _mask(scores, Bits, entry, full_start)

        weights = tl.exp2(scores * (scale * LOG2_E) - logsumexp[:, None])
        grad_weights = _dot(grad_out, tl.trans(v))
        if Seed is not None:
            kept = _kept(query_seed, queries, key_seed, keys, threshold)
            grad_weights = tl.where(kept, grad_weights * kept_scale, 0.0)
        grad_scores = weights * (grad_weights - delta[:, None])
        grad_q = _dot(grad_scores, k, grad_q)
        if GradTable is not None:
            # All far keys share two cells of the table, for which atomic additions would queue.
            far_before += tl.sum(tl.where(distance < -REACH, grad_scores, 0.0), 1)
            far_after += tl.sum(tl.where(distance > REACH, grad_scores, 0.0), 1)
            _scatter_add(Middle + distance, tl.where(tl.abs(distance) <= REACH, grad_scores, 0.0))

    _store(GradQ, grad_q * scale, batch, head, strip, query_count, heads, SIZE)
    if GradTable is not None:
        tl.atomic_add(Middle - REACH, tl.sum(far_before), sem="relaxed")
        tl.atomic_add(Middle + REACH, tl.sum(far_after), sem="relaxed")


@kernel
def backward_keys(
    GradK, GradV, Delta, GradOut, grad_out_strides, LogSumExp,
    Q, K, V, q_strides, k_strides, v_strides, query_count, key_count, heads, scale,
    Spans, Others, Bits, spans_step,
    Table, QueryAt, KeyAt, query_at_step, key_at_step,
    Seed, threshold, kept_scale,
    SIZE: tl.constexpr, GROUP: tl.constexpr, REACH: tl.constexpr,
):
    batch, key_head, strip = _place(key_count, heads // GROUP)
    Spans += batch * spans_step + (tl.cdiv(query_count, TILE) + strip) * 3
    start, full_start, end = tl.load(Spans), tl.load(Spans + 1), tl.load(Spans + 2)
    keys = strip * TILE + tl.arange(0, TILE)
    k = _load(K, k_strides, batch, key_head, strip, key_count, TILE, SIZE)
    v = _load(V, v_strides, batch, key_head, strip, key_count, TILE, SIZE)
    if Table is not None:
        key_at = _positions(KeyAt, batch * key_at_step, keys, key_count)

    grad_k = tl.zeros(k.shape, tl.float32)
    grad_v = tl.zeros(v.shape, tl.float32)
    for step in range(start * GROUP, end * GROUP):  # each tile, for each head of the group
        entry, head = step // GROUP, key_head * GROUP + step % GROUP
        other = tl.load(Others + entry)
        queries = other * TILE + tl.arange(0, TILE)
        q = _load(Q, q_strides, batch, head, other, query_count, TILE, SIZE)
        grad_out = _load(GradOut, grad_out_strides, batch, head, other, query_count, TILE, SIZE)
        row = (batch * heads + head) * query_count + queries
        logsumexp = tl.load(LogSumExp + row, queries < query_count, other=0.0)
        scores = _dot(k, tl.trans(q))  # [keys, queries]
        if Table is not None:
            query_at = _positions(QueryAt, batch * query_at_step, queries, query_count)
            scores += _bias(Table, head, key_at[:, None] - query_at[None, :], REACH) * (1 / scale)
        scores = _mask(scores, Bits, entry, full_start)

        weights = tl.exp2(scores * (scale * LOG2_E) - logsumexp[None, :])
        kept_weights = weights
        if Seed is not None:
            query_seed, key_seed = _seeds(Seed, batch * heads + head)
            kept = _kept(key_seed, keys, query_seed, queries, threshold)
            kept_weights = tl.where(kept, weights, 0.0)
        grad_v = _dot(kept_weights, grad_out, grad_v)
        delta = tl.load(Delta + row, queries < query_count, other=0.0)
        grad_weights = _dot(v, tl.trans(grad_out))
        if Seed is not None:
            grad_weights = tl.where(kept, grad_weights * kept_scale, 0.0)
        grad_k = _dot(weights * (grad_weights - delta[None, :]), q, grad_k)

    _store(GradK, grad_k * scale, batch, key_head, strip, key_count, heads // GROUP, SIZE)
    _store(GradV, grad_v * kept_scale, batch, key_head, strip, key_count, heads // GROUP, SIZE)
