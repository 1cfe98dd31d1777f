"""A trained model, made ready to answer."""

import torch

from seesay.errors import SeesayError
from seesay.inference.linear import Int8Linear, replace_linears
from seesay.models.protocol import DialogModel

PRECISIONS = "auto", "fp32", "bf16", "int8"


def for_inference(model: DialogModel, precision: str = "auto") -> DialogModel:
    """Changes `model` in place, after which it is not fit to be trained, moved or saved."""
    if precision not in PRECISIONS:
        reason = ": T5's activations overflow it" if precision == "fp16" else ""
        raise SeesayError(
            f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}{reason}"
        )
    if precision == "auto":
        precision = "bf16" if _has_bf16(model.device) else "fp32"
    if precision == "int8" and model.device.type != "cpu":
        raise SeesayError("int8 is for CPUs: on a GPU, use bf16")
    model.eval().requires_grad_(False)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    for parameter in model.parameters():  # buffers, such as the features' scales, stay exact
        parameter.data = parameter.data.to(dtype)
    if precision == "int8":
        replace_linears(model, Int8Linear)
    return model


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
