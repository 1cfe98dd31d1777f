"""`evaluate` on tiny random models, against one turn at a time and against `seesay score`."""

import json
from dataclasses import replace
from itertools import count
from statistics import fmean

import numpy as np
import pytest
import torch
from pytest import approx

from seesay.dialog import Prompt, Turn
from seesay.errors import SeesayError
from seesay.evaluation import evaluate
from seesay.inference.generation import generate
from seesay.inference.ranking import rank
from seesay.models.folder import save_model
from seesay.prepare import prepare
from seesay.shards import ShardWriter
from seesay.shards.manifest import Manifest
from seesay.shards.store import Store
from seesay.tasks.visdial import VisDial
from seesay_cli.main import main
from tests.toy_corpus import ToyCorpus, tiny_raanet


@pytest.fixture
def shards(tmp_path):
    """Writes dialogs with the features that a model reads. Each has a picture of its own."""
    urls = (str(tmp_path / f"shards{number}") for number in count())

    def write(model, dialogs, task="jsonl"):
        url, manifest = next(urls), Manifest(task=task, features=dict(model.features))
        ShardWriter(Store(url), manifest).write(replace(d, image=d.id) for d in dialogs)
        return url

    return write


@pytest.fixture(params=["crossmod", "raanet"])
def asked(request):
    """A model, and dialogs of three turns whose true answer is the first of their options."""
    if request.param == "crossmod":
        model, _, dialogs = request.getfixturevalue("twins")
        options = tuple(f"w{n} w{n % 3}" for n in range(60))
    else:
        corpus = ToyCorpus(3)
        model, dialogs = tiny_raanet(corpus), corpus.dialogs
        options = tuple(
            f"{a} {b}" for a in ("red", "blue", "two") for b in model.vocabulary.words[-4:]
        )

    def with_options(turn, n):
        turned = options[n:] + options[:n]
        return Turn(turn.question, turned[0], turned, answer_index=0)

    return model, [
        replace(d, turns=tuple(map(with_options, d.turns[:3], count(3 * n))))
        for n, d in enumerate(dialogs)
    ]


def true_ranks(model, dialogs):
    prompts = [Prompt(dialog, n) for dialog in dialogs for n in range(len(dialog.turns))]
    scores = [rank(model, [p], [p.dialog.turns[p.round].options])[0] for p in prompts]
    return [sorted(row, reverse=True).index(row[0]) + 1 for row in scores]


def with_previous_pictures(dialogs):
    return [replace(d, features=dialogs[n - 1].features) for n, d in enumerate(dialogs)]


def test_options_are_ranked_alike_in_any_batch_size(asked, shards):
    model, dialogs = asked
    url, ranks = shards(model, dialogs), true_ranks(model, dialogs)
    metrics = evaluate(model, url)
    assert len(set(ranks)) > 2
    assert (metrics["mean"], metrics["mrr"]) == approx((fmean(ranks), fmean(1 / r for r in ranks)))
    assert list(metrics["intervals"]) == ["r@1", "r@5", "r@10", "mean", "mrr"]
    assert "accuracy" not in metrics
    assert evaluate(model, url, batch_size=1) == evaluate(model, url, batch_size=5) == metrics


def test_swapping_ranks_with_another_dialogs_picture(asked, shards):
    model, dialogs = asked
    ranks = true_ranks(model, with_previous_pictures(dialogs))
    assert ranks != true_ranks(model, dialogs)
    swapped = evaluate(model, shards(model, dialogs), swap_images=True)
    assert swapped["mrr"] == approx(fmean(1 / r for r in ranks))
    with pytest.raises(SeesayError, match="only one picture"):
        evaluate(model, shards(model, dialogs[:1]), swap_images=True)


@pytest.fixture
def raanet():
    corpus = ToyCorpus(6)
    return tiny_raanet(corpus), corpus.dialogs


def with_own_answers(model, dialogs):
    """Dialogs of one turn that the model gets right."""
    answers = [turn.answer for turn in generate(model, [Prompt(dialog, 0) for dialog in dialogs])]
    return [
        replace(dialog, turns=(Turn(dialog.turns[0].question, answer, kind="count"),))
        for dialog, answer in zip(dialogs, answers, strict=True)
    ]


def test_written_answers_are_matched_with_and_without_swapping(raanet, shards):
    model, dialogs = raanet
    dialogs = with_own_answers(model, dialogs)
    url = shards(model, dialogs, "mnist-dialog")
    assert evaluate(model, url) == {
        "accuracy": 1,
        "accuracy_by_kind": {"count": 1},
        "accuracy_by_round": {"1": 1},
        "intervals": {"accuracy": [1, 1]},
    }
    misled = with_own_answers(model, with_previous_pictures(dialogs))
    expected = fmean(a.turns == b.turns for a, b in zip(dialogs, misled, strict=True))
    assert evaluate(model, url, swap_images=True)["accuracy"] == expected < 1


