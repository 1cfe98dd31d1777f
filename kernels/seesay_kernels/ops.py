"""The `torch.library` operators, which autograd and `torch.compile` see."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from seesay_kernels import torch_path
from seesay_kernels.problem import Problem, empty_token_major

# The fields of `Problem`, then the choice of backend.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? table, Tensor spans, Tensor others, Tensor bits, "
    "Tensor? query_positions, Tensor? key_positions, Tensor? seed, float scale, float dropout, "
    "bool triton"
)
torch.library.define("seesay::adjacency_attention", f"({_INPUTS}) -> (Tensor, Tensor)")
torch.library.define(
    "seesay::adjacency_attention_backward",
    f"(Tensor grad_out, Tensor out, Tensor logsumexp, bool learn_table, {_INPUTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
attend = torch.ops.seesay.adjacency_attention.default
attend_backward = torch.ops.seesay.adjacency_attention_backward.default


def _backend(triton: bool) -> ModuleType:
    if not triton:
        return torch_path
    from seesay_kernels import triton_path

    return triton_path


@torch.library.register_fake(attend)
def _outputs(q: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    # The PyTorch path holds whole rows of scores, and so needs no log-sum-exp.
    triton = inputs[-1]
    return empty_token_major(q), q.new_empty(q.shape[:3] if triton else 0, dtype=torch.float32)


@torch.library.register_fake(attend_backward)
def _gradients(
    grad_out: Tensor, out: Tensor, logsumexp: Tensor, learn_table: bool, *inputs: Any
) -> tuple[Tensor, ...]:
    q, k, v, table = inputs[:4]
    grad_table = table.new_empty(table.shape) if learn_table else q.new_empty(0)
    return empty_token_major(q), empty_token_major(k), empty_token_major(v), grad_table


@torch.library.impl("seesay::adjacency_attention", "default")
def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    out, logsumexp = _outputs(*inputs)
    _backend(inputs[-1]).forward(Problem(*inputs[:-1]), out, logsumexp)
    return out, logsumexp


@torch.library.impl("seesay::adjacency_attention_backward", "default")
def _backward(
    grad_out: Tensor, out: Tensor, logsumexp: Tensor, learn_table: bool, *inputs: Any
) -> tuple[Tensor, ...]:
    grads = _gradients(grad_out, out, logsumexp, learn_table, *inputs)
    _backend(inputs[-1]).backward(Problem(*inputs[:-1]), grad_out, out, logsumexp, *grads)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:-3])
    ctx.settings = inputs[-3:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad_out is not None:
        out, logsumexp, *inputs = ctx.saved_tensors
        learn_table = ctx.needs_input_grad[3]
        found = attend_backward(grad_out, out, logsumexp, learn_table, *inputs, *ctx.settings)
        grads[: 3 + learn_table] = found[: 3 + learn_table]
    return tuple(grads)


torch.library.register_autograd(attend, _differentiate, setup_context=_save)
