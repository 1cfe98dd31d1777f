"""What holds for every row of the paper's tables, and for the baselines."""

from dataclasses import replace

import pytest
import torch

from seesay.dialog import Prompt, Turn
from seesay.inference.ranking import rank
from seesay.models.folder import load_model, save_model
from seesay.training.objectives import objective_for
from tests.models import raanet_equations as equations
from tests.models.helpers import examples, loss_of, train
from tests.toy_corpus import ToyCorpus, tiny_bert, tiny_raanet

CORPUS = ToyCorpus(4, options=True)
PROMPTS = [Prompt(dialog, t) for dialog in CORPUS.dialogs for t in range(len(dialog.turns))]

RANKS = {"decoder": "discriminative"}
VARIANTS = {
    "discriminative": RANKS,
    "generative": {},
    "one head": RANKS | {"heads": 1, "head_width": 16},
    "bert": RANKS | {"bert": True},
    "no Avg(H)": RANKS | {"history_average": False},
    "no V_l": RANKS | {"local_features": None},
    "no V_g": RANKS | {"global_features": None},
    "no T-att": RANKS | {"history_attention": False},
    "no V-self-att": RANKS | {"self_attention": False},
    "no T-V-self-att": RANKS | {"history_attention": False, "self_attention": False},
    "no V-cross-att": RANKS | {"cross_attention": False},
    "tracker": {"tracker": True},
    "tracker, one view": RANKS | {"tracker": True, "local_features": None},
    "text": {"reads": "text", "round_embedding": True},
    "question": RANKS | {"reads": "question", "round_embedding": True},
    "dense discriminative": RANKS | {"objective": "relevance"},
    "dense generative": {"objective": "relevance"},
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(params=VARIANTS)
def settings(request):
    chosen = VARIANTS[request.param] | {"dropout": 0.0}
    return chosen | {"bert": request.getfixturevalue("bert")} if "bert" in chosen else chosen


@pytest.fixture
def model(settings):
    """With no weight left at 0 or 1, where it would hide a mistake."""
    model = tiny_raanet(CORPUS, **settings)
    for parameter in trained(model).values():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def trained(model):
    return {name: value for name, value in model.named_parameters() if value.requires_grad}


def scores_of(model, prompts):
    return rank(model, prompts, [prompt.turn.options for prompt in prompts])


def test_loss_and_gradients_are_those_of_the_equations_and_every_weight_learns(model):
    objective = objective_for(model).train()
    loss = objective(batch := objective.collate(CORPUS.dialogs[1:3]))
    rounds = [equations.loss(model, d, t) for d, t, _ in PROMPTS if d in CORPUS.dialogs[1:3]]
    expected, targets = map(sum, zip(*rounds, strict=True))
    torch.testing.assert_close(loss, expected)
    assert batch.targets == targets
    weights = trained(model)
    found = torch.autograd.grad(loss, list(weights.values()))  # it fails if one takes no part
    torch.testing.assert_close(found, torch.autograd.grad(expected, list(weights.values())))
    for name, gradient in zip(weights, found, strict=True):
        # Equations 3 and 7 give keys a bias, which moves all scores alike and so no softmax.
        assert gradient.abs().max() > 1e-5 or name.endswith("key.bias"), name


@torch.no_grad()
def test_scores_are_those_of_the_equations(model):
    prompts = PROMPTS[::-3] + PROMPTS[::3]  # out of order, interleaved, some twice
    options = [[*p.turn.options[:2], "it is red", "it is", "it is red", ""] for p in prompts]
    for (dialog, t, _), texts, found in zip(
        prompts, options, rank(model, prompts, options), strict=True
    ):
        e = equations.joint_embedding(model, dialog, t)
        expected = [float(equations.score(model, e, text)) for text in texts]
        assert found == pytest.approx(expected, abs=1e-5)
        assert found[2] == found[4]  # a tie stays a tie


def test_explanations_are_the_equations_weights(model):
    dialog, expected = CORPUS.dialogs[2], {}
    equations.joint_embedding(model, dialog, 2, expected)
    explanation = model.explain(Prompt(dialog, 2))
    found = {each.stage: torch.tensor(each.weights) for each in explanation.maps}
    if explanation.history:
        found["history"] = torch.tensor(explanation.history)
    torch.testing.assert_close(found, expected)
    for each in explanation.maps:
        assert each.feature == ("patches" if each.stage.startswith("local") else "grid")


def test_a_turn_ignores_its_answer_later_turns_and_batch_neighbours(model):
    dialog, t = CORPUS.dialogs[3], 2
    later = Turn("how many ?", "two two two two", ("two", "red"))
    turns = (*dialog.turns[:t], replace(dialog.turns[t], answer="of of of of"), later, later)
    changed = [Prompt(replace(dialog, turns=turns), 0)]
    changed += [Prompt(changed[0].dialog, n) for n in (4, 3, t)]
    (alone,) = scores_of(model, [Prompt(dialog, t)])
    assert scores_of(model, PROMPTS + changed)[-1] == pytest.approx(alone, abs=1e-5)


def test_it_overfits_a_few_dialogs(settings):
    model = tiny_raanet(CORPUS, width=32, **settings)
    dialogs = CORPUS.dialogs[:3]
    prompts, losses = examples(model, dialogs), list(train(model, dialogs, [0.01] * 60))
    least = 0.637 if model.config.objective == "relevance" else 0  # the entropy of 2/3 and 1/3
    assert losses[0] > least + 0.3 and losses[-1] < least + 0.1
    for prompt, scores in zip(prompts, scores_of(model.eval(), prompts), strict=True):
        turn = prompt.turn
        wanted = torch.eye(len(turn.options))[turn.answer_index]
        if model.config.objective == "relevance":
            wanted = torch.tensor(turn.relevance) / sum(turn.relevance)
        torch.testing.assert_close(torch.tensor(scores).softmax(0), wanted, atol=0.1, rtol=0)


def test_it_comes_back_from_its_folder(model, tmp_path):
    save_model(model, tmp_path)
    loaded = load_model(tmp_path, "cpu")
    assert loaded.config == model.config and loaded.features.keys() == model.features.keys()
    assert trained(loaded).keys() == trained(model).keys()
    assert scores_of(loaded, PROMPTS) == scores_of(model, PROMPTS)


def test_it_runs_in_bf16(model):
    expected, found = loss_of(model, CORPUS.dialogs), loss_of(model.bfloat16(), CORPUS.dialogs)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0)  # in fp32, too
    found.backward()
    assert all(weight.grad.isfinite().all() for weight in trained(model).values())
    explanation = model.explain(PROMPTS[4])
    assert all(sum(each.weights) == pytest.approx(1, abs=1e-6) for each in explanation.maps)
