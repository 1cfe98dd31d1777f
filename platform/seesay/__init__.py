"""Train and serve models that talk about pictures."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seesay.assistant import Assistant

__all__ = ["load"]


def load(url: str | Path, device: str | None = None) -> "Assistant":
    """The model folder at a path or fsspec URL, on `device`: by default the GPU, if any."""
    from seesay.assistant import Assistant
    from seesay.models.folder import load_model

    return Assistant(load_model(url, device))
