"""The first worker's records of its steps: metrics.jsonl, and TensorBoard's events."""

import json
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from seesay.training.output import METRICS_FILE, Output

Record = dict[str, Any]

WRITE_EVERY_S = 0.5
UPLOAD_EVERY_S = 30.0  # an object store cannot add to a file, so there each is written anew


class Logger:
    """A thread does the writing, so that no step waits for the store."""

    def __init__(self, output: Output) -> None:
        self.folder, self.lease = output.folder, output.lease
        self._events = f"tensorboard/events.out.tfevents.{time.time():.6f}.seesay"
        self._pending: list[tuple[float, Record]] = []
        self._writing = threading.Lock()

    @contextmanager
    def after(self, step: int) -> Iterator[None]:
        """Records follow on from `step`. Later ones are forgotten, since their steps run again."""
        self._rewind(step)
        done = threading.Event()
        with ThreadPoolExecutor(1, "logger") as pool:
            self._writer = pool.submit(self._keep_writing, done)
            try:
                yield
            finally:
                done.set()
                self.flush()

    def add(self, record: Record) -> None:
        if self._writer.done():
            self._writer.result()  # raises what ended it
        self._pending.append((time.time(), record))

    def flush(self) -> None:
        """A checkpoint may be written only once the records of its steps have been."""
        with self._writing:
            if not (records := self._pending[:]):
                return
            self.lease.check()
            lines = "".join(f"{json.dumps(record)}\n" for _, record in records)
            self.folder.append(METRICS_FILE, lines.encode())
            del self._pending[: len(records)]
            self.folder.append(self._events, _framed([_event(*record) for record in records]))

    def _keep_writing(self, done: threading.Event) -> None:
        while not done.wait(WRITE_EVERY_S if self.folder.is_local else UPLOAD_EVERY_S):
            self.flush()

    def _rewind(self, step: int) -> None:
        self.lease.check()
        before = self.folder.read(METRICS_FILE) or b""
        self.folder.write(METRICS_FILE, b"".join(before.splitlines(True)[:step]))
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        start = SessionLog(status=SessionLog.START)  # TensorBoard forgets the steps from here on
        restart = Event(wall_time=time.time(), step=step + 1, session_log=start)
        self.folder.write(self._events, _framed([version, restart]))


def _event(wall_time: float, record: Record) -> Event:
    scalars = {name: value for name, value in record.items() if name not in ("step", "validation")}
    scalars |= {f"validation/{name}": value for name, value in record.get("validation", {}).items()}
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
    return Event(wall_time=wall_time, step=record["step"], summary=Summary(value=values))


def _framed(events: Sequence[Event]) -> bytes:
    """As in a TFRecord file. tensorboardX's own writer knows nothing of fsspec."""
    parts = []
    for data in (event.SerializeToString() for event in events):
        for part in (struct.pack("<Q", len(data)), data):
            parts += [part, struct.pack("<I", masked_crc32c(part))]
    return b"".join(parts)
