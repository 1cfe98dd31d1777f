"""A trained model, made ready to answer."""

import math

import torch
from torch import Tensor, nn

from seesay.errors import SeesayError
from seesay.linear import cpu_has
from seesay.models.interface import DialogModel
from seesay.models.lora import merge_adapters

PRECISIONS = "auto", "fp32", "bf16", "int8"


def for_inference(model: DialogModel, precision: str = "auto") -> DialogModel:
    """Changes `model` in place, on its device. It is then no longer fit to be trained."""
    if precision not in PRECISIONS:
        reason = ": T5's activations overflow it" if precision == "fp16" else ""
        raise SeesayError(
            f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}{reason}"
        )
    model.check_trained()
    precision = precision_on(model.device, precision)
    if precision == "int8" and not (model.device.type == "cpu" and cpu_has("avx2")):
        raise SeesayError("int8 needs an x86 CPU with AVX2: use bf16 on a GPU, and fp32 elsewhere")

    merge_adapters(model)
    _ = model.parameter_count  # now, since packed layers hide their weights
    model.eval().requires_grad_(False)
    for parameter in model.parameters():  # buffers, such as the features' scales, stay exact
        parameter.data = parameter.data.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    use_inference_layers(model, precision)
    if model.device.type == "cuda":
        model.capture_graphs()
    return model


def precision_on(device: torch.device, precision: str) -> str:
    return precision if precision != "auto" else "bf16" if _has_bf16(device) else "fp32"


def use_inference_layers(model: nn.Module, precision: str) -> None:
    """Replace layers by ones that are faster here, and cannot be trained."""
    on_x86 = next(model.parameters()).is_cpu and cpu_has("avx2")
    for parent in list(model.modules()):
        if isinstance(parent, nn.RNNBase):
            parent.flatten_parameters()
        for name, layer in parent.named_children() if on_x86 else ():
            setattr(parent, name, _for_x86(name, layer, precision).eval())


def _for_x86(name: str, layer: nn.Module, precision: str) -> nn.Module:
    if type(layer) is nn.Dropout:
        return nn.Identity()
    if isinstance(layer, nn.Linear):
        return _linear_for_x86(name, layer, precision)
    if precision == "bf16":  # which would round between the replacements' operations
        return layer
    if type(layer) is nn.GELU and layer.approximate == "tanh":
        return SigmoidGelu()
    return LengthNorm(layer) if type(layer) is nn.RMSNorm else layer


def _linear_for_x86(name: str, layer: nn.Linear, precision: str) -> nn.Module:
    if precision == "int8" or (precision == "bf16" and not _has_bf16(layer.weight.device)):
        try:
            from seesay.backends import fbgemm
        except AttributeError as error:
            raise SeesayError(f"this PyTorch has no {precision} on this CPU: use fp32") from error
        if precision == "bf16":
            return fbgemm.Bf16Linear(layer)
        if not layer.in_features % fbgemm.BLOCK:
            kind = fbgemm.Int8Head if name == "head" else fbgemm.Int8Linear
            return kind(layer.weight, layer.bias)
    from seesay.backends import onednn

    if not onednn.available():
        return layer
    return onednn.Avx512Linear(layer) if cpu_has("avx512_f") else onednn.Avx2Linear(layer)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has("avx512_bf16")


class SigmoidGelu(nn.Module):
    """GELU's tanh form, by 1 + tanh(z) = 2 sigmoid(2z): PyTorch's sigmoid is twice as fast."""

    LINEAR, CUBIC = torch.tensor(math.sqrt(8 / math.pi)), 0.044715 * math.sqrt(8 / math.pi)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.LINEAR, x, x, value=self.CUBIC).mul_(x).sigmoid_().mul_(x)


class LengthNorm(nn.Module):
    """RMSNorm through the vector's length, in half as many operations."""

    def __init__(self, norm: nn.RMSNorm) -> None:
        super().__init__()
        self.weight, width = norm.weight, len(norm.weight)
        self.gain = norm.weight * math.sqrt(width)
        self.floor = torch.tensor(math.sqrt(width * (norm.eps or torch.finfo().eps)))

    def forward(self, x: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self.floor)
        return x.div(lengths).mul_(self.gain)
