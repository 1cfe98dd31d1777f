"""The first worker's records of its steps: metrics.jsonl, TensorBoard, and news for the driver."""

import json
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from seesay.files import written_whole
from seesay.training.checkpoints import METRICS_FILE
from seesay.training.output import Output

Record = dict[str, Any]

TELL_EVERY_S = 0.5
UPLOAD_EVERY_S = 30.0  # an object store cannot add to a file, so there each is written anew


class Journal:
    """A thread does the writing, so that no step waits for the store."""

    def __init__(self, output: Output, tell: Callable[[Record], None]) -> None:
        self.output, self.fs, self._tell = output, output.fs, tell
        self._metrics = f"{output.path}/{METRICS_FILE}"
        self._events = f"{output.path}/tensorboard/events.out.tfevents.{time.time():.6f}.seesay"
        self._pending: list[tuple[float, Record]] = []
        self._news: Record = {}  # the latest of everything
        self._writing = threading.Lock()
        self._local = isinstance(self.fs, LocalFileSystem)
        self._uploaded: dict[str, bytes] = {}

    @contextmanager
    def after(self, step: int) -> Iterator[None]:
        """Records follow on from `step`. Later ones are forgotten, since their steps run again."""
        self._rewind(step)
        self.announce(step=step)
        done = threading.Event()
        with ThreadPoolExecutor(1, "journal") as pool:
            self._writer = pool.submit(self._keep_writing, done)
            try:
                yield
            finally:
                done.set()
                self.flush()
                self._tell(self._news)

    def add(self, record: Record) -> None:
        if self._writer.done():
            self._writer.result()  # raises what ended it
        self._pending.append((time.time(), record))
        self.announce(**record, last_step_timestamp_seconds=time.time())

    def announce(self, **news: Any) -> None:
        self._news = self._news | news

    def flush(self) -> None:
        """A checkpoint may be written only once the records of its steps have been."""
        with self._writing:
            if not (records := self._pending[:]):
                return
            self.output.lease.check()
            lines = "".join(f"{json.dumps(record)}\n" for _, record in records)
            self._append(self._metrics, lines.encode())
            del self._pending[: len(records)]
            self._append(self._events, _framed([_event(*record) for record in records]))

    def _keep_writing(self, done: threading.Event) -> None:
        due_at = 0.0
        while True:
            self._tell(self._news)
            if time.monotonic() >= due_at:
                self.flush()
                due_at = time.monotonic() + (0 if self._local else UPLOAD_EVERY_S)
            if done.wait(TELL_EVERY_S):
                return

    def _rewind(self, step: int) -> None:
        self.output.lease.check()
        before = self.fs.cat_file(self._metrics) if self.fs.exists(self._metrics) else b""
        self._write(self._metrics, b"".join(before.splitlines(True)[:step]))
        self.fs.makedirs(f"{self.output.path}/tensorboard", exist_ok=True)
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        start = SessionLog(status=SessionLog.START)  # TensorBoard forgets the steps from here on
        restart = Event(wall_time=time.time(), step=step + 1, session_log=start)
        self._write(self._events, _framed([version, restart]))

    def _write(self, path: str, data: bytes) -> None:
        if self._local:
            with written_whole(Path(path)) as part:
                part.write_bytes(data)
        else:
            self.fs.pipe_file(path, data)
            self._uploaded[path] = data

    def _append(self, path: str, data: bytes) -> None:
        if self._local:
            with Path(path).open("ab") as file:
                file.write(data)
        else:
            self._write(path, self._uploaded[path] + data)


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
