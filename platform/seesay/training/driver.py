"""Sees a job through: prepares its data and its model, and watches its run of Ray Train."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import ray

from seesay.cluster import Placement, connect, place
from seesay.errors import SeesayError
from seesay.models.files import ModelFiles
from seesay.process import handling_signals
from seesay.training.control import Control, control_channel
from seesay.training.data import prepare_data, resolved, with_steps
from seesay.training.job import Job
from seesay.training.lease import Lease
from seesay.training.monitor import Monitor
from seesay.training.output import Output, claim
from seesay.training.ray_train import NoResources, fit
from seesay.training.start import checked_model

POLL_EVERY_S = 0.25


def train(job: Job) -> str:
    """Train, or go on from the last checkpoint. Gives the URL of the model folder.

    SIGTERM saves a checkpoint, and then raises SystemExit.
    """
    job = resolved(job)
    lease = Lease(job.output)
    with lease.held():
        stage = job.first_stage()
        for each in filter(None, (job, stage)):
            claim(each.output)
        prepare_data(job)
        output = Output(job := with_steps(job), lease)
        if output.finished():
            print(f"{job.output} has already finished", file=sys.stderr)
            return output.model_url
        checkpoint = output.last_checkpoint()
        monitor = Monitor(job, checkpoint.step if checkpoint else 0)
        aligning = stage and Output(with_steps(stage), lease)
        with monitor.serving(), connect():
            placement = place(job.workers, device=job.device)
            if aligning and checkpoint is None:
                if not aligning.finished():
                    checked_model(job)  # so that a fault of the second stage shows before the first
                    _run_stage(aligning, aligning.job, monitor, placement)
                job = replace(job, start_from=aligning.model_url)
            _run_stage(output, job, monitor, placement)
        if aligning and aligning.finished():
            aligning.remove_models()
    return output.model_url


def _run_stage(output: Output, first: Job, monitor: Monitor, placement: Placement) -> None:
    """`first` says which model to start with, unless there is a checkpoint."""
    try:
        checkpoint = output.last_checkpoint()
        monitor.begin(output.job, checkpoint.step if checkpoint else 0)
        if checkpoint is None:
            _save_first_model(output, first)
        output.write_text("job.yaml", output.job.to_yaml())
        _Supervisor(output, monitor).run(placement)
    finally:
        with suppress(SeesayError):
            output.lease.check()
            ModelFiles(output.start.url).remove_model()


def _save_first_model(output: Output, job: Job) -> None:
    """Made once and here, so that workers need neither this machine's files nor the model hub."""
    model = checked_model(job)
    output.save(output.start, model, model.state_dict())


class _Supervisor:
    def __init__(self, output: Output, monitor: Monitor) -> None:
        self.output, self.job, self.monitor = output, output.job, monitor
        self.training = self.terminated = False

    def run(self, placement: Placement) -> None:
        try:
            with (
                handling_signals(signal.SIGTERM, handler=self._on_sigterm),
                control_channel() as control,
            ):
                self._keep_training(placement, control)
        except KeyboardInterrupt:
            if not self.terminated:
                raise
        if not self.output.finished():
            step = self.output.latest().step
            saved = f"Step {step} is saved, and the same command goes on from there"
            self.monitor.say(f"Stopped by SIGTERM. {saved if step else 'Nothing was trained yet'}")
            raise SystemExit(128 + signal.SIGTERM)

    def _on_sigterm(self, *_: object) -> None:
        first, self.terminated = not self.terminated, True
        if first and not self.training:
            raise KeyboardInterrupt  # there is nothing to save

    def _keep_training(self, placement: Placement, control: Control) -> None:
        while not (self.terminated or self.output.finished()):
            free = int(ray.available_resources().get("GPU", 0)) if placement.on_gpus else None
            if free is not None and free < placement.workers:
                self.monitor.say(f"Waiting for {placement.workers} GPU(s): Ray has {free} free")
            try:
                with self._watching(control):
                    fit(self.output, placement, control)
            except NoResources:
                self.monitor.say("Ray has found no room for the workers yet")
            with suppress(SeesayError):  # with too few GPUs left, wait for others to come
                placement = place(self.job.workers, device="gpu" if placement.on_gpus else "cpu")

    @contextmanager
    def _watching(self, control: Control) -> Iterator[None]:
        """A thread passes the workers' metrics to the monitor, and SIGTERM to the workers."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(POLL_EVERY_S):
                self._poll(control)

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._poll(control)
            self.training = False

    def _poll(self, control: Control) -> None:
        metrics, messages, restarts = control.poll(self.terminated)
        self.training = bool(metrics)
        self.monitor.restarts.inc(restarts)
        for message in messages:
            self.monitor.say(message)
        self.monitor.show(metrics)
