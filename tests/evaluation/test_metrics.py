"""Each metric against a worked example, or a library that shares no code with it."""

import json
import re
from math import log2

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.tokenize import word_tokenize
from nltk.translate.bleu_score import SmoothingFunction
from nltk.translate.bleu_score import sentence_bleu as nltk_bleu
from pytest import approx

from seesay.dialog import Dialog, Turn
from seesay.tasks.comet.bleu import sentence_bleu, words
from seesay.tasks.metrics import Metrics, Predictions, rank_metrics, ranks_from_scores
from seesay.tasks.mnist_dialog import DetailedMetrics
from seesay.tasks.ratios import Ratio, Ratios


def turn(count, answer_index=None, relevance=()):
    options = tuple(map(str, range(count)))
    return Turn("?", options=options, answer_index=answer_index, relevance=relevance)


def test_ranks_are_by_option_and_not_a_sorted_list_of_options():
    assert ranks_from_scores(turn(4, 0), [0.2, 0.1, 0.9, 0.5]) == [3, 4, 1, 2]


def test_a_worked_example_of_every_rank_metric():
    metrics = rank_metrics(turn(6, 2, (0, 1, 0, 0.5, 0, 0.2)), [1, 3, 5, 2, 6, 4])
    ndcg = (0 + 0.5 / log2(3) + 1 / 2) / (1 + 0.5 / log2(3) + 0.2 / 2)
    assert metrics == approx({"r@1": 0, "r@5": 1, "r@10": 1, "mean": 5, "mrr": 0.2, "ndcg": ndcg})


def test_a_round_with_nothing_relevant_has_no_ndcg():
    assert "ndcg" not in rank_metrics(turn(2, 0, (0, 0)), [1, 2])


@given(st.lists(st.sampled_from([-np.inf, -1.0, 0.0, 2.5]), min_size=1), st.data())
def test_the_true_answer_is_behind_all_that_score_as_high(scores, data):
    index = data.draw(st.integers(0, len(scores) - 1))
    ranks = ranks_from_scores(turn(len(scores), index), scores)
    assert sorted(ranks) == list(range(1, len(scores) + 1))
    assert ranks[index] == sum(score >= scores[index] for score in scores)


def test_ties_do_not_favour_relevant_options():
    judged = turn(5, 0, (1, 0.5, 0, 0, 0))
    assert rank_metrics(judged, ranks_from_scores(judged, [7] * 5))["ndcg"] == 0


def test_means_weigh_turns_and_intervals_draw_whole_dialogs():
    means = Ratios()
    for dialog in range(400):
        for _ in range(10):
            means.add(str(dialog), {"alike": dialog % 2})
    means.add("0", {"uneven": 1})
    for _ in range(3):
        means.add("1", {"uneven": 0})
    assert means.metrics() == {"alike": 0.5, "uneven": 0.25}
    error = 1.96 * 0.5 / 400**0.5  # as wide as for 400 turns, not for 4,000
    assert means.intervals()["alike"] == approx([0.5 - error, 0.5 + error], abs=0.007)
    assert means.intervals() == means.intervals()


def test_the_interval_of_a_ratio_holds_the_truth_in_about_95_of_100_samples():
    random, held = np.random.default_rng(0), 0
    for _ in range(100):
        ratios = Ratios()
        for dialog, items in enumerate(random.integers(0, 6, 100)):  # some have nothing to count
            ratios.add(str(dialog), {"f1": Ratio(random.binomial(items, 0.7), items)})
        low, high = ratios.intervals()["f1"]
        assert high - low == approx(2 * 1.96 * (0.7 * 0.3 / 250) ** 0.5, rel=0.35)
        held += low < 0.7 < high
    assert held >= 88


def test_accuracy_by_kind_and_round():
    first = Dialog("1", (Turn("?", "two", kind="count"), Turn("?", "red", kind="attribute")))
    second = Dialog("2", (Turn("?", "one", kind="count"), *[Turn("?")] * 8, Turn("?", "7")))
    results = [
        (first, Predictions({0: Turn("?", " Two\n"), 1: Turn("?", "blue")}, {})),
        (second, Predictions({0: Turn("?", None), 9: Turn("?", "7")}, {})),
    ]
    assert Metrics().written(second) == [0, 9]
    assert Metrics().score(results) == {"accuracy": 0.5, "intervals": {"accuracy": [0.5, 0.5]}}
    detailed = DetailedMetrics().score(results)
    assert detailed["accuracy_by_kind"] == {"attribute": 0, "count": 0.5, "other": 1}
    assert list(detailed["accuracy_by_round"].items()) == [("1", 0.5), ("2", 0), ("10", 1)]


@given(st.lists(st.sampled_from("abc"), max_size=12), st.lists(st.sampled_from("abd"), max_size=12))
def test_sentence_bleu_is_nltks(true, predicted):
    expected = nltk_bleu([true], predicted, smoothing_function=SmoothingFunction().method7)
    assert sentence_bleu(true, predicted) == approx(expected)


@pytest.mark.parametrize(
    "sentence",
    [
        "",
        "I can't, and cannot, find Zoë's \"beach day\" (2021-04-10, 10:30).",
        "They're gonna tag it 'eating out' -- or \"home.\"",
        "Wait... the kids' party cost $1,200.50; 5% more?!",
        "It’s “here” at 5 p.m.",
    ],
)
def test_the_words_of_a_sentence_are_nltks(sentence):
    assert words(sentence) == word_tokenize(sentence.lower(), preserve_line=True)


def test_the_words_of_real_sentences_are_nltks(shared_data):
    file = json.loads((shared_data / "comet" / "mem_dials_test_rebuilt.json").read_bytes())
    replies = [t["system_transcript"] for d in file["dialogue_data"] for t in d["dialogue"]]
    sentences = {part for reply in replies for part in re.split(r"(?<=[.!?])\s", reply.lower())}
    assert len(sentences) > 1000
    assert [s for s in sentences if words(s) != word_tokenize(s, preserve_line=True)] == []


def test_only_a_full_stop_that_ends_a_sentence_is_a_word():
    found = words("Ok. Dr. Lee took it in 2020. It is here. Shared in 2021.")
    assert " ".join(found) == "ok. dr. lee took it in 2020. it is here . shared in 2021 ."
