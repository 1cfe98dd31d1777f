"""A clone made without Git LFS holds a short pointer in place of each large file."""

from seesay.errors import SeesayError


def refuse_pointer(name: object, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise SeesayError(f"{name} is a Git LFS pointer, not the data: run `git lfs pull`")
