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

from seesay.errors import SeesayError
from seesay.storage import Folder

PREFIX = ".running-"
LEASE = re.compile(re.escape(PREFIX) + "[0-9a-f]{32}")
RENEW_EVERY_S = 2.0
DEAD_AFTER_S = 10.0


class Lease:
    def __init__(self, url: str) -> None:
        self.url, self._folder, self._name = url, Folder(url), f"{PREFIX}{uuid.uuid4().hex}"

    @contextmanager
    def held(self) -> Iterator[None]:
        done = threading.Event()
        renewer = threading.Thread(target=self._renew, args=(done,), daemon=True)
        try:
            self._write(0)  # before looking, so that two runs cannot both find no other
        except SeesayError as error:
            raise SeesayError(f"cannot write to {error}") from error
        renewer.start()
        try:
            self._outlast_others()
            yield
        finally:
            done.set()
            renewer.join()
            with suppress(SeesayError):
                self._folder.remove(self._name)

    def check(self) -> None:
        """Call before writing: a run that was frozen for a while has been taken for dead."""
        if not self._folder.exists(self._name):
            raise SeesayError(f"{self.url} has been taken over by another run, or removed")

    def _write(self, beat: int) -> None:
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        self._folder.write(self._name, f"{holder}\n{beat}\n".encode())

    def _renew(self, done: threading.Event) -> None:
        for beat in count(1):
            if done.wait(RENEW_EVERY_S):
                return
            with suppress(SeesayError):  # the store may be back by the next beat
                self.check()
                self._write(beat)

    def _outlast_others(self) -> None:
        names = set(filter(LEASE.fullmatch, self._folder.names())) - {self._name}
        others = {name: self._folder.read(name) for name in names}
        if not others:
            return
        print(f"Checking that the last run in {self.url} has ended", file=sys.stderr)
        deadline = time.monotonic() + DEAD_AFTER_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_EVERY_S / 4)
            for name, before in others.items():
                if (text := self._folder.read(name)) and text != before:
                    holder = text.decode(errors="replace").partition("\n")[0]
                    raise SeesayError(
                        f"another run is writing to {self.url} ({holder}): "
                        "stop it, or choose another output"
                    )
        for name in others:
            self._folder.remove(name)
