from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from benchmarks.models import every_turn
from seesay.dialog import Prompt
from seesay.inference.generation import Decoding, generate
from seesay.inference.precision import for_inference
from seesay.models.crossmod import FlanT5, captured


class Rerun:
    """Stands in for a graph on a CPU: it does the same work on the same tensors again."""

    def __init__(self, work, device, beside):
        self.replay = work


@pytest.fixture(params=["all", "text"])
def eager_and_captured(request, twins, monkeypatch):
    model, _, dialogs = twins
    if request.param == "text":
        model = FlanT5(replace(model.config, reads="text"), model.t5, model.vocabulary).eval()
    ready = for_inference(deepcopy(model), "fp32")
    if model.device.type == "cpu":
        monkeypatch.setattr(captured, "CudaGraph", Rerun)
        monkeypatch.setattr("seesay_kernels.torch_path._plans", Forgetful())
        monkeypatch.setattr("seesay_kernels.sdpa_path.fits", lambda *_: False)
        ready.capture_graphs()
    return model, ready, every_turn(dialogs)


class Forgetful(dict):
    def setdefault(self, key, default):
        return default


@torch.no_grad()
def test_a_padded_batch_gives_the_states_of_an_eager_one(eager_and_captured):
    model, ready, prompts = eager_and_captured
    # Long before short, so that a bucket's buffers hold what an earlier batch left.
    batches = [
        prompts[9:10],
        prompts[3:4],
        prompts[10:11],
        prompts[7:10],
        prompts[:3],
        prompts[:11],
    ]
    found = [ready.captured(ready.tokenize(batch)) for batch in batches]
    for batch, (states, segment_ids) in zip(batches, found, strict=True):
        expected = model.prefill(model.tokenize(batch))
        assert torch.equal(segment_ids, expected.segment_ids)
        torch.testing.assert_close(states, expected.states, atol=1e-4, rtol=1e-4)


def test_what_no_bucket_holds_is_read_eagerly(eager_and_captured):
    model, ready, prompts = eager_and_captured
    long = Prompt(replace(prompts[0].dialog, caption=" ".join(["w1"] * 2040)), 0)
    for batch in (prompts[:17], [long] * 3):
        assert ready.captured(ready.tokenize(batch)) is None
    asked = [long, *prompts[:20]]
    assert generate(ready, asked, 17, Decoding(3)) == generate(model, asked, 17, Decoding(3))


@pytest.mark.gpu
def test_explanations_do_not_come_from_a_graph(eager_and_captured):
    model, ready, prompts = eager_and_captured
    assert ready.explain(prompts[2]).history == pytest.approx(model.explain(prompts[2]).history)
