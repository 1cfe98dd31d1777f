"""Flan-T5 with structure-aware cross-modulation (Kim et al., AAAI 2024)."""

from seesay.models.crossmod.config import CrossModConfig
from seesay.models.crossmod.model import CrossMod, FlanT5

__all__ = ["CrossMod", "CrossModConfig", "FlanT5"]
