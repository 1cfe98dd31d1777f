"""A trained model, made ready to answer."""

import torch
from torch import nn

from seesay.errors import SeesayError
from seesay.inference import cpu_layers
from seesay.models.protocol import DialogModel

PRECISIONS = "auto", "fp32", "bf16", "int8"


def for_inference(model: DialogModel, precision: str = "auto") -> DialogModel:
    """Changes `model` in place, on its device. It is then no longer fit to be trained."""
    if precision not in PRECISIONS:
        reason = ": T5's activations overflow it" if precision == "fp16" else ""
        raise SeesayError(
            f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}{reason}"
        )
    model.check_trained()
    has_bf16 = _has_bf16(model.device)
    if precision == "auto":
        precision = "bf16" if has_bf16 else "fp32"
    on_x86 = model.device.type == "cpu" and torch.cpu._is_avx2_supported()
    if precision == "int8" and not on_x86:
        raise SeesayError("int8 needs an x86 CPU with AVX2: use bf16 on a GPU, and fp32 elsewhere")

    _ = model.parameter_count  # now, since packed layers hide their weights
    model.eval().requires_grad_(False)
    for parameter in model.parameters():  # buffers, such as the features' scales, stay exact
        parameter.data = parameter.data.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    for parent in list(model.modules()):
        if isinstance(parent, nn.RNNBase):
            parent.flatten_parameters()
        if on_x86:
            for name, layer in parent.named_children():
                setattr(parent, name, _for_x86(name, layer, precision).eval())
    return model


def _for_x86(name: str, layer: nn.Module, precision: str) -> nn.Module:
    if type(layer) is nn.Dropout:
        return nn.Identity()
    if isinstance(layer, nn.Linear):
        return _linear_for_x86(name, layer, precision)
    if precision == "bf16":  # which would round between the stand-ins' operations
        return layer
    if type(layer) is nn.GELU and layer.approximate == "tanh":
        return cpu_layers.SigmoidGelu()
    return cpu_layers.LengthNorm(layer) if type(layer) is nn.RMSNorm else layer


def _linear_for_x86(name: str, layer: nn.Linear, precision: str) -> nn.Module:
    if precision == "int8" and not layer.in_features % cpu_layers.BLOCK:
        kind = cpu_layers.Int8Head if name == "head" else cpu_layers.Int8Linear
        return kind(layer.weight, layer.bias)
    if precision == "bf16" and not _has_bf16(layer.weight.device):
        return cpu_layers.Bf16Linear(layer)
    has_avx512 = torch.cpu._is_avx512_supported()
    return cpu_layers.Avx512Linear(layer) if has_avx512 else cpu_layers.Fp32Linear(layer)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
