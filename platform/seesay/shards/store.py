"""A folder on any fsspec file system, where requests are retried and writes are atomic."""

import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import fsspec

from seesay.errors import SeesayError

T = TypeVar("T")

RETRY_DELAYS_S = (0.1, 0.5, 2.0)


class Span(NamedTuple):
    name: str
    start: int
    stop: int


class Store:
    def __init__(self, url: str | os.PathLike[str]) -> None:
        if not os.fspath(url):
            raise SeesayError("the folder or URL of the shards is empty")
        self.url = os.fspath(url).rstrip("/") or "/"
        try:
            fs, self._root = fsspec.url_to_fs(self.url)
        except (ValueError, ImportError) as error:
            raise SeesayError(f"{self.url}: {error}") from error
        self._address = self._root if "file" in fs.protocol else self.url

    @property
    def _fs(self) -> fsspec.AbstractFileSystem:
        # Looked up each time: a connection survives neither a fork nor pickling.
        return fsspec.url_to_fs(self._address, use_listings_cache=False)[0]

    def read(self, name: str) -> bytes | None:
        """The whole file, or None if there is none."""
        try:
            return self._retry(lambda: self._fs.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def read_spans(self, spans: Sequence[Span]) -> list[bytes]:
        """Parts of files, fetched concurrently where the file system is remote."""
        paths = [self._path(span.name) for span in spans]
        starts, stops = [span.start for span in spans], [span.stop for span in spans]

        def fetch() -> list[bytes]:
            parts = self._fs.cat_ranges(paths, starts, stops, on_error="return")
            for part in parts:
                if isinstance(part, Exception):
                    raise part
            return parts

        return self._retry(fetch)

    def size(self, name: str) -> int | None:
        """In bytes, or None if there is no such file."""
        try:
            return self._retry(lambda: self._fs.size(self._path(name)))
        except FileNotFoundError:
            return None

    def names(self) -> list[str]:
        """Of the files and folders in it."""
        try:
            paths = self._retry(lambda: self._fs.ls(self._root, detail=False))
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def write(self, name: str, data: bytes) -> None:
        """The file takes its name only once it is whole."""
        path = self._path(name)

        def put() -> None:
            fs = self._fs
            if fs.async_impl:  # an object store: uploads are atomic, and a folder would be a bucket
                fs.pipe_file(path, data)
            else:
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                fs.pipe_file(part := f"{path}.seesay-part", data)
                fs.mv(part, path)

        try:
            self._retry(put)
        except FileNotFoundError as error:
            raise SeesayError(f"{self.url}: {error}") from error

    def remove(self, name: str) -> None:
        self._retry(lambda: self._fs.rm_file(self._path(name)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _retry(self, action: Callable[[], T]) -> T:
        delays = iter(RETRY_DELAYS_S)
        while True:
            try:
                return action()
            except FileNotFoundError:
                raise
            except Exception as error:  # each file system's client has errors of its own
                lasting = isinstance(error, PermissionError | NotADirectoryError)
                if lasting or (delay_s := next(delays, None)) is None:
                    raise SeesayError(f"{self.url}: {error}") from error
                time.sleep(delay_s)
