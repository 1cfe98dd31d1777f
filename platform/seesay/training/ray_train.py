"""A job as a run of Ray Train, which replaces lost workers.

Checkpoints are not handed to Ray: they are model folders, which outlive any one of its runs.
"""

import signal
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import ray.train
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import ScalingConfig, TrainingFailedError, UserCallback
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2.api.config import FailureConfig, RunConfig  # mypy takes ray.train's for v1's
from torch import distributed

from seesay.cluster import Placement, full_priority, is_private
from seesay.errors import SeesayError
from seesay.process import environment, handling_signals
from seesay.shards.format import FINISHED
from seesay.storage import Folder
from seesay.training import rendezvous
from seesay.training.control import Control
from seesay.training.output import Output, own_checkpoints

ENVIRONMENT = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # a relative path in the job means the same to a worker
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # how soon a report, or the end, is noticed
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",  # an evicted node has only 30 s
}
FOR_THE_DASHBOARD = {"RAY_TRAIN_ENABLE_STATE_TRACKING": "1"}  # which a private Ray does not have
RAY_TRAIN_FOLDER = ".seesay-ray"
RESERVED_CORES = 0.01  # so that CPU workers fit on whichever nodes are left

sigterm = threading.Event()  # in a worker. Once it is set in any, all save and end


class NoResources(Exception):
    """For a minute, the cluster has had no place for the workers."""


class Lost(Exception):
    """A worker met an error that new workers might not."""


class Preempted(Exception):
    """The workers were told to stop, and have saved."""


@dataclass
class RestartPolicy(UserCallback):
    """Runs in Ray's controller. `FailureConfig` alone would also retry a loss that is not finite,
    and would count a long run's failures together. An error raised here ends the run."""

    output: str
    max_restarts: int
    control: Control

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any
    ) -> None:
        self.control.report(metrics[0])

    def after_exception(self, run_context: Any, worker_exceptions: Mapping[int, Exception]) -> None:
        # When one worker fails, the others do too. A refusal or a death is the cause.
        errors = list(worker_exceptions.values())
        if refusals := [error for error in errors if isinstance(error, SeesayError)]:
            raise SeesayError(f"training stopped: {refusals[0]}")
        if self.control.stop_requested():
            raise Preempted
        if any(isinstance(error, Preempted) for error in errors):
            self.control.restart("A worker was told to stop. All have saved, and start anew")
        else:
            died = not all(isinstance(error, Lost) for error in errors)
            self.count("a worker died" if died else str(errors[0]))

    def count(self, cause: str) -> None:
        saved = [0]
        with suppress(SeesayError):  # the store may be what has failed
            saved += [n for n, files in own_checkpoints(self.output).items() if files.is_complete()]
        if not self.control.restart_after_failure(cause, saved[-1], self.max_restarts):
            raise SeesayError(f"training stopped: {cause}")


def fit(output: Output, placement: Placement, control: Control) -> None:
    """Until the job is done or stopped, or the workers cannot be started."""
    job, folder = output.job, output.folder
    policy = RestartPolicy(job.output, job.max_restarts, control)
    trainer = TorchTrainer(
        lambda: _work(output, placement, control),
        torch_config=_Config(control=control),
        scaling_config=ScalingConfig(
            num_workers=placement.workers,
            use_gpu=placement.on_gpus,
            resources_per_worker={"GPU": 1.0} if placement.on_gpus else {"CPU": RESERVED_CORES},
            placement_strategy="PACK" if placement.on_gpus else "SPREAD",
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            name=PurePosixPath(folder.path).name,
            # Ray Train keeps little here, but it checks that every worker sees the folder.
            storage_path=f"{folder.path}/{RAY_TRAIN_FOLDER}",
            storage_filesystem=PyFileSystem(FSSpecHandler(folder.fs)),
            worker_runtime_env={"env_vars": full_priority()},
            # If workers cannot be started, the driver looks again at what the cluster has.
            failure_config=FailureConfig(max_failures=-1, controller_failure_limit=0),
            callbacks=[policy],
        ),
    )
    if is_private():
        from seesay.backends import local_ray

        local_ray.trim_trainer(trainer)
    try:
        # Ray's handler for Ctrl-C would stay, after it has aborted the run and exited with 0.
        with (
            environment(ENVIRONMENT | ({} if is_private() else FOR_THE_DASHBOARD)),
            handling_signals(signal.SIGINT, handler=signal.default_int_handler),
        ):
            trainer.fit()
    except SystemExit:
        raise KeyboardInterrupt from None
    except TrainingFailedError as error:
        _explain(getattr(error, "controller_failure", error), policy)
    finally:
        with suppress(OSError):
            folder.fs.rm(f"{folder.path}/{RAY_TRAIN_FOLDER}", recursive=True)


def _explain(failure: Exception, policy: RestartPolicy) -> None:
    from seesay.backends import ray_state

    if isinstance(failure, SeesayError):
        raise failure from None
    if ray_state.is_startup_timeout(failure):
        raise NoResources from failure
    if "Unable to set up cluster storage" in str(failure):
        raise _not_shared(policy.output) from failure
    if not isinstance(failure, Preempted):
        policy.control.begin_attempt()
        policy.count(str(failure).strip().partition("\n")[0])


def _not_shared(url: str) -> SeesayError:
    return SeesayError(
        f"not every node sees {url}: name a folder that they share, or a URL such as s3://..."
    )


def _work(output: Output, placement: Placement, control: Control) -> None:
    torch.set_num_threads(placement.threads)
    job, rank = output.job, ray.train.get_context().get_world_rank()

    def report(metrics: dict[str, Any]) -> bool:
        ray.train.report(metrics)
        return bool(ray.train.get_preemption_info()) or (rank == 0 and control.stop_requested())

    try:
        for url in filter(None, (job.data, job.validation.data if job.validation else None)):
            if Folder(url).size(FINISHED) is None:  # the driver has read it
                raise _not_shared(url)
        device, start = rendezvous.join(), [output.latest() if rank == 0 else output.start]
        distributed.broadcast_object_list(start)
        if rank == 0:
            control.say(announcement(output, placement, start[0].step))
        from seesay.training.loop import Loop  # DeepSpeed picks its accelerator when it is imported

        finished = Loop(output, start[0], device).run(sigterm, report)
        distributed.barrier()
    except SeesayError as error:
        # One with a cause passes on the failure of something else, such as the object store.
        raise (Lost(str(error)) if error.__cause__ else error) from None
    except Exception as error:
        log = f"error-worker-{rank}.txt"
        with suppress(SeesayError):
            log = output.write_text(log, traceback.format_exc())
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Lost(f"{cause} (see {log})") from None
    distributed.destroy_process_group()
    if not finished:
        raise Preempted


def announcement(output: Output, placement: Placement, step: int) -> str:
    job, kind = output.job, "GPU" if placement.on_gpus else "CPU"
    return (
        f"Training {job.title} on {placement.workers} {kind} worker(s), ZeRO-{job.zero}, "
        + job.precision
        + (f", resuming after step {step}" if step else "")
    )


def _catch_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sigterm.set())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


class _Backend(Backend):
    """Ray's own would open its rendezvous on every interface, so the workers join by themselves."""

    share_cuda_visible_devices = True  # NCCL needs to see the node's other GPUs

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        backend_config.control.begin_attempt()
        worker_group.execute(_catch_sigterm)  # on the main thread, which training is not


@dataclass
class _Config(TorchConfig):
    control: Control | None = None

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend
