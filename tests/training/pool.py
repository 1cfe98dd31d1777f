"""Real DeepSpeed ranks in plain processes, in place of Ray's: a run then takes under a second."""

import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partialmethod
from socketserver import BaseServer
from unittest.mock import patch

import pytest
import torch
from torch import distributed

from seesay import linear
from seesay.cluster import Placement
from seesay.errors import SeesayError
from seesay.training import driver
from seesay.training.control import Control
from seesay.training.ray_train import Lost, Preempted, RestartPolicy, announcement

STOCK_LINEAR = torch.nn.functional.linear


class Fate:
    """Stands where the loop asks whether to stop: once after each step."""

    def __init__(self, step, stops, crashes):
        self.step, self.stops, self.crashes = step, stops, crashes

    def is_set(self):
        self.step += 1
        if self.step in self.crashes:
            raise Lost(f"crash at step {self.step}")
        return (
            self.step in self.stops and distributed.get_rank() == distributed.get_world_size() - 1
        )


def join(store, rank, ranks):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    store = distributed.FileStore(store, ranks)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=1)
    )


def work(output, start, fate, least_work):
    from seesay.training.loop import Loop

    linear.LEAST_WORK, metrics = least_work, {}
    # ZeRO-3 leaves one of its own, which rounds differently.
    torch.nn.functional.linear = STOCK_LINEAR
    try:
        finished = Loop(output, start, torch.device("cpu")).run(
            fate, lambda latest: bool(metrics.update(latest))
        )
    except (Lost, SeesayError):
        raise
    except Exception:
        traceback.print_exc()
        os._exit(1)  # or the other ranks would wait for this one
    if not finished:
        raise Preempted
    return metrics


class Pool:
    def __init__(self, stack):
        self.stack, self.groups = stack, {}
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())

    def train(self, job, stops=(), crashes=(), before_restart=lambda: None):
        """`driver.train`. One rank is told to stop at each of `stops`; each crash comes once."""
        crashes = list(crashes)

        def fit(output, placement, control):
            """As Ray Train's controller: new workers, until they finish or the policy raises."""
            policy = RestartPolicy(output.job.output, job.max_restarts, control)
            while True:
                control.begin_attempt()
                start = output.latest()
                control.say(announcement(output, placement, start.step))
                task = work, output, start, Fate(start.step, stops, crashes[:1]), linear.LEAST_WORK
                ranks = [rank.submit(*task) for rank in self.group(placement.workers)]
                errors = {n: error for n, rank in enumerate(ranks) if (error := rank.exception())}
                if not errors:
                    return policy.after_report(None, [rank.result() for rank in ranks], None)
                if any(isinstance(error, BrokenProcessPool) for error in errors.values()):
                    del self.groups[placement.workers]  # so that only this test fails
                    pytest.fail("a rank met an error: see its traceback")
                if isinstance(errors[0], Lost):
                    crashes.pop(0)
                policy.after_exception(None, errors)
                before_restart()

        def place(workers, device):
            return Placement(workers or 1, False, 1)

        fakes = {"connect": nullcontext, "control_channel": lambda: nullcontext(Control())}
        # Or each run would wait half a second for its metrics server to stop.
        prompt = partialmethod(BaseServer.serve_forever, poll_interval=0.01)
        with (
            patch.multiple(driver, fit=fit, place=place, **fakes),
            patch.object(BaseServer, "serve_forever", prompt),
        ):
            return driver.train(job)

    def group(self, ranks):
        if ranks not in self.groups:
            spawn, store = multiprocessing.get_context("spawn"), f"{self.folder}/{ranks}"
            self.groups[ranks] = [
                self.stack.enter_context(ProcessPoolExecutor(1, spawn, join, (store, rank, ranks)))
                for rank in range(ranks)
            ]
        return self.groups[ranks]


@contextmanager
def pool():
    with ExitStack() as stack:
        yield Pool(stack)
