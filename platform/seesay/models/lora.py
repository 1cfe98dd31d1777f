"""Low-rank adapters, through PEFT."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int = 16
    alpha: float | None = None  # the update is scaled by alpha / rank; by default, twice the rank

    def __post_init__(self) -> None:
        if self.rank < 1 or not (self.alpha is None or self.alpha > 0):
            raise ValueError("rank must be at least 1, and alpha above 0")

    def for_peft(self, model: nn.Module, dropout: float, within: str = "") -> Any:
        """On every linear layer of `model`'s transformer layers. `within` is `model`'s own path."""
        from peft import LoraConfig

        linear = (name for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
        kinds = sorted({name.rpartition(".")[2] for name in linear if "layers." in name})
        return LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,  # type: ignore[arg-type]
            lora_dropout=dropout,
            target_modules=rf"{re.escape(within)}.*layers\.\d+\..*\.({'|'.join(kinds)})",
        )

    def add_to(self, model: nn.Module, dropout: float = 0.0) -> None:
        """All other weights of `model` are frozen."""
        from peft import inject_adapter_in_model

        inject_adapter_in_model(self.for_peft(model, dropout), model)


def is_adapter(weight_name: str) -> bool:
    return ".lora_" in weight_name


def merge_adapters(model: nn.Module) -> None:
    """Add each to its layer's weights, so that it costs nothing. It can no longer be trained."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if hasattr(layer, "lora_A"):
                layer.merge()  # type: ignore[operator]
                setattr(parent, name, layer.base_layer)
