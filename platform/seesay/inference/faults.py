"""Keeps one request's fault from its neighbours in a batch."""

from collections.abc import Callable
from typing import TypeVar

Item = TypeVar("Item")


def isolating_faults(
    work: Callable[[list[Item]], None], batch: list[Item], fail: Callable[[Item, Exception], None]
) -> None:
    """If the batch fails, try its items one by one, so that only the guilty fail."""
    if not batch:
        return
    try:
        work(batch)
    except Exception as error:
        if len(batch) == 1:
            fail(batch[0], error)
        else:
            for item in batch:
                isolating_faults(work, [item], fail)
