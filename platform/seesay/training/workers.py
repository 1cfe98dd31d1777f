"""Runs one group of workers through Ray Train, until it ends or is lost."""

import os
import traceback
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import ray
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train import ControllerError, ScalingConfig, WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2.api.config import FailureConfig, RunConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from torch import distributed

from seesay.cluster import Placement, draining_nodes, full_priority
from seesay.errors import SeesayError
from seesay.shards.manifest import FINISHED
from seesay.shards.store import Store
from seesay.training import ranks
from seesay.training.board import Board
from seesay.training.output import Output, Saved
from seesay.training.ranks import Lost

RAY_TRAIN_ENVIRONMENT = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # a relative path in the job means the same to a worker
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # how soon the end of a run is noticed
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process: the first worker watches
}
RAY_TRAIN_FOLDER = ".seesay-ray"
RESERVED_CORES = 0.01  # so that CPU workers fit on whichever nodes are left


class NoRoom(Exception):
    """For a minute, the cluster has had no place for the workers."""


def run_workers(output: Output, start: Saved, placement: Placement, board: Board) -> None:
    resources = {"GPU": 1.0} if placement.on_gpus else {"CPU": RESERVED_CORES}
    with patch.dict(os.environ, RAY_TRAIN_ENVIRONMENT):
        trainer = _Trainer(
            lambda: _work(output, start, placement.threads, board),
            backend_config=ranks.RanksConfig(),
            scaling_config=ScalingConfig(
                num_workers=placement.workers,
                use_gpu=placement.on_gpus,
                resources_per_worker=resources,
                placement_strategy="PACK" if placement.on_gpus else "SPREAD",
            ),
            # Ray Train keeps little here, but it checks that every worker sees the folder.
            run_config=RunConfig(  # type: ignore[arg-type]  # Ray annotates it with v1's
                name=RAY_TRAIN_FOLDER,
                storage_path=output.path,
                storage_filesystem=PyFileSystem(FSSpecHandler(output.fs)),
                worker_runtime_env={"env_vars": full_priority()},
                # The driver tries again itself: it knows what is worth it, and on which nodes.
                failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
            ),
        )
        try:
            trainer.fit()
        except WorkerGroupError as error:
            # When one worker fails, the others do too. A refusal or a death is the cause.
            failures = list(error.worker_failures.values())
            if refusals := [failure for failure in failures if isinstance(failure, SeesayError)]:
                raise SeesayError(f"training stopped: {refusals[0]}") from error
            died = not all(isinstance(failure, Lost) for failure in failures)
            raise Lost("a worker died" if died else failures[0]) from error
        except ControllerError as error:
            if isinstance(error.controller_failure, WorkerGroupStartupTimeoutError):
                raise NoRoom from error
            if "Unable to set up cluster storage" in str(error):
                raise _not_shared(output.job.output) from error
            raise Lost(str(error.controller_failure).strip().partition("\n")[0]) from error
        finally:
            with suppress(OSError):
                output.fs.rm(f"{output.path}/{RAY_TRAIN_FOLDER}", recursive=True)


def _not_shared(url: str) -> SeesayError:
    return SeesayError(
        f"not every node sees {url}: name a folder that they share, or a URL such as s3://..."
    )


def _work(output: Output, start: Saved, threads: int, board: Board) -> None:
    torch.set_num_threads(threads)
    try:
        job = output.job
        for url in filter(None, (job.data, job.validation.data if job.validation else None)):
            if Store(url).size(FINISHED) is None:  # the driver has read it
                raise _not_shared(url)
        device = ranks.join()
        from seesay.training.loop import Loop  # DeepSpeed picks its accelerator when it is imported

        nodes = [None] * distributed.get_world_size()
        distributed.all_gather_object(nodes, ray.get_runtime_context().get_node_id())

        def tell(news: dict[str, Any]) -> None:
            board.post(news)
            if board.asked_to_stop() or draining_nodes().intersection(nodes):
                ranks.stopping.set()

        Loop(output, start, device, tell).run(ranks.stopping)
        distributed.barrier()
    except SeesayError as error:
        # One with a cause passes on the failure of something else, such as the object store.
        raise (Lost(str(error)) if error.__cause__ else error) from None
    except Exception as error:
        log = f"error-worker-{ray.train.get_context().get_world_rank()}.txt"
        with suppress(OSError, SeesayError):
            log = output.write_text(log, traceback.format_exc())
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Lost(f"{cause} (see {log})") from None
    distributed.destroy_process_group()


class _Trainer(DataParallelTrainer):
    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray's handler would turn Ctrl-C into a successful exit, and never leave again."""

    def _create_default_callbacks(self) -> list[Any]:
        # Each starts a process. No Ray Data is read, and placement groups end with the job.
        # The cleaner would also wait 12 s for the dashboard, which a private Ray lacks.
        needless = ("DatasetsCallback", "PlacementGroupCleanerCallback")
        return [c for c in super()._create_default_callbacks() if type(c).__name__ not in needless]
