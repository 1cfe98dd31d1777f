"""Joins the Ray cluster that the user named, or starts a private one on loopback."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from typing import Any

from seesay.errors import SeesayError

PRIVATE = "SEESAY_PRIVATE_RAY"  # set in every process of a Ray that seesay started
NICENESS = "RAY_worker_niceness"
ACTOR_RESTARTS = 3
TASKS_IN_FLIGHT = 2  # for each actor, so that none waits for its next


@dataclass
class Placement:
    workers: int
    on_gpus: bool
    cores: float  # for each worker

    def __post_init__(self) -> None:
        # Here, since in a worker Ray has set OMP_NUM_THREADS to 1.
        self.threads = max(1, int(min(self.cores, _most_threads())))


def _most_threads() -> float:
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    # Ray itself sets it to 1 for a submitted job, unless the job's environment has it.
    job = os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR")
    by_ray = given == "1" and job and "OMP_NUM_THREADS" not in job
    return int(given) if given.isdecimal() and not by_ray else math.inf


def connect() -> AbstractContextManager[None]:
    """Ray for the length of a `with` block. Blocks nest, and the outermost cleans up."""
    # Under `uv run`, every worker would otherwise build an environment of its own.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    if ray.is_initialized():
        return nullcontext()
    if address := os.environ.get("RAY_ADDRESS"):  # Ray sets it for a submitted job
        return _joined(address)
    from seesay.backends import local_ray

    return local_ray.started({PRIVATE: "1"} | full_priority())


def is_private() -> bool:
    """On any other cluster, seesay patches nothing."""
    return PRIVATE in os.environ


def place(
    workers: int | None = None, nodes: list[dict[str, float]] | None = None, device: str = "auto"
) -> Placement:
    """How workers fit on the cluster: one on each GPU if it can have any, else on its cores."""
    limits: dict[str, int] = {}  # of the autoscaler, if there is one
    if nodes is None:
        from seesay.backends import ray_state

        nodes, limits = ray_state.lasting_nodes(), ray_state.autoscaler_limits()
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    most = max(gpus, limits.get("GPU", 0))
    if device == "gpu" or (most and device == "auto"):
        workers = workers or gpus or 1
        if workers > most:
            raise SeesayError(f"workers is {workers}, but Ray has only {most} GPU(s) to give")
        shares = [node.get("CPU", 0) / node["GPU"] for node in nodes if node.get("GPU")]
        return Placement(workers, True, min(shares, default=1))
    sizes = [node["CPU"] for node in nodes if node.get("CPU")]
    if not sizes:
        raise SeesayError("the Ray cluster has no node with CPUs")
    return Placement(workers or 1, False, min(sizes) / math.ceil((workers or 1) / len(sizes)))


def full_priority() -> dict[str, str]:
    """At Ray's usual nice 15, a busy neighbour would take nearly all of a worker's cores."""
    return {NICENESS: os.environ.get(NICENESS, "0")}


def map_on_actors[In, Out](
    start: Callable[[], Callable[[In], Out]],
    items: Iterable[In],
    resources: Sequence[Mapping[str, Any]],
) -> Generator[Out, None, None]:
    """The items' results, in order, from an actor for each of `resources`.

    Each actor calls `start` once, for its function. One that dies is replaced, and does its items
    again. Unlike `ray.util.ActorPool.map`, this takes items only as the actors need them.
    """
    import ray

    kind: Any = ray.remote(max_restarts=ACTOR_RESTARTS, max_task_retries=ACTOR_RESTARTS)(_Actor)
    actors = [kind.options(**options).remote(start) for options in resources]
    pending: deque[Any] = deque()
    try:
        for actor, item in zip(cycle(actors), items, strict=False):
            pending.append(actor.call.remote(item))
            if len(pending) >= TASKS_IN_FLIGHT * len(actors):
                yield ray.get(pending.popleft())
        while pending:
            yield ray.get(pending.popleft())
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, SeesayError) else error from None
    except ray.exceptions.RayError as error:
        cause = " ".join(str(error).split())[:300]
        raise SeesayError(f"a worker was lost {ACTOR_RESTARTS + 1} times: {cause}") from error
    finally:
        for actor in actors:
            ray.kill(actor)


class _Actor:
    def __init__(self, start: Callable[[], Callable[[Any], Any]]) -> None:
        # The first task starts it, since a task's errors reach the user as they were raised.
        self.function = cache(start)

    def call(self, item: Any) -> Any:
        return self.function()(item)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    if address.startswith(("http://", "https://")):
        raise SeesayError(
            f"RAY_ADDRESS={address} names a dashboard: use `ray job submit`, "
            "or give the head's host:port, or unset it to run on this machine alone"
        )
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise SeesayError(
            f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}. "
            "Unset RAY_ADDRESS to run on this machine alone"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()
