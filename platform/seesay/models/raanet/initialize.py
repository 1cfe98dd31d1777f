"""RAA-Net's first weights. PyTorch's defaults shrink the question to nothing on its way."""

import torch
from torch import nn

from seesay.models.raanet.attention import VisualReference
from seesay.models.raanet.bert import Bert
from seesay.models.raanet.lstm import PrefixLstm


@torch.no_grad()
def initialize(module: nn.Module) -> None:
    if isinstance(module, Bert):
        return
    for child in module.children():
        initialize(child)
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            module.bias.zero_()
    elif isinstance(module, PrefixLstm):
        from_input, from_state, input_bias, state_bias = module.parameters()
        from_input.normal_(std=from_input.shape[1] ** -0.5)
        for gate in from_state.chunk(4):
            nn.init.orthogonal_(gate)
        input_bias.zero_()
        state_bias.zero_().chunk(4)[1].fill_(1)  # the forget gate starts open
    elif isinstance(module, VisualReference) and module.attends:
        # With λ = 1 nothing else keeps its first attention from being all on one region.
        module.query.weight.mul_(0.05)
        module.key.weight.mul_(0.3)
