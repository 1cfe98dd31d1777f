"""COMET (Moon et al., 2022): dialogs about an album that is kept as a memory graph."""

from seesay.tasks.comet.generated import GeneratedComet
from seesay.tasks.comet.published import Comet

__all__ = ["Comet", "GeneratedComet"]
