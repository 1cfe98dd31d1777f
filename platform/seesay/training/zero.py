"""DeepSpeed's engine, with a state that does not depend on the stage or the number of ranks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from torch import Tensor, distributed, nn

from seesay.backends.deepspeed import initialize
from seesay.inference.precision import precision_on
from seesay.linear import use_fast_linear
from seesay.training.job import Job
from seesay.training.objectives import Objective, TrainingBatch
from seesay.training.optimizer import make_optimizer, set_rate
from seesay.training.step import all_reduce, checkpoint_activations

Read = Callable[[str], Tensor]

MOMENTS = ("exp_avg", "exp_avg_sq")
BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default takes 2 GB, whatever the model's size


class ZeroStrategy:
    """Every rank must call each method."""

    def __init__(self, objective: Objective, job: Job, device: torch.device) -> None:
        self.model = model = objective.to(device).train().model
        self.objective, self.device, self.stage = objective, device, job.zero
        self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
        # With `auto` on unlike nodes, the least able decides.
        in_bf16 = torch.tensor(int(precision_on(device, job.precision) == "bf16"))
        self.precision = "bf16" if all_reduce(self, in_bf16, distributed.ReduceOp.MIN) else "fp32"
        use_fast_linear(model)
        self.adam = make_optimizer(model, job.optimizer)
        trained = self._adam_parameters()
        bucket = min(BUCKET_ELEMENTS, sum(parameter.numel() for parameter in trained))
        zero: dict[str, Any] = {"stage": job.zero, "reduce_bucket_size": bucket}
        if job.offload_optimizer:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
        if job.checkpoint_activations:
            checkpoint_activations(model)
        config = {
            "train_micro_batch_size_per_gpu": 1,  # it counts samples with this, and no more
            "gradient_clipping": job.optimizer.clip_norm,
            "bf16": {"enabled": self.precision == "bf16"},
            "managed_gradient_accumulation": False,  # a step takes all gradients since the last
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,  # PyTorch's fused Adam needs no compiler
        }
        self.engine = initialize(objective, self.adam, config)
        if self.stage == 0:
            # Under bf16, DeepSpeed has given Adam fp32 copies, and has counted a step on them.
            self._masters = dict(zip(trained, self._adam_parameters(), strict=True))
            self._set_adam_step(0)
        elif self.stage < 3:
            # DeepSpeed looks for the moments once, after its first group's step, and so would
            # never find those of the other groups.
            for flat in self._adam_parameters():
                moments = {moment: torch.zeros_like(flat) for moment in MOMENTS}
                self.adam.state[flat] = {"step": flat.new_zeros(()), **moments}

    def forward(self, batch: TrainingBatch) -> Tensor:
        return self.engine(batch)

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss)
        if self.stage == 0:
            for parameter in self._masters:
                if parameter.grad is None:  # as the all-reduce and the other stages do
                    parameter.grad = torch.zeros_like(parameter)

    def update(self, rate: float) -> float:
        set_rate(self.adam, rate)
        self.engine.step()
        norm = float(self.engine.get_global_grad_norm())
        return norm if norm >= 0 else math.nan  # -1 is DeepSpeed's word for "not finite"

    def weights(self) -> dict[str, Tensor]:
        """In the first rank, the model's own weights, whole and in fp32."""
        return self._kept(self._weights())

    def moments(self) -> dict[str, Tensor]:
        """In the first rank, Adam's moments, whole, each as `<parameter>.<moment>`."""
        return self._kept(self._moments())

    def _kept(self, tensors: Iterator[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """All ranks help to put each tensor together, and the first keeps it."""
        return {name: tensor.cpu().contiguous() for name, tensor in tensors if self.rank == 0}

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, value in self.model.state_dict(keep_vars=True).items():
            if name in self.model.borrowed:
                continue
            if not isinstance(value, nn.Parameter):
                yield name, value
            elif not value.requires_grad:
                with deepspeed.zero.GatheredParameters(value):
                    whole = value.to(torch.float32, copy=True)
                yield name, whole
            elif self.stage == 0:
                yield name, self._masters[value].detach()
            else:
                yield name, fragments.safe_get_full_fp32_param(value)

    def _moments(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._trained():
            for moment in MOMENTS:
                if self.stage == 0:
                    value = self.adam.state[self._masters[parameter]][moment]
                else:
                    value = fragments.safe_get_full_optimizer_state(parameter, moment)
                yield f"{name}.{moment}", value

    def restore(self, step: int, weights: Read, moments: Read, batch: TrainingBatch) -> None:
        """Take up the state after `step`, from what `weights` and `moments` gave."""
        # Adam's state exists only after a step, so take one that changes nothing.
        self.backward(self.forward(batch.to(self.device)) * 0)
        self.update(rate=0.0)
        self._set_adam_step(step)
        for name, parameter in self._trained():
            self._put(parameter, weights(name), None)
            for moment in MOMENTS:
                self._put(parameter, moments(f"{name}.{moment}"), moment)

    @torch.no_grad()
    def _put(self, parameter: nn.Parameter, value: Tensor, moment: str | None) -> None:
        if self.stage == 0:
            master = self._masters[parameter]
            (self.adam.state[master][moment] if moment else master).copy_(value)
            return
        if self.stage == 3:  # its setters for whole tensors fail where the ranks split unevenly
            padded = nn.functional.pad(value.flatten(), (0, -value.numel() % self.ranks))
            value = padded.chunk(self.ranks)[self.rank]
            put_weight = fragments.safe_set_local_fp32_param
            put_moment = fragments.safe_set_local_optimizer_state
        else:
            put_weight = fragments.safe_set_full_fp32_param
            put_moment = fragments.safe_set_full_optimizer_state
        if moment:
            put_moment(parameter, value, moment)
        else:
            put_weight(parameter, value)

    def _trained(self) -> list[tuple[str, nn.Parameter]]:
        return [(name, p) for name, p in self.model.named_parameters() if p.requires_grad]

    def _adam_parameters(self) -> list[Tensor]:
        return [parameter for group in self.adam.param_groups for parameter in group["params"]]

    def _set_adam_step(self, step: int) -> None:
        for state in self.adam.state.values():
            state["step"].fill_(step)
