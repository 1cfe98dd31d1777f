"""RAA-Net: textual and visual reference-aware attention for visual dialog."""

from seesay.models.raanet.config import RaaNetConfig
from seesay.models.raanet.model import RaaNet

__all__ = ["RaaNet", "RaaNetConfig"]
