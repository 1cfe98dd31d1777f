"""The one record that every reader gives and every model takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True, slots=True)
class Turn:
    question: str
    answer: str | None = None  # None where it is hidden or yet to be given
    options: tuple[str, ...] = ()
    kind: str | None = None  # the task's name for this kind of question


@dataclass(frozen=True, slots=True)
class Dialog:
    id: str
    turns: tuple[Turn, ...]
    image: str | None = None  # names the picture: dialogs about one picture share it
    caption: str = ""
    features: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)  # [rows, width]


class Prompt(NamedTuple):
    """One question to answer. A model reads the turns before it, and never its answer."""

    dialog: Dialog
    round: int  # from 0


@dataclass(frozen=True, slots=True)
class FeatureSpec:
    """The shape of one entry of `Dialog.features`, and how to make it from an image."""

    width: int
    grid: tuple[int, int] | None  # (down, across) where the rows are cells in reading order
    extractor: Mapping[str, Any]  # JSON: the vision model's name, revision and preprocessing
