"""What a model costs to train: arithmetic, and memory."""

import resource
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from seesay.training.objectives import Objective, TrainingBatch

# Dense bf16, by a word of the device's name. The first that matches counts.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
}


def peak_flops(device_name: str) -> float | None:
    words = f" {device_name.replace('-', ' ')} "
    return next((peak * 1e12 for name, peak in PEAK_TFLOPS.items() if f" {name} " in words), None)


def flops_per_token(objective: Objective, batches: Sequence[TrainingBatch]) -> float:
    """Of the matmuls in a forward and a backward pass, without attention's own."""

    def drop_gradient(parameter: Tensor) -> None:
        parameter.grad = None  # under ZeRO they may not all fit

    device, formulas = objective.model.device, {}
    if device.type == "cpu":
        from seesay.backends import onednn

        formulas = onednn.flop_formulas()
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with ExitStack() as hooks, counter:
        for parameter in filter(lambda p: p.requires_grad, objective.parameters()):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(drop_gradient))
        for batch in batches:
            objective(batch.to(device)).backward()
    return counter.get_total_flops() / sum(batch.tokens for batch in batches)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def activation_bytes(objective: Objective, batch: TrainingBatch) -> int:
    """What a forward pass keeps for the backward pass."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = objective(batch)  # held, so that no address is used twice
    weights = {parameter.untyped_storage().data_ptr() for parameter in objective.parameters()}
    del loss
    return sum(size for address, size in sizes.items() if address not in weights)


class StateBytes(NamedTuple):
    weights: float
    gradients: float
    optimizer: float


def state_bytes(trained: int, frozen: int, width: int, zero: int, workers: int) -> StateBytes:
    """On each worker, for so many parameters of `width` bytes."""
    masters = 4 if zero or width < 4 else 0  # Adam's own fp32 copy
    return StateBytes(
        (trained + frozen) * width / (workers if zero >= 3 else 1),
        trained * width / (workers if zero >= 2 else 1),
        trained * (8 + masters) / (workers if zero >= 1 else 1),
    )
