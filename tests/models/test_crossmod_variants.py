"""Each row of the paper's tables, and the baselines."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from seesay.dialog import Dialog, Prompt, Turn
from seesay.inference.generation import Decoding, generate
from seesay.inference.ranking import rank
from seesay.models.crossmod import CrossModConfig
from seesay.models.crossmod.blocks import Graph, mix_keys
from seesay.models.folder import load_model, save_model
from seesay_kernels import Adjacency
from tests.models.helpers import examples, loss_of, prefill, train
from tests.models.small_crossmod import COLOURS, album_dialogs, picture_dialogs, small_crossmod

VARIANTS = [
    {},
    {"order": "utterance-history"},
    {"order": "concatenation"},
    {"structure": "mean"},
    {"structure": "none"},
    {"reads": "text"},
    {"reads": "question"},
    {"objective": "relevance"},
    {"protocol": "joint", "hierarchy": "none", "pointer": False},
    {"protocol": "joint", "hierarchy": "event", "structure": "mean"},
    {"protocol": "official", "hierarchy": "day"},
    {"protocol": "end-to-end", "hierarchy": "trip", "hops": 2},
    {"protocol": "official", "reads": "text"},
]
each_variant = pytest.mark.parametrize(
    "settings", VARIANTS, ids=lambda settings: "-".join(map(str, settings.values())) or "default"
)


def model_and_dialogs(settings):
    dialogs = album_dialogs() if "protocol" in settings else picture_dialogs("reads" in settings)
    return small_crossmod(dialogs, **settings), dialogs


def scores(model, prompts):
    return torch.tensor(rank(model, prompts, [["so red", "green"]] * len(prompts)))


@each_variant
def test_it_overfits_a_few_dialogs_and_is_the_same_after_saving(settings, tmp_path):
    model, dialogs = model_and_dialogs(settings)
    loss_of(model, dialogs).backward()
    assert [n for n, p in model.named_parameters() if p.grad is None or not p.grad.any()] == []

    for loss in train(model, dialogs, [5e-3] * 400):
        if loss < 0.004:
            break
    save_model(model, tmp_path / "model")
    model = load_model(tmp_path / "model")
    prompts = examples(model, dialogs)
    if model.config.two_steps:
        prompts += [prompt._replace(after_call=True) for prompt in prompts]
    if settings.get("objective"):
        found = torch.tensor(rank(model, prompts, [COLOURS] * 3))
        assert found.argmax(1).tolist() == [0, 1, 2]
        return
    written = generate(model, prompts, decoding=Decoding(run_calls=False))
    for prompt, turn in zip(prompts, written, strict=True):
        only_calls = model.config.two_steps and not prompt.after_call
        assert turn.answer == (None if only_calls else prompt.turn.answer)
        assert turn.call == prompt.turn.call


@each_variant
@torch.no_grad()
def test_a_turn_depends_on_nothing_but_its_past_and_its_context(settings):
    model, (dialog, other, *_) = model_and_dialogs(settings)

    def first_logits(*prompts):
        cache, slots = model.new_cache(len(prompts), 4), range(len(prompts))
        cache.insert(slots, prefill(model, prompts))
        return model.decode(cache, slots, [model.special.memory] * len(prompts))[-1]

    def changes(dialog, *neighbours):
        return not torch.allclose(first_logits(*neighbours, Prompt(dialog, 1)), before, atol=2e-5)

    before = first_logits(Prompt(dialog, 1))
    first, asked = dialog.turns[:2]
    assert not changes(replace(dialog, turns=(first, Turn(asked.question))))
    assert not changes(replace(dialog, turns=(first, asked, other.turns[0])))
    assert not changes(dialog, Prompt(other, 1), Prompt(dialog, 0))

    reads = settings.get("reads", "all")
    assert changes(replace(dialog, turns=(replace(first, answer="again"), asked))) == (
        reads != "question"
    )
    flipped = {name: np.flipud(rows) for name, rows in dialog.features.items()}
    assert changes(replace(dialog, features=flipped)) == (reads == "all")


def test_aligned_blocks_give_t5_the_answers_words_and_never_run_it():
    dialogs = [replace(dialog, turns=dialog.turns[:1]) for dialog in picture_dialogs()]
    model = small_crossmod(dialogs, align=True)
    before, prefixes = deepcopy(model.t5.state_dict()), []
    model.to_t5.register_forward_hook(lambda module, given, made: prefixes.append(made))
    model.t5.encoder.layers[0].register_forward_hook(lambda *call: pytest.fail("T5 ran"))
    list(train(model, dialogs, [5e-3] * 60))
    torch.testing.assert_close(model.t5.state_dict(), before, rtol=0, atol=0)
    tokens = [ids[0] for ids in model.vocabulary.encode(COLOURS).values()]
    means = prefixes[-1].unflatten(0, (3, -1)).mean(1)
    likeness = torch.cosine_similarity(means[:, None], before["embedding.weight"][tokens], dim=-1)
    assert likeness.argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("other", [{"reads": "text"}, {"protocol": "joint"}])
def test_aligning_needs_blocks_and_plain_answers(other):
    with pytest.raises(ValueError, match="align needs"):
        CrossModConfig(align=True, **other)


def test_the_orders_and_structures_are_different_models():
    prompts = [Prompt(picture_dialogs()[0], 1)]
    found = [scores(model_and_dialogs(settings)[0], prompts) for settings in VARIANTS[:5]]
    assert torch.pdist(torch.cat(found)).min() > 1e-5


@pytest.mark.parametrize("hops", [1, 2])
def test_the_readings_of_equation_2(hops):
    torch.manual_seed(0)
    keys = torch.randn(1, 2, 9, 4, dtype=torch.float64)
    edges = (torch.rand(9, 9) < 0.3) | torch.eye(9, dtype=torch.bool)
    graph = Graph(keys, Adjacency.from_dense(edges[None]), None)
    expected = {"none": keys, "mean": keys, "masked": keys}
    for _ in range(hops):
        expected["mean"] = (edges.double() / edges.sum(1, keepdim=True)) @ expected["mean"]
        weights = (expected["masked"] @ expected["masked"].mT / 2).exp() * edges
        expected["masked"] = (weights / weights.sum(-1, keepdim=True)) @ expected["masked"]
    for structure, mixed in expected.items():
        config = CrossModConfig(structure=structure, hops=hops)
        torch.testing.assert_close(mix_keys(keys, graph, config), mixed)


def test_the_dense_loss_is_the_cross_entropy_of_the_ranking_scores(monkeypatch):
    dialog = picture_dialogs()[0]
    judged = replace(dialog.turns[1], options=("red", "so red", "blue"), relevance=(0.5, 1, 0))
    dialog = replace(dialog, turns=(replace(dialog.turns[0], relevance=()), judged))
    model = small_crossmod(picture_dialogs(), objective="relevance")
    (found,) = torch.tensor(rank(model, [Prompt(dialog, 1)], [judged.options])).log_softmax(1)
    for name in "HEAD_ROWS", "CPU_HEAD_ROWS":
        monkeypatch.setattr(f"seesay.models.scoring.{name}", 8)
    calls = []
    model.t5.head.register_forward_hook(lambda *call: calls.append(call))
    torch.testing.assert_close(loss_of(model, [dialog]), -(found[0] + 2 * found[1]) / 3)
    assert len(calls) == 1  # or ZeRO-3 would hang on ranks with fewer options


@pytest.mark.parametrize("order", ["history-utterance", "concatenation"])
def test_attention_maps_follow_the_patches_and_skip_dropped_turns(order):
    dialogs = picture_dialogs()
    model = small_crossmod(dialogs, order=order, max_history_tokens=11)
    with torch.no_grad():
        model.context.places[1:] = 0  # so that a patch is known only by its features
    rows = dialogs[0].features["patches"]
    dialog = replace(dialogs[0], turns=dialogs[0].turns * 2, caption="red")
    mirrored = replace(dialog, features={"patches": rows[[1, 0, 3, 2]]})
    seen, seen_mirrored = (model.explain(Prompt(d, 3)) for d in (dialog, mirrored))

    assert [each.stage for each in seen.maps] == ["history", "utterance"]
    for one, other in zip(seen.maps, seen_mirrored.maps, strict=True):
        assert sum(one.weights) == pytest.approx(1) and np.ptp(one.weights) > 0.01
        assert np.array(one.weights)[[1, 0, 3, 2]] == pytest.approx(other.weights, abs=1e-5)
    assert model.tokenize([Prompt(dialog, 3)])[0].dropped_turns == 1
    assert [weight > 0 for weight in seen.history] == [True, False, True, True]
    assert sum(seen.history) == pytest.approx(1)


def test_a_folder_of_format_1_scores_as_it_did():
    model = load_model(Path(__file__).parent / "format-1" / "crossmod")
    patches = np.arange(12, dtype=np.float16).reshape(4, 3) / 6 - 1
    turns = Turn("is it red", "no"), Turn("is it blue")
    prompt = Prompt(Dialog("", turns, caption="a cat", features={"patches": patches}), 1)
    (found,) = rank(model, [prompt], [["yes", "no", "a blue cat"]])
    assert found == pytest.approx([-4.165040, -7.652641, -15.069098], abs=1e-4)
