"""Sees a job through: prepares its data and its model, and replaces workers that are lost."""

import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import ray

from seesay.cluster import Placement, connect, handling_signals, place
from seesay.errors import SeesayError
from seesay.models.storage import ModelFiles
from seesay.training.board import Board
from seesay.training.checkpoints import claim
from seesay.training.data import prepare_data, resolved, with_steps
from seesay.training.job import Job
from seesay.training.lease import Lease
from seesay.training.monitor import Monitor
from seesay.training.output import Output, Saved
from seesay.training.ranks import Lost
from seesay.training.start import checked_model
from seesay.training.workers import NoRoom, run_workers

LOOK_EVERY_S = 0.25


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
            ModelFiles(output.start.url).remove()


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
            with handling_signals(signal.SIGTERM, handler=self._on_sigterm):
                self._keep_training(placement)
        except KeyboardInterrupt:
            if not self.terminated:
                raise
        if not self.output.finished():
            step = self._latest().step
            saved = f"Step {step} is saved, and the same command goes on from there"
            self.monitor.say(f"Stopped by SIGTERM. {saved if step else 'Nothing was trained yet'}")
            raise SystemExit(128 + signal.SIGTERM)

    def _on_sigterm(self, *_: object) -> None:
        first, self.terminated = not self.terminated, True
        if first and not self.training:
            raise KeyboardInterrupt  # there is nothing to save

    def _over(self) -> bool:
        return self.terminated or self.output.finished()

    def _latest(self) -> Saved:
        return self.output.last_checkpoint() or self.output.start

    def _keep_training(self, placement: Placement) -> None:
        failures: Counter[int] = Counter()  # by the checkpoint that they threw the run back to
        while not self._over():
            start = self._latest()
            self._announce(start, placement)
            try:
                with self._watching() as board:
                    run_workers(self.output, start, placement, board)
                if not self._over():
                    self.monitor.say("A worker was told to stop. All have saved, and start anew")
                    self.monitor.restarts.inc()
            except NoRoom:
                self.monitor.say("Ray has found no room for the workers yet")
            except Lost as error:
                failures[step := self._latest().step] += 1
                if failures[step] > self.job.max_restarts:
                    raise SeesayError(f"training stopped: {error}") from error
                self.monitor.say(f"Restart {failures[step]} of {self.job.max_restarts}: {error}")
                self.monitor.restarts.inc()
            with suppress(SeesayError):  # with too few GPUs left, wait for others to come
                placement = place(self.job.workers, device="gpu" if placement.on_gpus else "cpu")

    def _announce(self, start: Saved, placement: Placement) -> None:
        job, kind = self.job, "GPU" if placement.on_gpus else "CPU"
        self.monitor.say(
            f"Training {job.title} on {placement.workers} {kind} worker(s), ZeRO-{job.zero}, "
            + job.precision
            + (f", resuming after step {start.step}" if start.step else "")
        )
        if placement.on_gpus and (free := _free_gpus()) < placement.workers:
            self.monitor.say(f"Waiting for {placement.workers} GPU(s): Ray has {free} free")

    @contextmanager
    def _watching(self) -> Iterator[Board]:
        """A thread passes the workers' news to the monitor, and SIGTERM to the workers."""
        board, done = Board(), threading.Event()

        def watch() -> None:
            while not done.wait(LOOK_EVERY_S):
                news = board.news()
                self.training = bool(news)
                self.monitor.show(news)
                if self.terminated:
                    board.ask_to_stop()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield board
        finally:
            done.set()
            thread.join()
            self.training = False
            self.monitor.show(board.news())
            board.clear()


def _free_gpus() -> int:
    return int(ray.available_resources().get("GPU", 0))
