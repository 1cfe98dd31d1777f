"""`evaluate` on tiny random models, against one turn at a time and against `seesay score`."""

import json
import weakref
from dataclasses import replace
from itertools import count
from statistics import fmean
from unittest.mock import patch

import numpy as np
import pytest
import torch
from pytest import approx

from seesay.dialog import Call, Dialog, Prompt, Turn
from seesay.errors import SeesayError
from seesay.evaluation import Decoding, evaluate
from seesay.inference.generation import generate
from seesay.inference.ranking import rank
from seesay.inference.sampler import GREEDY
from seesay.models.folder import save_model
from seesay.shards import ShardSet
from seesay.shards.order import shuffled
from seesay.tasks.visdial import VisDial
from seesay_cli.main import main
from tests.evaluation.scripted import Scripted
from tests.toy_corpus import ToyCorpus, tiny_raanet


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


def with_other_pictures(dialogs):
    ring = shuffled(len(dialogs), 0, 0).tolist()
    return [
        replace(d, features=dialogs[ring[ring.index(n) - 1]].features)
        for n, d in enumerate(dialogs)
    ]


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
    ranks = true_ranks(model, with_other_pictures(dialogs))
    assert ranks != true_ranks(model, dialogs)
    swapped = evaluate(model, shards(model, dialogs), swap_images=True)
    assert swapped["mrr"] == approx(fmean(1 / r for r in ranks))
    right = fmean(1 / r for r in true_ranks(model, dialogs))
    assert swapped["mrr_gain"] == approx(right - swapped["mrr"])
    with pytest.raises(SeesayError, match="only one picture"):
        evaluate(model, shards(model, dialogs[:1]), swap_images=True)


@pytest.fixture
def raanet():
    corpus = ToyCorpus(6)
    return tiny_raanet(corpus), corpus.dialogs


def with_own_answers(model, dialogs, decoding=GREEDY):
    """Dialogs of one turn that the model gets right."""
    prompts = [Prompt(dialog, 0) for dialog in dialogs]
    answers = [turn.answer for turn in generate(model, prompts, decoding=decoding)]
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
    misled = with_own_answers(model, with_other_pictures(dialogs))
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
    evaluate(model, shards(model, [lone], "visdial"), submission=ranks)
    earlier = ranks.read_text()
    broken = Scripted(scorer=lambda prompt, option: np.nan)
    with pytest.raises(SeesayError, match="NaN"):
        evaluate(broken, shards(model, [lone], "visdial"), submission=ranks)
    with pytest.raises(SeesayError, match="holds jsonl dialogs, which have no --submission"):
        evaluate(model, shards(model, [lone]), submission=ranks)
    assert [path.read_text() for path in tmp_path.glob("*.*")] == [earlier]


def test_the_table_shows_each_interval(raanet, shards, tmp_path, capsys):
    model, dialogs = raanet
    save_model(model, tmp_path / "model")
    url = shards(model, with_own_answers(model, dialogs))
    assert main(["evaluate", str(tmp_path / "model"), url]) == 0
    first, *_ = capsys.readouterr().out.splitlines()
    assert " ".join(first.split()) == "accuracy 1.0000 95%: 1.0000 to 1.0000"


def test_decoding_options_reach_the_decoder(seesay, raanet, shards, tmp_path):
    model, dialogs = raanet
    save_model(model, tmp_path / "model")
    wanted = Decoding(max_tokens=3, beams=4)
    url = shards(model, with_own_answers(model, dialogs, wanted))
    command = "evaluate", tmp_path / "model", url, "--max-tokens=3"
    assert seesay(*command, "--beams=4", "--batch-size=1")[0]["accuracy"] == 1
    assert seesay(*command)[0]["accuracy"] < 1
    assert "beam search does not sample" in seesay(*command, "--beams=2", "--temperature=1")[1]


def test_a_model_in_memory_is_left_as_it_was(asked, shards):
    model, dialogs = asked
    url = shards(model, dialogs)
    exact = evaluate(model, url)
    assert evaluate(model.train(), url) == exact
    assert evaluate(model, url, precision="bf16")["mean"] == approx(exact["mean"], rel=0.2)
    assert model.training
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.float32, True)}


def test_each_turn_is_sampled_apart_and_alike_in_any_batch_size(shards):
    coin = Scripted(lambda prompt: [Turn("?", "heads"), Turn("?", "tails")])
    url = shards(coin, [Dialog(str(n), (Turn("?", "heads"),) * 4) for n in range(50)])

    def accuracy(**settings):
        return evaluate(coin, url, decoding=Decoding(temperature=1), **settings)["accuracy"]

    assert accuracy() == accuracy(batch_size=3) == approx(0.5, abs=0.12)
    assert accuracy() != accuracy(seed=1)


def test_a_model_that_only_ranks_is_scored_on_that_alone(shards, capsys):
    model = Scripted(scorer=lambda prompt, option: len(option))
    choice, written = Turn("?", "two", ("two", "three"), answer_index=0), Turn("?", "red")
    metrics = evaluate(model, shards(model, [Dialog("0", (written, choice))]))
    assert (metrics["mean"], "accuracy" in metrics) == (2, False)
    assert "only ranks, so no written answer is scored" in capsys.readouterr().err
    with pytest.raises(SeesayError, match=r"only ranks options, and .* has none"):
        evaluate(model, shards(model, [Dialog("0", (written,))]))


