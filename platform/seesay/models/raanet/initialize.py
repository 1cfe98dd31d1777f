"""RAA-Net's first weights. PyTorch's defaults shrink the question to nothing on its way."""

import torch
from torch import nn

from seesay.models.raanet.attention import VisualReference
from seesay.models.raanet.bert import Bert
from seesay.models.raanet.lstm import PrefixLstm
from seesay.models.raanet.tracker import Tracker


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
    elif isinstance(module, Tracker):
        module.steer.weight.mul_(0.3)  # a saturated sigmoid learns nothing
        module.sharpen.weight.zero_()
        module.count.weight.normal_(std=2)  # counts teach it its first words, if they are heard
    elif isinstance(module, VisualReference) and module.attends and not module.tracker:
        # With λ = 1 nothing else keeps its first attention from being all on one region.
        module.query.weight.mul_(0.05)
        module.key.weight.mul_(0.3)


@torch.no_grad()
def favour_tracker(embedding: nn.Embedding, head: nn.Linear | None) -> None:
    """With the usual start, the text alone settles the answers before a tracker can be heard."""
    embedding.weight.mul_(0.3)  # about GloVe's scale: the tracker adds words up
    if head:  # a small head makes e_t saturate for the sake of a confident answer
        head.weight.normal_(std=6 / head.in_features**0.5)
