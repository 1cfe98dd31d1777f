"""One training step. It needs neither Ray nor DeepSpeed, so that it can be timed without them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, distributed
from torch.utils.checkpoint import checkpoint

from seesay.models.interface import DialogModel
from seesay.training.objectives import TrainingBatch


class Strategy(Protocol):
    """An objective with its optimizer. Gradients are averaged over the ranks."""

    device: torch.device
    ranks: int

    def forward(self, batch: TrainingBatch) -> Tensor: ...

    def backward(self, loss: Tensor) -> None:
        """Add to the gradients."""

    def update(self, rate: float) -> float:
        """Clip, step and clear the gradients. Gives their norm before clipping."""


class StepResult(NamedTuple):
    loss: float  # for each target of the global batch
    gradient_norm: float
    tokens: int

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)


class MicroBatch(NamedTuple):
    """What one rank takes at once of a global batch."""

    batch: TrainingBatch
    weight: int = 1  # 0 for a dummy batch, which keeps a rank with no work in every collective


def train_step(strategy: Strategy, batches: Sequence[MicroBatch], rate: float) -> StepResult:
    """Learn from this rank's slice of a global batch. Every rank must bring as many."""
    counts = [[batch.targets * weight, batch.tokens * weight] for batch, weight in batches]
    targets, tokens = all_reduce(strategy, torch.tensor(counts).sum(0))
    # Every target weighs the same, however ranks and micro-batches split them.
    targets = targets.clamp(min=1)
    total = torch.zeros((), dtype=torch.float64, device=strategy.device)
    for batch, weight in batches:
        loss = strategy.forward(batch.to(strategy.device)) * weight
        total += loss.detach()
        strategy.backward(loss * strategy.ranks / targets)
    gradient_norm = strategy.update(rate)
    return StepResult(float(all_reduce(strategy, total) / targets), gradient_norm, int(tokens))


def all_reduce(strategy: Strategy, values: Tensor, op: Any = distributed.ReduceOp.SUM) -> Tensor:
    values = values.to(strategy.device)
    if strategy.ranks > 1:
        distributed.all_reduce(values, op)
    return values


def compile_layers(model: DialogModel) -> None:
    """Fuse each layer's norms, gates and dropout. Layers of a kind share one compilation."""
    for layer in model.checkpointed_layers():
        layer.forward = torch.compile(layer.forward, dynamic=True)


def checkpoint_activations(model: DialogModel) -> None:
    """Have each layer keep only its inputs, and run again in the backward pass."""
    for layer in model.checkpointed_layers():
        layer.forward = partial(_checkpointed, model, layer.forward)


def _checkpointed(
    model: DialogModel, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return checkpoint(
        lambda _, *inputs: forward(*inputs, **kwargs),
        # PyTorch replays a GPU's random numbers only if a tensor on it is among the arguments.
        torch.empty(0, device=model.device),
        *args,
        use_reentrant=False,
        # ZeRO-3 empties a frozen weight after its use, which the check takes for a difference.
        determinism_check="none",
    )
