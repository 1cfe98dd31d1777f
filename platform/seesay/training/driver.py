"""Runs a job: prepares its data, starts its workers through Ray Train, and shows progress."""

import math
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import fsspec
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem  # type: ignore[import-untyped]
from ray.train import RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError, get_context
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Empty, Queue
from tqdm import tqdm

from seesay.cluster import Placement, absolute_url, connect, place
from seesay.errors import SeesayError
from seesay.prepare import prepare
from seesay.shards import ShardSet
from seesay.tasks import parse_source
from seesay.training import ranks
from seesay.training.job import Job
from seesay.training.output import Output, Saved

RAY_TRAIN_ENVIRONMENT = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # a relative path in the job means the same to a worker
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # how soon the end of a run is noticed
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process, whose news nothing reads
}
RAY_TRAIN_FOLDER = ".ray"


def train(job: Job) -> str:
    """Train, or go on from the last checkpoint. Gives the URL of the model folder."""
    job = replace(job, output=absolute_url(job.output))
    data_url = absolute_url(_find_data(job))
    output = Output(job, ShardSet(data_url).fingerprint)
    if output.finished():
        print(f"{job.output} has already finished its {job.steps} steps", file=sys.stderr)
        return output.model_url
    checkpoint = output.last_checkpoint()
    start = checkpoint.step if checkpoint else 0
    with connect():
        placement = place(job.workers)
        output.begin(start)
        print(
            f"Training {job.model_name} on {placement.workers} {'G' if placement.on_gpus else 'C'}"
            f"PU worker(s), ZeRO-{job.zero}, {job.precision}"
            + (f", resuming after step {start}" if start else ""),
            file=sys.stderr,
        )
        with _progress(job, start) as reports:
            work = partial(_work, job, data_url, checkpoint, placement, reports)
            _fit(work, placement, output)
    return output.model_url


def _find_data(job: Job) -> str:
    """The shard set to train on, prepared if need be."""
    if job.prepare is None:
        return str(job.data)
    source = parse_source(job.prepare)
    split = "train" if "train" in source.splits() else source.splits()[0]
    url = (job.data or f"{job.output}/data/{split}").rstrip("/")
    if split and not url.endswith(f"/{split}"):
        raise SeesayError(
            f"data is {url}, but the prepare section writes FOLDER/{split}: "
            "name that, or set prepare=null to train on other shards"
        )
    prepare(source, url.removesuffix(split))
    return url


def _work(
    job: Job, data_url: str, checkpoint: Saved | None, placement: Placement, reports: Queue
) -> None:
    torch.set_num_threads(placement.threads)
    try:
        device = ranks.join()
        from seesay.training import loop  # DeepSpeed picks its accelerator when it is imported

        loop.run(job, data_url, checkpoint, device, reports.put_nowait)
    except SeesayError:
        raise
    except Exception as error:
        log = f"{job.output}/error-worker-{get_context().get_world_rank()}.txt"
        with suppress(OSError), fsspec.open(log, "w", encoding="utf-8") as file:
            file.write(traceback.format_exc())
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise SeesayError(f"{cause} (see {log})") from None
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


class _Trainer(DataParallelTrainer):
    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray's handler would turn Ctrl-C into a successful exit, and never leave again."""

    def _create_default_callbacks(self) -> list[Any]:
        # Each starts a process. No Ray Data is read, and placement groups end with the job.
        # The cleaner would also wait 12 s for the dashboard, which a private Ray lacks.
        needless = ("DatasetsCallback", "PlacementGroupCleanerCallback")
        return [c for c in super()._create_default_callbacks() if type(c).__name__ not in needless]


def _fit(work: partial[None], placement: Placement, output: Output) -> None:
    # At most one core is reserved, so that other actors on the node cannot block the run.
    cores = math.floor(min(1, placement.cores) * 100) / 100
    with patch.dict(os.environ, RAY_TRAIN_ENVIRONMENT):
        trainer = _Trainer(
            lambda: work(),
            backend_config=ranks.SharedGpusConfig(),
            scaling_config=ScalingConfig(
                num_workers=placement.workers,
                use_gpu=placement.on_gpus,
                resources_per_worker={"GPU": 1} if placement.on_gpus else {"CPU": cores},
                placement_strategy="PACK" if placement.on_gpus else "SPREAD",
            ),
            # Ray Train keeps little here, but it checks that every worker sees the folder.
            run_config=RunConfig(
                name=RAY_TRAIN_FOLDER,
                storage_path=output.path,
                storage_filesystem=PyFileSystem(FSSpecHandler(output.fs)),
            ),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            causes = error.worker_failures.values() if isinstance(error, WorkerGroupError) else []
            lines = str(next(iter(causes), error)).strip().splitlines()
            raise SeesayError(f"training stopped: {lines[0]}") from error
        finally:
            with suppress(OSError):
                output.fs.rm(f"{output.path}/{RAY_TRAIN_FOLDER}", recursive=True)


@contextmanager
def _progress(job: Job, start: int) -> Iterator[Queue]:
    """A queue for the first worker's metrics, which show as a progress line."""
    reports, done = Queue(actor_options={"num_cpus": 0}), threading.Event()

    def show(bar: tqdm) -> None:
        while True:
            try:
                record = reports.get(timeout=0.25)
            except Empty:
                if done.is_set():
                    return
                continue
            if bar.n == start:
                bar.unpause()  # the workers' start says nothing of the time that is left
            bar.set_postfix_str(f"loss {record['loss']:.3f}", refresh=False)
            bar.update(record["step"] - bar.n)

    interval_s = 0.1 if sys.stderr.isatty() else 15  # a log file needs few lines
    with tqdm(
        desc=job.model_name, total=job.steps, initial=start, unit="step", mininterval=interval_s
    ) as bar:
        thread = threading.Thread(target=show, args=(bar,), daemon=True)
        thread.start()
        try:
            yield reports
        finally:
            done.set()
            thread.join(timeout=2)
