"""Both models read a text whole, in any script, and write it back as it was trained."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.models import TINY_BLOCKS
from seesay.dialog import Dialog, Prompt, Turn
from seesay.errors import SeesayError
from seesay.inference.generation import generate
from seesay.inference.ranking import rank
from seesay.models.crossmod import FlanT5
from seesay.models.folder import load_model, save_model
from seesay.models.raanet.vocabulary import Vocabulary
from seesay.shards import ShardSet
from seesay.training.objectives import objective_for
from seesay.training.start import check_dialogs
from tests.models.helpers import examples, train
from tests.toy_corpus import ToyCorpus, tiny_bert, tiny_raanet
from tests.training.runs import write_shards

ANSWERS = [
    "3.5 kg",
    'A CT scan (5 m²), "left" [side]',
    "这是一只猫，很可爱。",
    "यह एक छोटी काली बिल्ली है",
    "one\ntwo 👩‍🔬",
]
CHINESE = "这是什么颜色？", "那里有几只猫？"
CAPS = {
    "raanet": {"question_words": 20, "answer_words": 20},
    "crossmod": {"max_sentence_tokens": 20},
}


def corpus_of(*turns):
    corpus = ToyCorpus(len(turns))
    corpus.dialogs = [replace(d, turns=(t,)) for d, t in zip(corpus.dialogs, turns, strict=True)]
    return corpus


@pytest.fixture(params=["raanet", "crossmod"])
def kind(request):
    return request.param


@pytest.fixture
def create(kind, tiny_t5):
    def create(corpus, **settings):
        torch.manual_seed(0)
        if kind == "raanet":
            return tiny_raanet(corpus, **settings)
        config = replace(TINY_BLOCKS, t5=tiny_t5, feature="grid", **settings)
        return FlanT5.create(config, corpus).eval()

    return create


def targets(model, dialogs):
    """The tokens that the model is trained to write."""
    candidates = model.collate(examples(model, dialogs)).candidates
    return (candidates.targets[1] if isinstance(model, FlanT5) else candidates.outputs).tolist()


def scores(model, question, options, caption=""):
    dialog = replace(ToyCorpus(1).dialogs[0], turns=(Turn(question),), caption=caption)
    return rank(model, [Prompt(dialog, 0)], [options])[0]


def test_answering_reads_past_the_caps_of_training(create, kind):
    model, opening = create(ToyCorpus(), **CAPS[kind]), "what is it ? " * 80
    red, blue = f"{opening}red", f"{opening}blue"
    assert scores(model, red, ["two"]) != scores(model, blue, ["two"])
    assert scores(model, "?", ["two"], caption=red) != scores(model, "?", ["two"], caption=blue)
    assert len(set(scores(model, "?", [red, blue]))) == 2


def test_a_text_past_the_limit_is_refused_with_the_limit(create, tmp_path):
    model, long = create(ToyCorpus()), "red " * 2049
    for question, option in (long, "two"), ("?", long):
        with pytest.raises(SeesayError, match="2,049 tokens, and the limit is 2,048"):
            scores(model, question, [option])
    with pytest.raises(SeesayError, match=r"dialog 0: .*the limit is 2,048"):
        check_dialogs(model, ShardSet(write_shards(tmp_path, corpus_of(Turn("?", long)))))


def test_a_long_answer_is_learnt_whole_or_without_an_end(create, kind, tmp_path, capsys):
    corpus = corpus_of(Turn("what is it", "red blue " * 210), Turn("what is it", "red"))
    shards = ShardSet(write_shards(tmp_path / "shards", corpus))

    def learnt(model):
        check_dialogs(model, shards)
        batch = objective_for(model).collate(corpus.dialogs)
        return batch.targets, targets(model, corpus.dialogs).count(model.end_token)

    assert learnt(create(corpus, **CAPS[kind])) == (20 + 2, 1)
    assert "cut 1 answer(s) at 20 tokens" in capsys.readouterr().err
    model = create(corpus)
    assert learnt(model) == (421 + 2, 2)
    assert not capsys.readouterr().err
    save_model(model, tmp_path / "model")
    assert load_model(tmp_path / "model").longest_answer == 420


def test_a_model_writes_as_long_an_answer_as_it_has_learnt():
    model = tiny_raanet(corpus := ToyCorpus())
    with torch.no_grad():
        model.head.bias[model.vocabulary.words.index("red")] = 1e9
    model.longest_answer = 420
    [turn] = generate(model, [Prompt(corpus.dialogs[0], 0)])
    assert len(turn.answer.split()) == 421


def test_every_script_comes_back_as_it_was_trained(create, tmp_path):
    corpus = corpus_of(*(Turn("what?", answer) for answer in ANSWERS))
    save_model(create(corpus), tmp_path / "model")
    model = load_model(tmp_path / "model", "cpu")
    for dialog, answer in zip(corpus.dialogs, ANSWERS, strict=True):
        assert model.detokenize(Prompt(dialog, 0), targets(model, [dialog])[:-1]).answer == answer
        assert model.unknown_words(answer) == []


@given(st.text(min_size=1, max_size=30))
def test_raanet_spells_any_answer_exactly(answer):
    vocabulary = Vocabulary.fit([Dialog("", (Turn("?", answer),))], min_count=1)
    assert vocabulary.decode(vocabulary.spell(answer)) == answer.strip()


def test_raanet_finds_the_words_of_other_scripts():
    assert len(Vocabulary.split(ANSWERS[3])) == 6
    assert Vocabulary.split("两只cat。") == ("两", "只", "cat", "。")


def test_an_option_in_another_spelling_is_scored_as_the_one_that_was_learnt():
    model = tiny_raanet(corpus_of(Turn("red?", "Red"), Turn("blue?", "Blue")))
    assert len(set(scores(model, "?", ["Red", "red", "RED"]))) == 1


def test_other_scripts_are_told_apart_once_trained_on_and_named_otherwise(create):
    trained = create(corpus_of(*(Turn(question, "red") for question in CHINESE)))
    assert scores(trained, CHINESE[0], ["red"]) != scores(trained, CHINESE[1], ["red"])
    assert "".join(create(ToyCorpus()).unknown_words("is it 红色 ?")) == "红色"


def test_bert_learns_the_words_that_it_lacks_and_reads_past_its_window(tmp_path):
    questions = *CHINESE, "कुल", "कल"
    corpus = corpus_of(*map(Turn, questions, ["red", "blue", "two", "left"]))
    for number, dialog in enumerate(corpus.dialogs):  # only the question differs
        corpus.dialogs[number] = replace(corpus.dialogs[0], turns=dialog.turns)
    model = tiny_raanet(corpus, bert=tiny_bert(tmp_path / "bert"), dropout=0, width=32)
    list(train(model, corpus.dialogs, [0.01] * 200))
    save_model(model, tmp_path / "model")
    model = load_model(tmp_path / "model", "cpu")
    turns = generate(model, [Prompt(dialog, 0) for dialog in corpus.dialogs])
    assert [turn.answer for turn in turns] == ["red", "blue", "two", "left"]
    assert model.unknown_words("what colour 狗") == ["狗"]
    opening = "what is it " * 30
    assert scores(model, f"{opening}red", ["two"]) != scores(model, f"{opening}blue", ["two"])


def test_training_runs_the_frozen_bert_on_a_sentence_once(tmp_path):
    model = tiny_raanet(corpus := ToyCorpus(), bert=tiny_bert(tmp_path / "bert"))
    batch, rows = model.collate(examples(model, corpus.dialogs)), []
    with torch.no_grad():
        expected = model(batch)
    model.encoder.bert.network.register_forward_hook(
        lambda _, given, __: rows.append(len(given[0]))
    )
    torch.testing.assert_close([model(batch), model(batch)], [expected] * 2)
    assert min(rows[:2]) > 5 and rows[2:] == [1, 1]
