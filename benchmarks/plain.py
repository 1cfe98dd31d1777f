"""A training step in one process and plain PyTorch, with neither Ray nor DeepSpeed."""

from typing import Any

import torch
from torch import Tensor, nn

from seesay.training.objectives import Objective
from seesay.training.optimizer import OptimizerConfig, make_optimizer, set_rate
from seesay.training.step import MicroBatch, StepResult, train_step


class PlainStrategy:
    """`loss` is an objective, or a peer's model that gives its summed loss."""

    ranks = 1

    def __init__(self, loss: nn.Module, config: OptimizerConfig) -> None:
        self.loss, self.config, self.device = loss.train(), config, next(loss.parameters()).device
        self.optimizer = make_optimizer(loss.model if isinstance(loss, Objective) else loss, config)

    def step(self, batch: Any, rate: float = 1e-5) -> StepResult:
        return train_step(self, [MicroBatch(batch)], rate)

    def forward(self, batch: Any) -> Tensor:
        return self.loss(batch)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self, rate: float) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self.loss.parameters(), self.config.clip_norm)
        set_rate(self.optimizer, rate)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)


@torch.no_grad()
def mean_loss(loss: nn.Module, batch: Any) -> float:
    """With no dropout, so that both sides of a benchmark can be compared."""
    return float(loss.eval()(batch.to(next(loss.parameters()).device))) / batch.targets
