"""The model to evaluate, from its folder or from memory."""

from copy import deepcopy
from pathlib import Path

from seesay.inference.precision import for_inference
from seesay.models.folder import load_model
from seesay.models.protocol import DialogModel


def ready(model: DialogModel | str | Path, precision: str, device: str | None) -> DialogModel:
    """A model in memory may be in training, so its weights are never converted in place."""
    if not isinstance(model, DialogModel):
        return for_inference(load_model(model, device), precision)
    model = model.to(device) if device else model
    return model if precision == "fp32" else for_inference(deepcopy(model), precision)
