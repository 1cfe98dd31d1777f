import gzip
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from seesay.dialog import Album, Dialog, Memory, Prompt, Turn
from seesay.errors import SeesayError
from seesay.models.folder import load_model, save_model
from seesay.models.raanet import RaaNetConfig
from seesay.models.raanet.lstm import Forest, PrefixLstm
from seesay.models.raanet.vocabulary import END, START, UNKNOWN, Vocabulary
from seesay.shards import ShardSet
from seesay.training.start import check_dialogs
from tests.models import raanet_equations as equations
from tests.models.helpers import loss_of, prefill
from tests.toy_corpus import ToyCorpus, tiny_bert, tiny_raanet
from tests.training.runs import write_shards

CORPUS = ToyCorpus()
PROMPTS = [Prompt(dialog, t) for dialog in CORPUS.dialogs for t in range(len(dialog.turns))]


def log_likelihood(model, prompt, answer):
    return equations.score(model, equations.joint_embedding(model, *prompt[:2]), answer)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=9))
def test_the_prefix_lstm_is_pytorchs_and_reads_each_prefix_once(sentences):
    torch.manual_seed(0)
    ours, stock, embedding = PrefixLstm(3, 4), nn.LSTM(3, 4), nn.Embedding(3, 3)
    stock.load_state_dict(ours.state_dict())
    expected = torch.stack([stock(embedding(torch.tensor(s)))[0][-1] for s in sentences])
    forest = Forest.of(sentences)
    torch.testing.assert_close(ours.read(forest, embedding), expected)
    assert len(forest.words) == len({tuple(s[: n + 1]) for s in sentences for n in range(len(s))})


@torch.no_grad()
def test_cache_slots_are_independent_and_reusable():
    model = tiny_raanet(CORPUS)
    cache = model.new_cache(slots=3, max_tokens=8)
    (red,) = equations.tokens_of(model, "red")
    cache.insert([2, 0], prefill(model, PROMPTS[:2]))
    first = model.decode(cache, [0, 2], [START, START]).log_softmax(-1)
    cache.insert([0], prefill(model, PROMPTS[5:6]))
    second = model.decode(cache, [2, 0], [red, START]).log_softmax(-1)
    expected = log_likelihood(model, PROMPTS[0], "red")
    torch.testing.assert_close(first[1, red] + second[0, END], expected)
    torch.testing.assert_close(second[1, END], log_likelihood(model, PROMPTS[5], ""))


@torch.no_grad()
def test_slots_are_reordered_all_at_once():
    model = tiny_raanet(CORPUS)
    moved, plain = (model.new_cache(slots=3, max_tokens=8) for _ in range(2))
    moved.insert([0, 1], prefill(model, PROMPTS[:2]))
    model.decode(moved, [0, 1], [3, 4])
    moved.reorder([1, 0, 0], [0, 1, 2])
    plain.insert([0, 1, 2], prefill(model, [PROMPTS[1], PROMPTS[0], PROMPTS[0]]))
    model.decode(plain, [0, 1, 2], [4, 3, 3])
    torch.testing.assert_close(
        model.decode(moved, [0, 1, 2], [5, 6, 7]), model.decode(plain, [0, 1, 2], [5, 6, 7])
    )


@pytest.mark.parametrize(
    ("reads", "heeded", "words"),
    [("all", "picture caption history", 9), ("text", "caption history", 9), ("question", "", 3)],
)
def test_a_model_heeds_what_it_reads_and_nothing_else(reads, heeded, words):
    model = tiny_raanet(CORPUS, reads=reads)
    turns = (Turn("what is it", "red"), Turn("how many ?"))
    dialog = replace(CORPUS.dialogs[0], caption="two left", turns=turns)
    changes = {
        "picture": {"features": CORPUS.dialogs[1].features if model.features else {}},
        "caption": {"caption": "blue"},
        "history": {"turns": (Turn("what is it", "blue"), turns[1])},
    }
    before = prefill(model, [Prompt(dialog, 1)])
    after = {name: prefill(model, [Prompt(replace(dialog, **c), 1)]) for name, c in changes.items()}
    assert [name for name in after if not torch.allclose(after[name], before)] == heeded.split()
    assert model.tokenize([Prompt(dialog, 1)])[0].length == words


def test_training_cuts_caption_questions_and_answers_to_their_own_lengths():
    def loss(caption, question, answer, **lengths):
        turns = (Turn(question, answer), Turn(question, "red"))
        model = tiny_raanet(CORPUS, **lengths)
        return loss_of(model, [replace(CORPUS.dialogs[0], caption=caption, turns=turns)])

    lengths = {"caption_words": 3, "question_words": 2, "answer_words": 1}
    cut = loss("two of it left", "how many ?", "red blue", **lengths)
    assert cut == loss("two of it", "how many", "red two", **lengths)
    assert cut != loss("two of", "how many", "red two", **lengths)


def test_unanswered_turns_are_not_trained_on():
    model, dialog = tiny_raanet(CORPUS), CORPUS.dialogs[0]
    longer = replace(dialog, turns=(*dialog.turns, Turn("what is it ?")))
    torch.testing.assert_close(loss_of(model, [longer]), loss_of(model, [dialog]))


