"""The control channel between a run's driver, Ray Train's controller and the workers."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class Control:
    def __init__(self) -> None:
        self._metrics: dict[str, Any] = {}  # empty unless workers are ready for their steps
        self._messages: list[str] = []
        self._failures: Counter[int] = Counter()  # by the checkpoint to resume from
        self._restarts, self._attempt_ended, self._stop = 0, False, False

    def poll(self, stop: bool) -> tuple[dict[str, Any], list[str], int]:
        """For the driver: the latest metrics, and the messages and restarts since it last asked."""
        state = self._metrics, self._messages, self._restarts
        self._messages, self._restarts, self._stop = [], 0, stop
        return state

    def stop_requested(self) -> bool:
        return self._stop

    def report(self, metrics: dict[str, Any]) -> None:
        self._metrics = metrics

    def say(self, message: str) -> None:
        self._messages.append(message)

    def begin_attempt(self) -> None:
        self._attempt_ended = False

    def restart(self, message: str) -> None:
        """Ray may tell of one attempt's end several times."""
        if not self._attempt_ended:
            self._metrics, self._attempt_ended, self._restarts = {}, True, self._restarts + 1
            self.say(message)

    def restart_after_failure(self, cause: str, checkpoint: int, limit: int) -> bool:
        """False once more than `limit` have come with no new checkpoint between them."""
        self._failures[checkpoint] += not self._attempt_ended
        if may := self._failures[checkpoint] <= limit:
            self.restart(f"Restart {self._failures[checkpoint]} of {limit}: {cause}")
        return may


@contextmanager
def control_channel() -> Iterator[Control]:
    """In an actor on the driver's node, which outlasts those of the workers."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(Control).options(num_cpus=0, scheduling_strategy=here).remote()
    try:
        yield cast(Control, _Proxy(actor))
    finally:
        ray.kill(actor)


class _Proxy:
    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in vars(Control):  # as when it is unpickled
            raise AttributeError(name)
        return lambda *arguments: ray.get(getattr(self.actor, name).remote(*arguments))
