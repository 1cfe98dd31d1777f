"""Values, whatever type the program that wrote the file gave them."""

from typing import Any


def as_text(value: Any, what: str) -> str:
    """Empty for a gap."""
    if isinstance(value, list | dict | bytes):
        kind = {list: "a list", dict: "an object", bytes: "binary"}[type(value)]
        raise ValueError(f"the {what} is {kind}, not text")
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    text.encode()  # refuses half a surrogate pair, which no tokenizer takes
    return text.strip()


def as_list(value: Any) -> list[Any]:
    if value is None or value == "":
        return []
    return list(value) if isinstance(value, list) else [value]
