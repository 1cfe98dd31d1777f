"""Users' files on this machine."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from seesay.errors import SeesayError

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm"),
)


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, it takes `~draft.csv` for a file's name."""
    return Path(os.path.expanduser(path))


def printable(path: str | os.PathLike[str]) -> str:
    """A file's name may be any bytes, which not every text file can hold."""
    return os.fsencode(path).decode(errors="backslashreplace")


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_lfs_pointer(name: object, start: bytes) -> None:
    """A clone made without Git LFS holds a short pointer in place of each large file."""
    if start.startswith(b"version https://git-lfs"):
        raise SeesayError(f"{name} is a Git LFS pointer, not the data: run `git lfs pull`")


def check_output(path: Path, suffixes: Sequence[str], ours: re.Pattern[bytes]) -> None:
    """Before any work. An earlier file is replaced only if it starts as `ours` do."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise SeesayError(f"{path} must end in {' or '.join(suffixes)}")
    if not next(parent for parent in path.absolute().parents if parent.exists()).is_dir():
        raise SeesayError(f"{path} cannot be written: a file is in the place of its folder")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(2**20)
        if start and not ours.match(start):
            raise SeesayError(f"{path} holds something else, which would be lost: name a new file")
