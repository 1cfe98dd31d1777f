"""These fail when PyTorch changes or removes the deprecated operators that the backend calls."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import seesay
from seesay.backends import fbgemm
from seesay.linear import cpu_has
from seesay.models.folder import save_model
from tests.models.small_crossmod import picture_dialogs, small_crossmod
from tests.toy_corpus import ToyCorpus, tiny_raanet

pytestmark = pytest.mark.skipif(not cpu_has("avx2"), reason="needs an x86 CPU with AVX2")

ARGUMENTS = {
    "linear_prepack": "W B",
    "linear_prepack_fp16": "W B",
    "linear_dynamic": "X W_prepack reduce_range",
    "linear_dynamic_fp16": "X W_prepack",
    "linear_with_input_q_dq_qweight_dq_output_fp32": "X X_scale X_zero_point W_prepack",
}

ON_A_LATER_PYTORCH = """
import json, sys, types, torch
torch.ops.quantized = torch.ops.mkldnn = types.SimpleNamespace()

def backends():
    return [name for name in ("fbgemm", "onednn") if f"seesay.backends.{name}" in sys.modules]

import seesay, seesay.assistant, seesay.inference.precision, seesay.training.costs
from seesay.errors import SeesayError
from seesay.models.folder import load_model

found = {"answers": [], "scores": [], "errors": []}
for folder in sys.argv[1:]:
    load_model(folder, "cpu")
found["backends before loading"] = backends()
for folder in sys.argv[1:]:
    found["answers"].append(seesay.load(folder, "cpu", "fp32").answer(None, "red", max_tokens=4))
    found["scores"] += seesay.load(folder, "cpu").rank(None, "red", ["red", "blue"])
    try:
        seesay.load(folder, "cpu", "int8")
    except SeesayError as error:
        found["errors"].append(str(error))
print(json.dumps(found))
"""


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_operator_takes_what_it_did(name):
    schema = getattr(torch.ops.quantized, name).default._schema
    assert [argument.name for argument in schema.arguments] == ARGUMENTS[name].split()


@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 64), (2, 3, 64)])
@pytest.mark.parametrize("bias", [True, False])
def test_each_layer_computes_what_pytorchs_does(shape, bias):
    def error(found, expected):
        return (found - expected).norm() / expected.norm()

    torch.manual_seed(0)
    stock, x = nn.Linear(64, 24, bias), torch.randn(shape)
    assert 0 < error(fbgemm.Int8Linear(stock.weight, stock.bias)(x), stock(x)) < 0.02
    logits = fbgemm.Int8Head(stock.weight, stock.bias)(x)
    assert 0 < error(logits.softmax(-1), stock(x).softmax(-1)) < 0.02
    stock, x = stock.bfloat16(), x.bfloat16()
    torch.testing.assert_close(fbgemm.Bf16Linear(stock)(x), stock(x))


def test_models_load_and_answer_without_these_operators_and_onednns(tmp_path):
    folders = tmp_path / "raanet", tmp_path / "crossmod"
    save_model(tiny_raanet(ToyCorpus(), reads="text", width=32), folders[0])
    save_model(small_crossmod(picture_dialogs(), reads="text"), folders[1])
    command = [sys.executable, "-c", ON_A_LATER_PYTORCH, *folders]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    assistants = [seesay.load(folder, "cpu", "fp32") for folder in folders]
    scores = [score for each in assistants for score in each.rank(None, "red", ["red", "blue"])]
    assert found == {
        "backends before loading": [],
        "answers": [each.answer(None, "red", max_tokens=4) for each in assistants],
        "scores": pytest.approx(scores, rel=0.03),  # in bf16, on a CPU that has it
        "errors": ["this PyTorch has no int8 on this CPU: use fp32"] * 2,
    }