def test_turns_with_and_without_options_are_scored_apart(raanet, shards):
    model, dialogs = raanet
    right, other = with_own_answers(model, dialogs[:2])
    choice = Turn("what ?", "red", ("red",), answer_index=0)
    mixed = [
        replace(right, turns=(*right.turns, choice, Turn("how many ?"))),
        replace(other, turns=(choice, Turn("what ?", "not in its vocabulary"))),
    ]
    metrics = evaluate(model, shards(model, mixed))
    assert (metrics["accuracy"], metrics["mrr"]) == (0.5, 1)


def test_a_constant_scorer_is_last_and_a_broken_one_is_refused(raanet, shards):
    model, dialogs = raanet
    turns = tuple(Turn("?", "red", ("red", "blue", "two"), answer_index=0) for _ in range(2))
    url = shards(model, [replace(dialog, turns=turns) for dialog in dialogs])
    with torch.no_grad():
        model.head.weight.zero_()
        assert evaluate(model, url)["mean"] == 3
        model.head.weight.fill_(np.nan)
    with pytest.raises(SeesayError, match=r"dialog 0, round 1: .* NaN"):
        evaluate(model, url)


@pytest.fixture
def visdial(raanet, shards, tmp_path):
    """The arguments that evaluate a saved model on VisDial's files, with random pictures."""
    model, pictured = raanet
    save_model(model, tmp_path / "model")

    def arguments(file, dense=None):
        read = VisDial(dialogs=str(file), dense=dense and str(dense)).read("").dialogs.values()
        dialogs = [replace(d, features=pictured[n % 6].features) for n, d in enumerate(read)]
        return ["evaluate", str(tmp_path / "model"), shards(model, dialogs, "visdial")]

    return arguments


def test_the_val_submission_scores_to_the_same_figures(seesay, visdial, shared_data, tmp_path):
    dialogs, dense = (shared_data / "golden/visdial" / n for n in ("dialogs.json", "dense.json"))
    ranks = tmp_path / "new" / "ranks.json"
    metrics, _ = seesay(*visdial(dialogs, dense), "--submission", ranks)
    for name, (low, high) in metrics.pop("intervals").items():
        assert low <= metrics[name] <= high
    assert list(metrics) == ["r@1", "r@5", "r@10", "mean", "mrr", "ndcg"]
    scored = seesay("score", "visdial", "--dialogs", dialogs, "--dense", dense, "--ranks", ranks)
    assert scored == (metrics, "")


def test_the_test_split_gives_only_the_file(seesay, visdial, shared_data, tmp_path):
    arguments = visdial(shared_data / "visdial" / "visdial_1.0_test.json")
    metrics, error = seesay(*arguments)
    assert metrics is None
    assert "no true answers to score against: write its ranks with --submission" in error

    assert seesay(*arguments, "--submission", tmp_path / "ranks.json")[0] == {}
    ours = json.loads((tmp_path / "ranks.json").read_bytes())
    theirs = json.loads((shared_data / "visdial" / "example_submission_test.json").read_bytes())

    def layout(entries):
        return sorted((e["image_id"], e["round_id"], sorted(e["ranks"])) for e in entries)

    assert layout(ours) == layout(theirs)


def test_a_failed_run_leaves_an_earlier_submission_alone(raanet, shards, tmp_path):
    model, dialogs = raanet
    lone = replace(dialogs[0], turns=(Turn("?", "red", ("red", "two"), answer_index=0),))
    ranks = tmp_path / "ranks.json"
    ranks.write_text("earlier")
    with pytest.raises(SeesayError, match="only one picture"):
        evaluate(model, shards(model, [lone], "visdial"), swap_images=True, submission=ranks)
    with pytest.raises(SeesayError, match="is not VisDial"):
        evaluate(model, shards(model, [lone]), submission=ranks)
    assert [path.read_text() for path in tmp_path.glob("ranks*")] == ["earlier"]


def test_the_table_shows_each_interval(raanet, shards, tmp_path, capsys):
    model, dialogs = raanet
    save_model(model, tmp_path / "model")
    url = shards(model, with_own_answers(model, dialogs))
    assert main(["evaluate", str(tmp_path / "model"), url]) == 0
    assert " ".join(capsys.readouterr().out.split()) == "accuracy 1.0000 95%: 1.0000 to 1.0000"


def test_comet_is_refused_in_one_line(seesay, raanet, tmp_path):
    save_model(raanet[0], tmp_path / "model")
    (url,) = prepare({"task": "comet-generated", "train": 1, "text_only": True}, tmp_path / "comet")
    metrics, error = seesay("evaluate", tmp_path / "model", url)
    assert metrics is None
    assert len(error.splitlines()) == 1
    assert "no model reads albums yet" in error