def test_no_dropout_means_none_in_the_fusion_either():
    model = tiny_raanet(CORPUS, dropout=0.0).train()
    assert loss_of(model, CORPUS.dialogs) == loss_of(model, CORPUS.dialogs)
    model = tiny_raanet(CORPUS, dropout=1e-9).train()
    assert loss_of(model, CORPUS.dialogs) != loss_of(model, CORPUS.dialogs)


def test_vocabulary_keeps_frequent_words_and_user_text_stays_text():
    split = Vocabulary.split
    dialogs = [Dialog("d", (Turn("Is it Zoë's cat?", "yes, <end>"),) * 2, caption="a cat")]
    vocabulary = Vocabulary.fit(dialogs, min_count=2)
    assert vocabulary.encode(split("a")) == [UNKNOWN]
    assert END not in vocabulary.encode(split("<end>"))
    assert vocabulary.encode(split("Zoe\u0308's CAT")) == vocabulary.encode(("zoë's", "cat"))


def test_bad_settings_are_named():
    with pytest.raises(SeesayError, match=r"'regions'.*patches, grid.*local_features"):
        tiny_raanet(CORPUS, local_features="regions")
    with pytest.raises(ValueError, match="heads must be at least 1"):
        RaaNetConfig(heads=0)
    with pytest.raises(ValueError, match="reads=text"):
        RaaNetConfig(local_features=None, global_features=None)
    with pytest.raises(ValueError, match="reads=question"):
        RaaNetConfig(history_attention=False, history_average=False)


def test_the_discriminative_decoder_generates_nothing_and_needs_options(tmp_path):
    corpus = ToyCorpus(options=True)
    model = tiny_raanet(corpus, decoder="discriminative")
    assert not model.generates
    with pytest.raises(SeesayError, match=r"model\.decoder=generative"):
        model.new_cache(slots=1, max_tokens=8)
    with pytest.raises(SeesayError, match="dialog 0, turn 1 has no options"):
        loss_of(model, CORPUS.dialogs)
    corpus.dialogs[4] = CORPUS.dialogs[4]
    shards = ShardSet(write_shards(tmp_path, corpus))
    with pytest.raises(SeesayError, match="dialog 4, turn 1 has no options"):
        check_dialogs(model, shards)  # before the first step, not at its batch


def test_albums_are_refused():
    corpus = ToyCorpus()
    corpus.dialogs[0] = replace(corpus.dialogs[0], album=Album("a", (Memory(1),)), features={})
    corpus.features = {}
    with pytest.raises(SeesayError, match=r"album.*crossmod"):
        tiny_raanet(corpus)
    with pytest.raises(SeesayError, match=r"album.*crossmod"):
        prefill(tiny_raanet(CORPUS), [Prompt(corpus.dialogs[0], 0)])


GLOVE = b"the 9 9 9\nRed 8 8 8\nred 0.01 -0.02 3e-2\n? ? ? 7 7 7\nBlue .04 0 -.01\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", GLOVE),
        ("[windows].txt", b"\xef\xbb\xbf" + GLOVE[20:].replace(b"\n", b" \r\n\r\n")),
        ("word2vec.vec", b"5 3\n" + GLOVE + "\u00a0 6 6 6".encode()),
        ("tabs.txt.gz", gzip.compress(GLOVE.replace(b" ", b"\t"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_glove_starts_the_embedding_and_is_not_needed_again(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    save_model(tiny_raanet(CORPUS, glove=str(tmp_path / name), word_width=3), tmp_path / "model")
    (tmp_path / name).unlink()
    model = load_model(tmp_path / "model", "cpu")
    table = model.embedding.weight
    expected = torch.tensor([[0.01, -0.02, 0.03], [0.04, 0, -0.01]])
    torch.testing.assert_close(table[equations.tokens_of(model, "red blue")], expected)
    assert table.requires_grad and 0.01 < table.std() < 0.05  # the others are at GloVe's scale


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "none of the training data's words"),
        (b"the 1 2 3 4\nred 1 2 3 4\n", "line 1 has 4 values.*word_width is 3"),
        (GLOVE + b"cut 0.5", "line 6 has 1 values"),
        (b"the 1 2 3\nred 1,5 2 3", "line 2: .*1,5"),
        (b"red 1 nan 3", "line 1: .*NaN"),
    ],
)
def test_a_bad_glove_file_is_named_with_its_line(tmp_path, content, message):
    if content is not None:
        (tmp_path / "glove.txt").write_bytes(content)
    with pytest.raises(SeesayError, match=rf"glove\.txt.*{message}"):
        tiny_raanet(CORPUS, glove=str(tmp_path / "glove.txt"), word_width=3)


def test_bert_lies_in_the_model_folder_and_takes_any_text_as_text(tmp_path):
    model = tiny_raanet(CORPUS, bert=tiny_bert(tmp_path / "bert"))
    save_model(model, tmp_path / "model")
    shutil.rmtree(tmp_path / "bert")
    loaded = load_model(tmp_path / "model", "cpu")
    prompt = Prompt(replace(CORPUS.dialogs[1], caption="colour " * 40), 1)  # more than BERT takes
    torch.testing.assert_close(prefill(loaded, [prompt]), prefill(model, [prompt]))
    bert = loaded.encoder.bert
    tokens = bert.pack([Vocabulary.split("red [SEP] blue")])[0][0]
    assert tokens.count(bert.tokenizer.token_to_id("[SEP]")) == 1
    with pytest.raises(SeesayError, match="not a BERT"):
        tiny_raanet(CORPUS, bert=str(tmp_path / "model"))
