"""One training step. It needs neither Ray nor DeepSpeed, so that it can be timed without them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, distributed
from torch.utils.checkpoint import checkpoint

from seesay.models.protocol import Batch, DialogModel
from seesay.training.optimizer import OptimizerConfig, make_optimizer, set_rate


class Engine(Protocol):
    """A model with its optimizer. Gradients are averaged over the ranks."""

    device: torch.device
    ranks: int

    def forward(self, batch: Batch) -> Tensor: ...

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


class Part(NamedTuple):
    """What one rank takes at once of a global batch."""

    batch: Batch
    weight: int = 1  # 0 for a stand-in, which keeps a rank with no work in every collective


def train_step(engine: Engine, batch: Batch, rate: float) -> StepResult:
    return accumulated_step(engine, [Part(batch)], rate)


def accumulated_step(engine: Engine, parts: Sequence[Part], rate: float) -> StepResult:
    """Learn from this rank's slice of a global batch. Every rank must bring as many parts."""
    counts = [[batch.targets * weight, batch.tokens * weight] for batch, weight in parts]
    targets, tokens = sum_over_ranks(engine, torch.tensor(counts).sum(0))
    # Every target weighs the same, however ranks and parts split them.
    targets = targets.clamp(min=1)
    total = torch.zeros((), dtype=torch.float64, device=engine.device)
    for batch, weight in parts:
        loss = engine.forward(batch.to(engine.device)) * weight
        total += loss.detach()
        engine.backward(loss * engine.ranks / targets)
    gradient_norm = engine.update(rate)
    return StepResult(float(sum_over_ranks(engine, total) / targets), gradient_norm, int(tokens))


def sum_over_ranks(engine: Engine, values: Tensor) -> Tensor:
    values = values.to(engine.device)
    if engine.ranks > 1:
        distributed.all_reduce(values)
    return values


def checkpoint_activations(model: DialogModel) -> None:
    """Have each layer keep only its inputs, and run again in the backward pass."""
    for layer in model.layers():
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


class PlainEngine:
    """One process and plain PyTorch: what training through DeepSpeed is compared with."""

    ranks = 1

    def __init__(self, model: DialogModel, config: OptimizerConfig) -> None:
        self.model, self.config, self.device = model.train(), config, model.device
        self.optimizer = make_optimizer(model, config)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self, rate: float) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.clip_norm)
        set_rate(self.optimizer, rate)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)