@pytest.mark.parametrize(("length", "batches"), [(10, [8, 2]), (2000, [2] * 5)])
def test_long_options_are_ranked_in_smaller_batches(length, batches, shards):
    options = tuple(letter * length for letter in "abcdefgh")
    model, turn = Scripted(), Turn("?", options=options, answer_index=0)
    with patch.object(model, "prefill", wraps=model.prefill) as prefill:
        evaluate(model, shards(model, [Dialog("0", (turn,) * 10)]), batch_size=8)
    assert [len(call.args[0]) for call in prefill.call_args_list] == batches


def pictured(pictures):
    """A dialog for each picture's number, which is also its one feature."""
    return [
        Dialog(str(n), (Turn("?", "a"),), str(picture), features={"cls": np.full((1, 1), picture)})
        for n, picture in enumerate(pictures)
    ]


@pytest.mark.parametrize("own", [[1, 1, 2, 3, 3], [1, 2, 2, 1, 1]])
@pytest.mark.parametrize("copies", [False, True])
def test_a_swapped_picture_is_never_the_dialogs_own(own, copies, shards, monkeypatch):
    monkeypatch.setattr("seesay.evaluation.plan.PIECE_TURNS", 2)
    model, own = (
        Scripted(lambda prompt: [Turn("?", "a")], sees=True),
        sorted(own) if copies else own,
    )
    dialogs = [replace(d, image=d.id) if copies else d for d in pictured(own)]
    evaluate(model, shards(model, dialogs), swap_images=True)
    shown = [prompt.dialog.features["cls"].item() for prompt in model.asked]
    assert shown[:5] == own and set(shown[5:]) == set(own)
    assert all(swapped != right for swapped, right in zip(shown[5:], own, strict=True))


def test_a_sorted_file_is_not_swapped_among_its_neighbours(shards):
    def sort(picture):
        return "cat" if picture < 100 else "dog"

    model = Scripted(lambda p: [Turn("?", sort(p.dialog.features["cls"].item()))], sees=True)
    dialogs = [replace(d, turns=(Turn("?", sort(int(d.id))),)) for d in pictured(range(200))]
    metrics = evaluate(model, shards(model, dialogs), swap_images=True)
    assert metrics["accuracy"] == approx(0.5, abs=0.1)
    assert metrics["accuracy_gain"] == approx(1 - metrics["accuracy"])
    low, high = metrics["intervals"]["accuracy_gain"]
    assert high - low == approx(2 * 1.96 * (0.25 / 200) ** 0.5, rel=0.15)


def test_the_gain_is_paired(shards):
    """A model that is right half of the time, but never looks, gains exactly nothing."""
    model = Scripted(lambda prompt: [Turn("?", "ab"[int(prompt.dialog.id) % 2])], sees=True)
    intervals = evaluate(model, shards(model, pictured(range(50))), True)["intervals"]
    assert intervals["accuracy_gain"] == [0, 0] and intervals["accuracy"][0] < 0.4


def test_swapping_is_refused_for_a_model_that_reads_no_picture(shards):
    url = shards(Scripted(sees=True), pictured([1, 2]))
    with pytest.raises(SeesayError, match="reads no picture, so --swap-images would change"):
        evaluate(Scripted(lambda prompt: [Turn("?", "a")]), url, swap_images=True)


@pytest.mark.parametrize("swap_images", [False, True])
def test_only_one_pieces_features_are_held(swap_images, shards, monkeypatch):
    monkeypatch.setattr("seesay.evaluation.plan.PIECE_TURNS", 10)
    read, arrays, held = ShardSet.read, [], []

    def watched(self, indices):
        dialogs = read(self, indices)
        arrays.extend(weakref.ref(rows) for d in dialogs for rows in d.features.values())
        return dialogs

    def script(prompt):
        model.asked.clear()
        held.append(sum(array() is not None for array in arrays))
        return [Turn("?", "a")]

    monkeypatch.setattr(ShardSet, "read", watched)
    model = Scripted(script, sees=True)
    assert evaluate(model, shards(model, pictured(range(100))), swap_images)["accuracy"] == 1
    assert (len(arrays), len(held)) == (100 * (1 + swap_images),) * 2
    assert max(held) <= 11  # with the last of the piece before, which the model has kept


@pytest.mark.parametrize(
    ("task", "option", "message"),
    [
        ("visdial", "--workers=0", "the number of workers is 0"),
        ("visdial", "--batch-size=0", "the batch size is 0"),
        ("comet", "--candidates=1", "give 2 or more, or 0"),
        ("comet", "--protocol=joint --candidates=0", "the model makes no API calls"),
        ("visdial", "--protocol=joint", "visdial dialogs, which have no --protocol"),
        ("visdial", "--dst=calls.json", "which have no --dst (they have --submission)"),
        ("visdial", "--submission=.", "has no options to rank"),
        ("comet", "--bert-score=my/encoder", "give --bert-score-layer"),
    ],
)
def test_a_mistake_gives_one_line(task, option, message, seesay, raanet, shards, tmp_path):
    model, dialogs = raanet
    save_model(model, tmp_path / "model")
    dialogs = [replace(d, turns=(replace(d.turns[0], call=Call("SEARCH")),)) for d in dialogs]
    _, error = seesay("evaluate", tmp_path / "model", shards(model, dialogs, task), *option.split())
    (line,) = error.splitlines()
    assert message in line
