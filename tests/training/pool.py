"""Real DeepSpeed ranks in plain processes, in place of Ray's: a run then takes under a second."""

import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from unittest.mock import patch

import torch
from torch import distributed

from seesay import products
from seesay.cluster import Placement
from seesay.errors import SeesayError
from seesay.training import driver
from seesay.training.ranks import Lost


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


class PlainBoard(dict):
    def news(self):
        return dict(self)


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

    products.LEAST_WORK, news = least_work, {}
    try:
        Loop(output, start, torch.device("cpu"), news.update).run(fate)
    except (Lost, SeesayError):
        raise
    except Exception:
        traceback.print_exc()
        os._exit(1)  # or the other ranks would wait for this one
    return news


class Pool:
    def __init__(self, stack):
        self.stack, self.groups = stack, {}
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())

    def train(self, job, stops=(), crashes=()):
        """`driver.train`. One rank is told to stop at each of `stops`; each crash comes once."""
        crashes = list(crashes)

        def run_workers(output, start, placement, board):
            fate = Fate(start.step, stops, crashes[:1])
            task = work, output, start, fate, products.LEAST_WORK
            ranks = [rank.submit(*task) for rank in self.group(placement.workers)]
            if any(isinstance(error, Lost) for error in [rank.exception() for rank in ranks]):
                crashes.pop(0)
            board.update(ranks[0].result())

        def place(workers, device):
            return Placement(workers or 1, False, 1)

        fakes = {"connect": nullcontext, "Board": PlainBoard}
        with patch.multiple(driver, run_workers=run_workers, place=place, **fakes):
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
