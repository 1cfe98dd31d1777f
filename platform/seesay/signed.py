"""Text files that say who wrote them, so that a user's own or edited one is never replaced."""

import zlib
from pathlib import PurePosixPath

from fsspec import AbstractFileSystem

from seesay.errors import SeesayError


def write_signed(fs: AbstractFileSystem, folder: str, name: str, text: str, command: str) -> str:
    """Gives the name: if `job.yaml` is taken, it is `job.seesay.yaml`."""
    path = PurePosixPath(name)
    for free in name, f"{path.stem}.seesay{path.suffix}":
        if not fs.exists(file := f"{folder}/{free}") or _is_signed(fs, file, command):
            fs.pipe_file(file, _signed(text.encode(errors="backslashreplace"), command))
            return free
    raise SeesayError(f"{folder}/{name} and {free} are not as {command} wrote them: move one")


def _signed(body: bytes, command: str) -> bytes:
    line = (
        f"# Written by {command}, which replaces it unless it is edited ({zlib.crc32(body):08x})."
    )
    return f"{line}\n".encode() + body


def _is_signed(fs: AbstractFileSystem, file: str, command: str) -> bool:
    if not fs.isfile(file):
        return False
    data = fs.cat_file(file)
    return not data or data == _signed(data.partition(b"\n")[2], command)
