"""One way to read, list and write on any fsspec URL, for shards, models and runs.

Requests are retried, and a file takes its name only once it is whole.
"""

import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import fsspec

from seesay.errors import SeesayError

RETRY_DELAYS_S = (0.1, 0.5, 2.0)
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
LASTING = (*ABSENT, FileExistsError, PermissionError)  # no retry can help
CHUNK_BYTES = 2**22


class Span(NamedTuple):
    name: str
    start: int
    stop: int


class Folder:
    def __init__(self, url: str | os.PathLike[str]) -> None:
        if not os.fspath(url):
            raise SeesayError("the name of a folder or URL is empty")
        self.url = os.fspath(url).rstrip("/") or "/"
        try:
            fs, self.path = fsspec.url_to_fs(self.url)
        except (ValueError, ImportError) as error:
            raise SeesayError(f"{self.url}: {error}") from error
        self.is_local = "file" in fs.protocol
        self.absolute_url = os.path.normpath(self.path) if self.is_local else self.url

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        # Looked up each time: a connection survives neither a fork nor pickling.
        return fsspec.url_to_fs(self.absolute_url, use_listings_cache=False)[0]

    def exists(self, name: str = "") -> bool:
        return self._retry(lambda: self.fs.exists(self._path(name)))

    def is_file(self, name: str) -> bool:
        return self._retry(lambda: self.fs.isfile(self._path(name)))

    def size(self, name: str) -> int | None:
        """In bytes, or None if there is no such file."""
        return self._unless_absent(lambda: self.fs.size(self._path(name)))

    def names(self) -> list[str]:
        """Of the files and folders in it."""
        paths = self._unless_absent(lambda: self.fs.ls(self.path, detail=False)) or []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def files(self) -> list[str]:
        """The names of all files in it and below."""
        paths = self._retry(lambda: self.fs.find(self.path))
        return [path.removeprefix(f"{self.path}/") for path in paths]

    def read(self, name: str, most_bytes: int | None = None) -> bytes | None:
        """None if there is no such file."""
        return self._unless_absent(lambda: self.fs.cat_file(self._path(name), end=most_bytes))

    def read_spans(self, spans: Sequence[Span]) -> list[bytes]:
        """Parts of files, fetched concurrently where the file system is remote."""
        paths = [self._path(span.name) for span in spans]
        starts, stops = [span.start for span in spans], [span.stop for span in spans]

        def fetch() -> list[bytes]:
            parts = self.fs.cat_ranges(paths, starts, stops, on_error="return")
            for part in parts:
                if isinstance(part, Exception):
                    raise part
            return parts

        return self._retry(fetch)

    def checksum(self, name: str) -> dict[str, int]:
        """CRC-32 finds damage as well as a digest does, in a fraction of the time."""

        def scan() -> dict[str, int]:
            size = crc32 = 0
            with self.fs.open(self._path(name), "rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    size, crc32 = size + len(chunk), zlib.crc32(chunk, crc32)
            return {"size": size, "crc32": crc32}

        return self._retry(scan)

    def download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._retry(lambda: self.fs.get_file(self._path(name), str(file)))

    def write(self, name: str, data: bytes) -> None:
        self._put(name, lambda path: self.fs.pipe_file(path, data))

    def move_in(self, name: str, file: Path) -> None:
        """Into a local folder, `file` must come from the same disk."""
        send = os.replace if self.is_local else self.fs.put_file
        self._put(name, lambda path: send(str(file), path))

    def append(self, name: str, data: bytes) -> None:
        """An object store cannot add to a file, so there it is written anew."""
        if not self.is_local:
            return self.write(name, (self.read(name) or b"") + data)
        with Path(self._path(name)).open("ab") as file:
            file.write(data)
        return None

    def write_signed(self, name: str, text: str, command: str) -> str:
        """Under a first line that says who wrote it, so that a user's own or edited file is never
        replaced. Gives the name: if `job.yaml` is taken, it is `job.seesay.yaml`."""

        def signed(body: bytes) -> bytes:
            line = f"# Written by {command}, which replaces it unless it is edited"
            return f"{line} ({zlib.crc32(body):08x}).\n".encode() + body

        path = PurePosixPath(name)
        for free in name, f"{path.stem}.seesay{path.suffix}":
            data = self.read(free)
            if not self.exists(free) or data in (b"", signed((data or b"").partition(b"\n")[2])):
                self.write(free, signed(text.encode(errors="backslashreplace")))
                return free
        raise SeesayError(f"{self.url}/{name} and {free} are not as {command} wrote them: move one")

    def remove(self, name: str) -> None:
        self._unless_absent(lambda: self.fs.rm_file(self._path(name)))

    def _path(self, name: str) -> str:
        return f"{self.path}/{name}" if name else self.path

    def _put(self, name: str, send: Callable[[str], object]) -> None:
        def put() -> None:
            fs, path = self.fs, self._path(name)
            if fs.async_impl:  # an object store: uploads are atomic, and a folder would be a bucket
                send(path)
            else:
                with _renamed_when_whole(fs, path) as part:
                    send(part)

        self._retry(put)

    def _unless_absent[T](self, action: Callable[[], T]) -> T | None:
        try:
            return self._retry(action)
        except SeesayError as error:
            if isinstance(error.__cause__, ABSENT):
                return None
            raise

    def _retry[T](self, action: Callable[[], T]) -> T:
        delays = iter(RETRY_DELAYS_S)
        while True:
            try:
                return action()
            except Exception as error:  # each file system's client has errors of its own
                if isinstance(error, LASTING) or (delay_s := next(delays, None)) is None:
                    raise SeesayError(f"{self.url}: {error}") from error
                time.sleep(delay_s)


def absolute_url(url: str | os.PathLike[str]) -> str:
    """As workers understand it, whatever their working directory."""
    return Folder(url).absolute_url


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A local file to write, which takes the name `path` once all has gone well."""
    with _renamed_when_whole(fsspec.filesystem("file"), str(path.absolute())) as part:
        yield Path(part)


@contextmanager
def _renamed_when_whole(fs: fsspec.AbstractFileSystem, path: str) -> Iterator[str]:
    """The temporary name follows from `path`, so the next try replaces what a killed one left."""
    parent, _, name = path.rpartition("/")
    part = f"{parent}/.{zlib.crc32(os.fsencode(name)):08x}.seesay-part"
    fs.makedirs(parent or "/", exist_ok=True)
    try:
        yield part
        # fsspec's default `mv` is a copy too, but it takes a path with [ or * for a pattern.
        move = fs.cp_file if type(fs).mv is fsspec.AbstractFileSystem.mv else fs.mv
        (os.replace if "file" in fs.protocol else move)(part, path)
    finally:
        if fs.exists(part):
            fs.rm_file(part)
