"""What each worker runs. It needs a process group, and nothing of Ray."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from safetensors import safe_open
from torch import distributed

from seesay.errors import SeesayError
from seesay.models.files import MOMENTS_FILE, WEIGHTS_FILE
from seesay.models.folder import load_model, opened_model
from seesay.training import costs
from seesay.training.loader import DataLoader
from seesay.training.logger import Logger, Record
from seesay.training.objectives import objective_for
from seesay.training.optimizer import freeze
from seesay.training.output import Output, Saved
from seesay.training.step import MicroBatch, all_reduce, train_step
from seesay.training.validation import Validator
from seesay.training.zero import ZeroStrategy

COUNTED_DIALOGS = 8  # whose arithmetic stands for that of all
# A report waits for Ray's processes. Where those are slow, it comes more seldom, up to a limit.
REPORT_EVERY_S, REPORT_AT_LEAST_EVERY_S, REPORTING_SHARE = 1.0, 5.0, 0.05


class Loop:
    def __init__(self, output: Output, start: Saved, device: torch.device) -> None:
        self.output, self.job, self.device = output, output.job, device
        self.step, self.best = start.step, start.best
        self.first = distributed.get_rank() == 0
        self.logger, self._due = Logger(output), 0.0
        self.metrics: Record = {"step": start.step}  # the latest of everything
        with opened_model(start.url, device) as (model, folder):
            self.model, self.objective = model.train(), objective_for(model)
            freeze(self.model, self.job.optimizer)
            self.loader = DataLoader(str(self.job.data), self.objective, self.job)
            output.check_unchanged("data", self.loader.shards)
            self.peak_tokens_per_s = self._peak_tokens_per_s() if self.first else None
            self.strategy = ZeroStrategy(self.objective, self.job, device)
            if start.step and folder:
                with (
                    safe_open(folder / WEIGHTS_FILE, "pt") as weights,
                    safe_open(folder / MOMENTS_FILE, "pt") as moments,
                ):
                    self.strategy.restore(
                        start.step, weights.get_tensor, moments.get_tensor, self.loader.dummy_batch
                    )
        settings = self.job.validation
        self.validator = Validator(self.strategy, self.job, settings) if settings else None
        if self.validator:
            output.check_unchanged("validation.data", self.validator.loader.shards)
        if self.validator and self.validator.settings.metric != "loss" and not start.step:
            self.validator.scores()  # a metric that the task lacks must not show only hours later

    def run(self, stopping: threading.Event, report: Callable[[Record], bool]) -> bool:
        """Train to the end and export the model, or only save. Gives whether it got to the end.

        All ranks call `report` together. They stop if it says so to any, or if any is `stopping`.
        """
        batches = self.loader.batches(range(self.step, self.job.steps))
        if self.first:
            self.output.prune(self.step)
        with self.logger.after(self.step) if self.first else nullcontext():
            stop = self._report(report)
            while not (stop or self._ended()):
                started_at = time.perf_counter()
                self.step += 1
                record, stop, due = self._learn(next(batches), started_at, stopping)
                record |= self._validate()
                if self.first:
                    self.logger.add(record)
                self.metrics |= record | {"last_step_timestamp_seconds": time.time()}
                stop = stop or (due and self._report(report))
                improved = self.best is not None and self.best.step == self.step
                if stop or improved or self.step % self.job.checkpoint_every == 0:
                    self._save_checkpoint()
        if self._ended():
            self._export()
            report(dict(self.metrics))
        return self._ended()

    def _report(self, report: Callable[[Record], bool]) -> bool:
        started_at = time.monotonic()
        (stop,) = self._highest(report(dict(self.metrics)))
        pause_s = max((time.monotonic() - started_at) / REPORTING_SHARE, REPORT_EVERY_S)
        self._due = time.monotonic() + min(pause_s, REPORT_AT_LEAST_EVERY_S)
        return bool(stop)

    def _ended(self) -> bool:
        patience = self.job.validation and self.job.validation.patience
        gave_up = bool(patience and self.best and self.best.waited >= patience)
        return gave_up or self.step == self.job.steps

    def _learn(
        self, batches: list[MicroBatch], started_at: float, stopping: threading.Event
    ) -> tuple[Record, bool, bool]:
        """Also gives whether to stop, and whether a report is due."""
        waited_s = time.perf_counter() - started_at
        _seed(self.device, self.job.seed, self.step, self.strategy.rank)
        rate = self.job.optimizer.rate(self.step, self.job.steps)
        result = train_step(self.strategy, batches, rate)
        if not result.finite:
            if self.first:
                self.logger.flush()
            distributed.barrier()  # the first rank to fail ends the others
            raise SeesayError(
                f"at step {self.step} the loss is {result.loss:.4g} and the gradient's norm "
                f"{result.gradient_norm:.4g}: try a lower optimizer.learning_rate"
            )
        own = costs.peak_memory_bytes(self.device), stopping.is_set(), time.monotonic() >= self._due
        waited_s, memory, stop, due = self._highest(waited_s, *own)
        step_s = max(time.perf_counter() - started_at, waited_s)
        record = {
            "step": self.step,
            **result._asdict(),
            "learning_rate": rate,
            "step_s": round(step_s, 5),
            "tokens_per_second": round(result.tokens / step_s, 1),
            "data_wait_ratio": round(waited_s / step_s, 4),
            "memory_bytes": int(memory),
        }
        if self.peak_tokens_per_s:
            record["mfu_ratio"] = round(result.tokens / step_s / self.peak_tokens_per_s, 4)
        return record, bool(stop), bool(due)

    def _highest(self, *values: float) -> list[float]:
        """Each value's highest over the ranks."""
        own = torch.tensor(values, dtype=torch.float64)
        return all_reduce(self.strategy, own, distributed.ReduceOp.MAX).tolist()

    def _validate(self) -> Record:
        validator = self.validator
        if validator is None:
            return {}
        every = validator.settings.every
        steps = len(self.loader.epoch()) if every == "epoch" else every
        if self.step % steps and self.step < self.job.steps:
            return {}
        scores, self.best = validator.validate(self.step, self.best)
        return {"validation": scores}

    def _save_checkpoint(self) -> None:
        weights, moments = self.strategy.weights(), self.strategy.moments()
        if self.first:
            self.logger.flush()
            saved = Saved(self.output.checkpoint_url(self.step), self.step, self.best)
            self.output.save(saved, self.model, weights, moments)
            self.output.prune(self.step)
            self.metrics["last_checkpoint_timestamp_seconds"] = time.time()

    def _export(self) -> None:
        weights, step = self.strategy.weights(), self.best.step if self.best else self.step
        if self.first:
            if step != self.step:
                weights = load_model(self.output.checkpoint_url(step), "cpu").state_dict()
            self.output.save(Saved(self.output.model_url, step, self.best), self.model, weights)

    def _peak_tokens_per_s(self) -> float | None:
        """The speed at which all GPUs would be at their peak, if that is known."""
        on_gpu = self.device.type == "cuda"
        if not (peak := on_gpu and costs.peak_flops(torch.cuda.get_device_name(self.device))):
            return None
        sample = self.loader.shards.read(self.loader.indices[:COUNTED_DIALOGS])
        batches = [self.objective.collate([d]) for d in sample if self.objective.examples(d)]
        flops = costs.flops_per_token(self.objective, batches or [self.loader.dummy_batch])
        return peak * distributed.get_world_size() / flops


def _seed(device: torch.device, *key: int) -> None:
    """Dropout follows from the step, so a checkpoint needs no generator's state."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
