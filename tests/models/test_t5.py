"""The packed T5 and its vocabulary, with the real flan-t5-small."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from seesay.dialog import Dialog, FeatureSpec, Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.generation import generate
from seesay.models.crossmod import CrossMod, CrossModConfig
from seesay.models.folder import load_model, save_model
from seesay.models.packing import pack
from seesay.models.t5 import pretrained
from seesay.models.t5.vocabulary import Vocabulary
from seesay_kernels import Adjacency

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
    (prompt, prompt_owners), (answer, answer_owners) = pack(prompts), pack(answers, causal=True)
    encoded = ours.encode(ours.embedding(prompt.tokens[None]), prompt)
    sees_prompt = Adjacency.from_segments(answer_owners, prompt_owners)
    found = ours.head(ours.decode_packed(answer, encoded, sees_prompt))
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)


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
    model = CrossMod.create(config, corpus)
    optimizer, batch = (
        torch.optim.Adam(model.parameters(), 1e-2, fused=True),
        model.collate(dialogs),
    )
    for _ in range(80):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    save_model(model, tmp_path / "model")
    turns = generate(load_model(tmp_path / "model"), [Prompt(d, 0) for d in dialogs])
    assert [turn.answer for turn in turns] == answers


def test_other_models_are_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(SeesayError, match="is not a Flan-T5 model"):
        pretrained.download(str(tmp_path))
