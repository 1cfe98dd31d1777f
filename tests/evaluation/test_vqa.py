"""Worked examples, and VQA's rule as its paper states it."""

from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seesay.dialog import Dialog, Turn
from seesay.evaluation import evaluate
from seesay.tasks.own.vqa import accuracy, token_f1
from tests.evaluation.scripted import Scripted


@pytest.mark.parametrize(
    ("true", "said"),
    [
        ("Yes", " yes.\n"),
        ("The left lung", "left lung"),
        ("Two", "2"),
        ("none", "0"),
        ("X-ray", "x ray"),
        ("1,000", "1000"),
        ("don’t know", "dont know"),
        ("CT (contrast)", "ct ( contrast )"),
        ("red, white/blue!", "red white blue"),
        ("cafe\u0301", "CAFÉ"),
    ],
)
def test_answers_that_are_the_same(true, said):
    assert accuracy(Turn("?", true), said) == token_f1(Turn("?", true), said) == 1


@pytest.mark.parametrize(
    ("true", "said"),
    [
        ("3.5", "35"),
        ("-5", "5"),
        ("A", "the"),
        ("A", ""),
        ("+", "-"),
        ("10:30", "1030"),
        ("猫", "狗"),
    ],
)
def test_answers_that_differ(true, said):
    assert accuracy(Turn("?", true), said) == token_f1(Turn("?", true), said) == 0


def test_token_f1_counts_shared_words():
    assert token_f1(Turn("?", "the right upper lobe"), "right lobe") == pytest.approx(0.8)
    assert token_f1(Turn("?", "no"), "no no no") == 0.5
    assert token_f1(Turn("?", "x", answers=("x", "dark red")), "red") == pytest.approx(2 / 3)


@given(st.lists(st.sampled_from(["red", "pink", "blue"]), min_size=4, max_size=12))
def test_many_answers_are_scored_with_each_left_out(answers):
    others = (answers[:n] + answers[n + 1 :] for n in range(len(answers)))
    expected = fmean(min(rest.count("red") / 3, 1) for rest in others)
    assert accuracy(Turn("?", "red", answers=tuple(answers)), "Red") == pytest.approx(expected)


def test_a_few_answers_are_alternatives():
    true = Turn("?", "UK", answers=("UK", "Britain"))
    assert (accuracy(true, "britain"), accuracy(true, "France")) == (1, 0)


def test_figures_by_kind_stand_beside_the_commonest_answers(shards):
    truths = {"closed": ["No", "no", "yes"], "open": ["left lung", "right lung"], None: ["yes"]}
    turns = [Turn("?", answer, kind=kind) for kind, answers in truths.items() for answer in answers]
    model = Scripted(lambda prompt: [Turn("?", "lung" if prompt.turn.kind == "open" else "yes")])
    metrics = evaluate(model, shards(model, [Dialog(str(n), (t,)) for n, t in enumerate(turns)]))
    assert metrics["accuracy_by_kind"] == {"closed": 1 / 3, "open": 0, "other": 1}
    assert metrics["token_f1_by_kind"]["open"] == 2 / 3
    assert metrics["majority_accuracy_by_kind"] == {"closed": 2 / 3, "open": 1 / 2, "other": 1}
    assert (metrics["accuracy"], metrics["majority_accuracy"]) == (2 / 6, 4 / 6)
