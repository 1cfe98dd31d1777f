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
from seesay.models.folder import load_model, opened_model
from seesay.models.storage import MOMENTS_FILE, WEIGHTS_FILE
from seesay.training import costs
from seesay.training.feed import Feed
from seesay.training.journal import Journal, Record
from seesay.training.optimizer import freeze
from seesay.training.output import Output, Saved
from seesay.training.step import Part, accumulated_step
from seesay.training.validation import Validator, updated
from seesay.training.zero import ZeroEngine

COUNTED_DIALOGS = 8  # whose arithmetic stands for that of all


class Loop:
    def __init__(
        self, output: Output, start: Saved, device: torch.device, tell: Callable[[Record], None]
    ) -> None:
        self.output, self.job, self.device = output, output.job, device
        self.step, self.best = start.step, start.best
        self.first = distributed.get_rank() == 0
        self.journal = Journal(output, tell)
        with opened_model(start.url, device) as (model, folder):
            self.model = model.train()
            freeze(self.model, self.job.optimizer)
            self.feed = Feed(str(self.job.data), self.model, self.job)
            output.check_unchanged("data", self.feed.shards)
            self.peak_tokens_per_s = self._peak_tokens_per_s() if self.first else None
            self.engine = ZeroEngine(self.model, self.job, device)
            if start.step:
                with (
                    safe_open(folder / WEIGHTS_FILE, "pt") as weights,
                    safe_open(folder / MOMENTS_FILE, "pt") as moments,
                ):
                    self.engine.restore(
                        start.step, weights.get_tensor, moments.get_tensor, self.feed.stand_in
                    )
        settings = self.job.validation
        self.validator = Validator(self.engine, self.job, settings) if settings else None
        if self.validator:
            output.check_unchanged("validation.data", self.validator.feed.shards)
        if self.validator and self.validator.settings.metric != "loss" and not start.step:
            self.validator.scores()  # a metric that the task lacks must not show only hours later

    def run(self, stopping: threading.Event) -> None:
        """Train to the end and export the model; or, once any rank is `stopping`, only save."""
        batches = self.feed.batches(range(self.step, self.job.steps))
        if self.first:
            self.output.prune(self.step)
        with self.journal.after(self.step) if self.first else nullcontext():
            while not self._ended():
                started_at = time.perf_counter()
                self.step += 1
                record, stop = self._learn(next(batches), started_at, stopping)
                record |= self._validate()
                if self.first:
                    self.journal.add(record)
                improved = self.best is not None and self.best.step == self.step
                if stop or improved or self.step % self.job.checkpoint_every == 0:
                    self._save_checkpoint()
                if stop and not self._ended():
                    return
        self._export()

    def _ended(self) -> bool:
        patience = self.job.validation and self.job.validation.patience
        gave_up = bool(patience and self.best and self.best.waited >= patience)
        return gave_up or self.step == self.job.steps

    def _learn(
        self, parts: list[Part], started_at: float, stopping: threading.Event
    ) -> tuple[Record, bool]:
        waited_s = time.perf_counter() - started_at
        _seed(self.device, self.job.seed, self.step, self.engine.rank)
        rate = self.job.optimizer.rate(self.step, self.job.steps)
        result = accumulated_step(self.engine, parts, rate)
        if not result.finite:
            if self.first:
                self.journal.flush()
            distributed.barrier()  # the first rank to fail ends the others
            raise SeesayError(
                f"at step {self.step} the loss is {result.loss:.4g} and the gradient's norm "
                f"{result.gradient_norm:.4g}: try a lower optimizer.learning_rate"
            )
        waited_s, memory, stop = self._highest(
            waited_s, costs.peak_memory_bytes(self.device), stopping.is_set()
        )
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
        return record, bool(stop)

    def _highest(self, *values: float) -> list[float]:
        """Each value's highest over the ranks."""
        if self.engine.ranks == 1:
            return list(values)
        highest = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(highest, distributed.ReduceOp.MAX)
        return highest.tolist()

    def _validate(self) -> Record:
        validator = self.validator
        if validator is None:
            return {}
        every = validator.settings.every
        if (
            self.step % (len(self.feed.epoch()) if every == "epoch" else every)
            and self.step < self.job.steps
        ):
            return {}
        scores, interval = validator.scores()
        self.best = updated(self.best, self.step, scores, interval, validator.settings)
        return {"validation": scores}

    def _save_checkpoint(self) -> None:
        weights, moments = self.engine.weights(), self.engine.moments()
        if self.first:
            self.journal.flush()
            saved = Saved(self.output.checkpoint_url(self.step), self.step, self.best)
            self.output.save(saved, self.model, weights, moments)
            self.output.prune(self.step)
            self.journal.announce(last_checkpoint_timestamp_seconds=time.time())

    def _export(self) -> None:
        weights, step = self.engine.weights(), self.best.step if self.best else self.step
        if self.first:
            if step != self.step:
                weights = load_model(self.output.checkpoint_url(step), "cpu").state_dict()
            self.output.save(Saved(self.output.model_url, step, self.best), self.model, weights)

    def _peak_tokens_per_s(self) -> float | None:
        """The speed at which all GPUs would be at their peak, if that is known."""
        on_gpu = self.device.type == "cuda"
        if not (peak := on_gpu and costs.peak_flops(torch.cuda.get_device_name(self.device))):
            return None
        sample = self.feed.shards.read(self.feed.indices[:COUNTED_DIALOGS])
        batches = [self.model.collate([dialog]) for dialog in sample if self.model.examples(dialog)]
        flops = costs.flops_per_token(self.model, batches or [self.feed.stand_in])
        return peak * distributed.get_world_size() / flops


def _seed(device: torch.device, *key: int) -> None:
    """Dropout follows from the step, so a checkpoint needs no generator's state."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
