"""The error that users are meant to read."""


class SeesayError(Exception):
    """A fault in what the user gave. The message names the place, the cause and the fix."""
