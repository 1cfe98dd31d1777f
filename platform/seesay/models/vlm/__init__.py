"""Pretrained vision-language models, with the architecture that transformers supplies."""

from seesay.models.vlm.model import Vlm, VlmConfig

__all__ = ["Vlm", "VlmConfig"]
