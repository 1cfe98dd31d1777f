"""What users are meant to read when something is wrong."""

import sys


class SeesayError(Exception):
    """A fault in what the user gave. The message names the place, the cause and the fix."""


def note(message: str) -> None:
    print(f"seesay: {message}", file=sys.stderr)


def require_positive(name: str, value: int) -> None:
    if value < 1:
        raise SeesayError(f"{name} is {value}: give 1 or more")
