"""These fail when PyTorch changes the private operators that the backend calls."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from seesay import linear
from seesay.backends import onednn
from seesay.inference.precision import for_inference
from seesay.training.costs import flops_per_token
from seesay.training.objectives import objective_for
from tests.toy_corpus import ToyCorpus, tiny_raanet

pytestmark = pytest.mark.skipif(not linear.cpu_has("avx2"), reason="needs an x86 CPU with AVX2")

SCHEMAS = {
    "_linear_pointwise": (
        "(Tensor X, Tensor W, Tensor? B, str attr, Scalar?[] scalars, str? algorithm) -> Tensor Y"
    ),
    "_reorder_linear_weight": "(Tensor self, int? batch_size=None) -> Tensor Y",
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_operator_takes_what_it_did(name):
    assert onednn.available()  # otherwise seesay goes on without it, only slower
    assert str(getattr(torch.ops.mkldnn, name).default._schema) == f"mkldnn::{name}{SCHEMAS[name]}"


@torch.no_grad()
@pytest.mark.parametrize("kind", [onednn.Avx2Linear, onednn.Avx512Linear])
@pytest.mark.parametrize("shape", [(7,), (2, 3, 7), (onednn.FEW_ROWS + 1, 7)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_and_its_copy_compute_and_save_what_pytorchs_does(kind, shape, bias):
    torch.manual_seed(0)
    stock, x = nn.Linear(7, 5, bias), torch.randn(shape)
    for layer in (ours := kind(stock)), deepcopy(ours):
        torch.testing.assert_close(layer(x), stock(x))
        torch.testing.assert_close(layer.state_dict(), stock.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("removed", SCHEMAS)
def test_without_an_operator_models_train_and_answer_on_pytorchs_matmul(monkeypatch, removed):
    kept = {name: getattr(torch.ops.mkldnn, name) for name in SCHEMAS if name != removed}
    objective = objective_for(model := tiny_raanet(corpus := ToyCorpus(2)))
    batches = [objective.collate(corpus.dialogs)]
    expected = flops_per_token(objective, batches)

    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**kept))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_f": True})
    monkeypatch.setattr(linear, "LEAST_WORK", 1)
    linear.use_fast_linear(model)
    assert flops_per_token(objective, batches) == expected
    assert isinstance(for_inference(model, "fp32").head, nn.Linear)
