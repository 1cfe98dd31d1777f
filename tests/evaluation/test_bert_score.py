"""BERTScore on roberta-base, against its authors' package."""

from statistics import fmean, pstdev

import bert_score
import pytest
from nltk.tokenize import word_tokenize
from pytest import approx
from transformers import AutoTokenizer

from seesay.dialog import Turn
from seesay.errors import SeesayError
from seesay.evaluation import BertScore, evaluate
from seesay.tasks.comet.bert_score import LAYERS
from tests.evaluation.scripted import Scripted, generated_albums

MODEL = "FacebookAI/roberta-base"
REPLIES = ["Here's Zoë, at the Lake!", "No", "It was taken </s> at Home.", "I have shared it."]


@pytest.fixture
def official(monkeypatch):
    """The package asks for a space before the first word in a way that transformers 5 ignores."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, add_prefix_space=True)
    monkeypatch.setattr(bert_score.scorer, "get_tokenizer", lambda *_: tokenizer)
    scorer = bert_score.BERTScorer(MODEL, bert_score.utils.model2layers["roberta-base"])

    def f1(true, predicted):
        sides = (
            [" ".join(word_tokenize(text.lower(), preserve_line=True))]
            for text in (predicted, true)
        )
        return scorer.score(*sides)[2].item()

    return f1


def test_evaluate_and_score_give_the_official_figure(
    official, seesay, shards, tmp_path, monkeypatch
):
    monkeypatch.setattr("seesay.tasks.comet.bert_score.BATCH_PAIRS", 5)
    dialogs, content = generated_albums(1)
    (tmp_path / "dialogs.json").write_bytes(content)
    replies = [*REPLIES, "", ""]
    model = Scripted(lambda prompt: [Turn("?", replies[prompt.round])], protocol="joint")
    files = {name: tmp_path / f"{name}.json" for name in ("dst", "responses")}
    url = shards(model, dialogs, "comet")
    metrics = evaluate(model, url, candidates=0, bert_score=BertScore(MODEL), **files)

    pairs = [pair for d in dialogs for pair in zip(d.turns, replies, strict=False)]
    scores = [official(turn.answer, reply) if reply else 0 for turn, reply in pairs]
    assert 0 in scores and len(set(scores)) > 5
    assert metrics["bert_score"] == approx(fmean(scores), abs=1e-5)
    assert metrics["bert_score_err"] == approx(pstdev(scores) / len(scores) ** 0.5, abs=1e-5)
    low, high = metrics["intervals"]["bert_score"]
    assert low < metrics["bert_score"] < high

    options = [f"--{name}={tmp_path / name}.json" for name in ("dialogs", *files)]
    scored, _ = seesay("score", "comet", *options, "--bert-score", MODEL)
    assert scored["bert_score"] == metrics["bert_score"]
    assert "give --responses" in seesay("score", "comet", *options[:2], "--bert-score")[1]


def test_the_layers_and_the_default_model_are_the_authors():
    assert LAYERS.items() <= bert_score.utils.model2layers.items()
    assert BertScore().model.endswith("/" + bert_score.utils.lang2model["en"])


def test_a_layer_that_the_model_lacks_is_not_made_up():
    with pytest.raises(SeesayError, match="it has only 12 layers"):
        BertScore(MODEL, layer=13).f1(["a"], ["b"])
