from copy import deepcopy

import pytest
import torch
from torch import nn

from seesay import linear
from seesay.training.costs import flops_per_token
from seesay.training.objectives import objective_for
from tests.toy_corpus import ToyCorpus, tiny_raanet


@pytest.fixture(autouse=True)
def onednn_at_any_size(monkeypatch):
    monkeypatch.setattr(linear, "LEAST_WORK", 1)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_f": True})


@pytest.mark.parametrize("shape", [(7,), (1, 7), (5, 7), (2, 3, 7)])
@pytest.mark.parametrize("frozen", [None, "x", "weight"])
@pytest.mark.parametrize("bias", [True, False])
def test_the_matmul_and_its_gradients_match_float64(shape, frozen, bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(7, 4, bias), torch.randn(*shape, 2)[..., 0]  # not contiguous
    layer.weight.requires_grad_(frozen != "weight")
    exact = deepcopy(layer).double()
    linear.use_fast_linear(layer)

    def run(layer, x):
        y = layer(x.requires_grad_(frozen != "x"))
        wanted = [t for t in (x, *layer.parameters()) if t.requires_grad]
        return y, *torch.autograd.grad(y.sin().sum(), wanted)

    found, expected = run(layer, x), run(exact, x.detach().double())
    assert found[0].grad_fn.name() == "DifferentiableLinearBackward"
    torch.testing.assert_close(found, tuple(t.float() for t in expected))


def test_the_cost_of_a_step_counts_these_matmuls_too(monkeypatch):
    corpus = ToyCorpus(3)
    objective = objective_for(tiny_raanet(corpus).cpu())
    linear.use_fast_linear(objective)
    batches = [objective.collate(corpus.dialogs)]
    counted = flops_per_token(objective, batches)
    monkeypatch.setattr(linear, "LEAST_WORK", 2**60)
    assert counted == flops_per_token(objective, batches)
