"""One training step. It needs neither Ray nor DeepSpeed, so that it can be timed without them."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, distributed

from seesay.models.protocol import Batch, DialogModel
from seesay.training.optimizer import OptimizerConfig, make_optimizer, set_rate


class Engine(Protocol):
    """A model with its optimizer. Gradients are averaged over the ranks."""

    device: torch.device
    ranks: int

    def forward(self, batch: Batch) -> Tensor: ...

    def backward(self, loss: Tensor) -> None: ...

    def update(self, rate: float) -> float:
        """Clip, step and clear the gradients. Gives their norm before clipping."""


class StepResult(NamedTuple):
    loss: float  # for each target of the global batch
    gradient_norm: float
    tokens: int

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)


def train_step(engine: Engine, batch: Batch, rate: float, weight: int = 1) -> StepResult:
    """Learn from this rank's slice of a global batch. A stand-in for an empty one has weight 0."""
    counts = [batch.targets * weight, batch.tokens * weight]
    totals = torch.tensor([0, *counts], dtype=torch.float64, device=engine.device)
    loss = engine.forward(batch.to(engine.device)) * weight
    totals[0] = loss.detach()
    if engine.ranks > 1:
        distributed.all_reduce(totals)
    # Every target weighs the same, however the ranks split them.
    engine.backward(loss * engine.ranks / totals[1].clamp(min=1).float())
    gradient_norm = engine.update(rate)
    total_loss, targets, tokens = totals.tolist()
    return StepResult(total_loss / max(targets, 1), gradient_norm, int(tokens))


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
