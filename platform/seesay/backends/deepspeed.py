"""DeepSpeed, kept from compiling anything."""

from typing import Any

import deepspeed
import torch
from torch import nn


def initialize(module: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> Any:
    # Otherwise it probes the compiler, and on a CPU builds C++. No public setting stops it.
    deepspeed.ops.__compatible_ops__ = {}
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    if engine.zero_optimization_stage() == 0:
        # With no one to send them to, it would still copy all gradients out and back.
        engine.enable_backward_allreduce = torch.distributed.get_world_size() > 1
    return engine
