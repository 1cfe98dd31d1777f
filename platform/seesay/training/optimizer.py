"""AdamW and its schedule."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from seesay.errors import SeesayError


@dataclass(frozen=True)
class OptimizerConfig:
    learning_rate: float = 1e-3
    # By module name, such as {"t5": 0.1}. The longest match counts, and 0 freezes.
    rate_factors: dict[str, float] = field(default_factory=dict)
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0  # of matrices only
    clip_norm: float = 1.0
    warmup_steps: int = 0
    warmup_from: float = 0.0  # the rate at which the warm-up starts
    decay: Literal["linear", "cosine", "halving", "none"] = "linear"
    halve_every: int = 1000  # steps

    def __post_init__(self) -> None:
        for name in ("learning_rate", "epsilon", "clip_norm", "halve_every"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)}")
        if not all(n >= 0 for n in (self.weight_decay, self.warmup_steps, self.warmup_from)):
            raise ValueError("weight_decay, warmup_steps and warmup_from cannot be below 0")
        if not all(factor >= 0 for factor in self.rate_factors.values()):
            raise ValueError(f"rate_factors cannot be below 0, as in {self.rate_factors}")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be from 0 to below 1, not {self.betas}")

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of step `step` of `steps`, counted from 1."""
        if step <= self.warmup_steps:
            rise = self.learning_rate - self.warmup_from
            return self.warmup_from + rise * step / self.warmup_steps
        if self.decay == "halving":
            return self.learning_rate * 0.5 ** ((step - 1) // self.halve_every)
        done = (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "none": 1}
        return self.learning_rate * shares[self.decay]


def freeze(model: nn.Module, config: OptimizerConfig) -> dict[nn.Parameter, float]:
    """Freeze the parameters whose factor is 0. Gives the others, with their factors."""
    factors, unused = {}, set(config.rate_factors)
    for name, parameter in model.named_parameters():
        matches = [part for part in config.rate_factors if f"{name}.".startswith(f"{part}.")]
        unused -= set(matches)
        factor = config.rate_factors[max(matches, key=len)] if matches else 1.0
        if factor == 0:
            parameter.requires_grad_(False)
        if parameter.requires_grad:
            factors[parameter] = factor
    if unused:
        parts = ", ".join(name for name, _ in model.named_children())
        raise SeesayError(f"optimizer.rate_factors: no part {min(unused)!r} among {parts}")
    if not factors:
        raise SeesayError("optimizer.rate_factors freezes the whole model")
    return factors


def make_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.AdamW:
    """AdamW at rate 0, until `set_rate`, for the parameters that `freeze` leaves."""
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for parameter, factor in freeze(model, config).items():
        decay = config.weight_decay if parameter.ndim > 1 else 0.0
        empty = {"params": [], "factor": factor, "weight_decay": decay}
        groups.setdefault((factor, decay), empty)["params"].append(parameter)
    return torch.optim.AdamW(
        list(groups.values()), lr=0.0, betas=config.betas, eps=config.epsilon, fused=True
    )


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["factor"]
