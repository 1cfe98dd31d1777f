"""Keeps two runs from writing to one output, on any file system.

A run keeps changing a file of its own there. One that has stopped changing was left by a dead run,
which takes no agreement between clocks to see.
"""

import os
import re
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

import fsspec

from seesay.errors import SeesayError

PREFIX = ".running-"
LEASE = re.compile(re.escape(PREFIX) + "[0-9a-f]{32}")
RENEW_EVERY_S = 2.0
DEAD_AFTER_S = 10.0


class Lease:
    def __init__(self, url: str) -> None:
        self.url = url
        self.fs, self.folder = fsspec.url_to_fs(url, use_listings_cache=False)
        self._file = f"{self.folder}/{PREFIX}{uuid.uuid4().hex}"

    @contextmanager
    def held(self) -> Iterator[None]:
        done = threading.Event()
        renewer = threading.Thread(target=self._renew, args=(done,), daemon=True)
        try:
            if not self.fs.async_impl:  # in an object store, this would make a misspelt bucket
                self.fs.makedirs(self.folder, exist_ok=True)
            self._write(0)  # before looking, so that two runs cannot both find no other
        except Exception as error:  # each file system's client has errors of its own
            raise SeesayError(f"cannot write to {self.url}: {error}") from error
        renewer.start()
        try:
            self._outlast_others()
            yield
        finally:
            done.set()
            renewer.join()
            with suppress(OSError):
                self.fs.rm_file(self._file)

    def check(self) -> None:
        """Call before writing: a run that was frozen for a while has been taken for dead."""
        if not self.fs.exists(self._file):
            raise SeesayError(f"{self.url} has been taken over by another run, or removed")

    def _write(self, beat: int) -> None:
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        self.fs.pipe_file(self._file, f"{holder}\n{beat}\n".encode())

    def _renew(self, done: threading.Event) -> None:
        for beat in count(1):
            if done.wait(RENEW_EVERY_S):
                return
            with suppress(Exception):  # the store may be back by the next beat
                self.check()
                self._write(beat)

    def _outlast_others(self) -> None:
        paths = self.fs.ls(self.folder, detail=False)
        leases = [path for path in paths if LEASE.fullmatch(path.rpartition("/")[2])]
        others = self._read([path for path in leases if path != self._file])
        if not others:
            return
        print(f"Checking that the last run in {self.url} has ended", file=sys.stderr)
        deadline = time.monotonic() + DEAD_AFTER_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_EVERY_S / 4)
            for path, text in self._read(list(others)).items():
                if text != others[path]:
                    holder = max(text, others[path]).partition("\n")[0]  # one may be half written
                    raise SeesayError(
                        f"another run is writing to {self.url} ({holder}): "
                        "stop it, or choose another output"
                    )
        for path in others:
            with suppress(FileNotFoundError):
                self.fs.rm_file(path)

    def _read(self, paths: list[str]) -> dict[str, str]:
        texts = {}
        for path in paths:
            with suppress(FileNotFoundError):  # its run has just ended
                texts[path] = self.fs.cat_file(path).decode(errors="replace")
        return texts
