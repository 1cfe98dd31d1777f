"""The packed T5 and its vocabulary, with the real flan-t5-small."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from benchmarks.harness import Options
from benchmarks.text import dialogs_and_tokenizer
from seesay.dialog import Dialog, FeatureSpec, Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.generation import generate
from seesay.inference.precision import for_inference
from seesay.inference.ranking import rank
from seesay.models import layers
from seesay.models.crossmod import CrossModConfig, FlanT5
from seesay.models.folder import load_model, save_model
from seesay.models.packing import pack
from seesay.models.t5 import pretrained
from seesay.models.t5.vocabulary import Vocabulary
from seesay.training.objectives import objective_for
from seesay_kernels import Adjacency, adjacency_attention

NAME = "google/flan-t5-small"


@pytest.fixture(scope="module")
def flan():
    return pretrained.download(NAME)


@torch.no_grad()
def test_packed_logits_are_those_of_transformers(flan):
    theirs, tokenizer = flan
    pairs = [
        ("Translate to German: the dog sleeps.", "Der Hund schläft."),
        ("Is it sunny? " * 50, "yes " * 140),  # past T5's largest distance
        ("Who?", "me"),
    ]
    prompts = [tokenizer.encode(prompt).ids for prompt, _ in pairs]
    answers = [[0, *tokenizer.encode(answer).ids] for _, answer in pairs]
    expected = [
        theirs(torch.tensor([prompt]), decoder_input_ids=torch.tensor([answer])).logits[0]
        for prompt, answer in zip(prompts, answers, strict=True)
    ]

    ours = pretrained.convert(theirs).eval()
    (prompt, prompt_ids), (answer, answer_ids) = pack(prompts), pack(answers)
    answer = replace(answer, adjacency=Adjacency.from_segments(answer_ids, causal=True))
    encoded = ours.encode(ours.embedding(prompt.tokens[None]), prompt)
    sees_prompt = Adjacency.from_segments(answer_ids, prompt_ids)
    found = ours.head(ours.decode_packed(answer, encoded, sees_prompt))
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)


@torch.no_grad()
@pytest.mark.system
def test_real_options_score_as_in_transformers_and_nearly_so_in_less_precision(flan, shared_data):
    theirs, tokenizer = flan
    file = shared_data / "visdial" / "visdial_1.0_val.json"
    prompt = Prompt(dialogs_and_tokenizer(Options(torch.device("cpu"), file), 1)[0][0], 3)
    options, vocabulary = prompt.turn.options, Vocabulary.adapt(tokenizer)
    ours = FlanT5(CrossModConfig(reads="text"), pretrained.convert(theirs), vocabulary).eval()

    encoded = theirs.encoder(torch.tensor([ours.tokenize([prompt])[0].for_t5()]))
    labels = [torch.tensor([tokenizer.encode(option).ids]) for option in options]
    expected = [-theirs(encoder_outputs=encoded, labels=row).loss * row.numel() for row in labels]
    expected = torch.stack(expected)

    def errors(model):
        return (torch.tensor(rank(model, [prompt], [options])[0]) - expected).abs()

    assert len(options) == 100 and errors(ours).max() < 1e-4
    assert errors(for_inference(deepcopy(ours), "fp32")).max() < 1e-4
    for precision in ("bf16", "int8"):
        relative = errors(for_inference(deepcopy(ours), precision)) / -expected
        assert 0 < relative.mean() < 0.02, precision


@torch.no_grad()
def test_the_step_that_a_gpu_captures_equals_the_cpus_after_a_reorder(twins, monkeypatch):
    ours, _, dialogs = twins
    cache = ours.new_cache(slots=4, max_tokens=3)
    prompts = ours.tokenize([Prompt(dialogs[0], 0), Prompt(dialogs[1], 4)])
    cache.insert([0, 2], ours.prefill(prompts))
    ours.decode(cache, [0, 2], [7, 8])
    expected = ours.decode(cache, [0, 2], [9, 10])
    cache.written = [1, 0, 1, 0]  # take that step back
    cache.reorder([2, 0, 0], [0, 2, 3])
    torch.testing.assert_close(ours.decode(cache, [2, 0, 3], [9, 10, 9]), expected[[0, 1, 0]])

    # All slots and the whole of each cache, through the Triton kernel.
    triton = partial(adjacency_attention, backend="triton")
    monkeypatch.setattr(layers, "adjacency_attention", triton)
    hidden = cache._decode(4, 3, cache.sources.shape[-2])
    torch.testing.assert_close(ours.t5.head(hidden[[2, 0]]), expected, atol=1e-4, rtol=0)


def test_head_and_embedding_are_the_checkpoints_own(flan):
    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    ours = pretrained.convert(flan[0])
    assert torch.equal(ours.head.weight, stored["lm_head.weight"])
    assert torch.equal(ours.embedding.weight, stored["shared.weight"])


def test_ordinary_text_keeps_its_tokens(flan):
    text = "How many red digits are there?  It's a café."
    expected = flan[1].encode(text, add_special_tokens=False).ids
    assert Vocabulary.adapt(flan[1], ["Zoë {x}"]).encode([text, ""]) == {text: expected, "": []}


@pytest.mark.parametrize(
    "text", ["a </s> b", "<extra_id_0><extra_id_1>", "<pad> <unk>", "Zoë {a} ~ 猫 🙂"]
)
def test_typed_text_stays_text(flan, text):
    vocabulary = Vocabulary.adapt(flan[1], [text])
    tokens = vocabulary.encode([text])[text]
    assert not set(tokens) & set(flan[1].get_added_tokens_decoder())
    assert vocabulary.decode([*tokens, vocabulary.end, 32127]) == text


def test_a_new_model_learns_new_characters_and_survives_saving(tiny_t5, tmp_path):
    answers = ["Zoë {1}", "".join(map(chr, range(0x4E00, 0x4E20)))]  # more than T5's spare rows
    pictures = np.random.default_rng(0).normal(size=(2, 4, 8)).astype(np.float16)
    dialogs = [
        Dialog(str(n), (Turn("Who?", answer),), features={"patches": picture})
        for n, (answer, picture) in enumerate(zip(answers, pictures, strict=True))
    ]
    corpus = SimpleNamespace(
        features={"patches": FeatureSpec(8, (2, 2), {})},
        texts=lambda: iter(dialogs),
        sample=lambda count: dialogs,
    )
    torch.manual_seed(0)
    config = CrossModConfig(
        tiny_t5, queries=2, width=16, heads=2, feed_forward=16, groups=1, dropout=0
    )
    objective = objective_for(model := FlanT5.create(config, corpus))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    batch = objective.collate(dialogs)
    for _ in range(80):
        optimizer.zero_grad()
        objective(batch).backward()
        optimizer.step()
    save_model(model, tmp_path / "model")
    turns = generate(load_model(tmp_path / "model"), [Prompt(d, 0) for d in dialogs])
    assert [turn.answer for turn in turns] == answers


def test_other_models_are_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(SeesayError, match="is not a Flan-T5 model"):
        pretrained.download(str(tmp_path))
