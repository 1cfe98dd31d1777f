from copy import deepcopy

import pytest
import torch
from torch import nn

from seesay.backends.fbgemm import Int8Linear
from seesay.dialog import Prompt
from seesay.errors import SeesayError
from seesay.inference.generation import Decoding, generate
from seesay.inference.precision import for_inference
from seesay.inference.ranking import rank
from seesay.models.folder import load_model, save_model
from tests.toy_corpus import ToyCorpus, tiny_raanet

OPTIONS = [["w1 red", "two w2 w3", "blue"]] * 3


@pytest.fixture(params=["this CPU", "AVX2"])
def any_cpu(request, monkeypatch):
    if request.param == "AVX2":
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})


@pytest.fixture(params=["crossmod", "raanet"])
def model_and_prompts(request, any_cpu):
    if request.param == "crossmod":
        model, _, dialogs = request.getfixturevalue("twins")
    else:
        corpus = ToyCorpus(3)
        model, dialogs = tiny_raanet(corpus, width=32), corpus.dialogs
    return model.cpu(), [Prompt(dialog, 1) for dialog in dialogs]


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("bf16", 0.03), ("int8", 0.03)])
def test_each_precision_ranks_answers_and_explains(model_and_prompts, precision, error):
    model, prompts = model_and_prompts
    ready = deepcopy(for_inference(deepcopy(model), precision))
    found, expected = (torch.tensor(rank(each, prompts, OPTIONS)) for each in (ready, model))
    torch.testing.assert_close(found, expected, atol=0, rtol=error)
    assert precision == "fp32" or not torch.allclose(found, expected, rtol=1e-5)
    history = ready.explain(prompts[1]).history
    assert history == pytest.approx(model.explain(prompts[1]).history, abs=3 * error)
    for decoding in (Decoding(3), Decoding(3, beams=2), Decoding(3, temperature=1, seed=0)):
        turns = generate(ready, prompts, 2, decoding)
        assert all(isinstance(turn.answer, str) for turn in turns)
        assert precision != "fp32" or turns == generate(model, prompts, 2, decoding)


def test_fp32_can_still_be_saved_and_int8_says_that_it_cannot(model_and_prompts, tmp_path):
    model, prompts = model_and_prompts
    save_model(for_inference(deepcopy(model), "fp32"), tmp_path / "model")
    assert rank(load_model(tmp_path / "model").cpu(), prompts, OPTIONS) == rank(
        model, prompts, OPTIONS
    )
    with pytest.raises(SeesayError, match="cannot be saved"):
        save_model(for_inference(model, "int8"), tmp_path / "other")


@torch.no_grad()
def test_int8_survives_huge_channels_huge_rows_and_the_largest_sums():
    torch.manual_seed(0)
    linear, x = nn.Linear(256, 64, bias=False), torch.randn(6, 256)
    layer = Int8Linear(linear.weight)
    x[:, 3] = 40
    x[1] *= 1e4
    x[2] = 0
    for found in (layer(x), torch.cat([layer(row) for row in x.split(1)])):
        assert ((found - linear(x)).norm(dim=1) <= 0.02 * linear(x).norm(dim=1)).all()
    assert torch.equal(layer(x[3:]), layer(x)[3:])

    # Once rotated, every weight and input is at its largest, which would overflow AVX2's sums.
    linear.weight.zero_()[:, ::32] = 1
    x = linear.weight[:2].clone()
    torch.testing.assert_close(Int8Linear(linear.weight)(x), linear(x), rtol=0.02, atol=0)


def test_fp16_is_refused_with_the_reason(twins):
    with pytest.raises(SeesayError, match="overflow"):
        for_inference(twins[0], "fp16")
