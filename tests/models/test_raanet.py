from dataclasses import replace

import pytest
import torch

from seesay.dialog import Dialog, Prompt, Turn
from seesay.errors import SeesayError
from seesay.models.raanet import RaaNetConfig
from seesay.models.raanet.vocabulary import END, START, UNKNOWN, Vocabulary
from tests.toy_corpus import ToyCorpus, tiny_raanet

CORPUS = ToyCorpus()
PROMPTS = [Prompt(dialog, t) for dialog in CORPUS.dialogs for t in range(len(dialog.turns))]


def lstm_step(lstm, x, h, c):
    gates = lstm.weight_ih_l0 @ x + lstm.bias_ih_l0 + lstm.weight_hh_l0 @ h + lstm.bias_hh_l0
    i, f, g, o = gates.chunk(4)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def tokens_of(model, text):
    return [model.vocabulary.words.index(word) for word in text.split()]


def literal_joint_embedding(model, dialog, t):
    """The paper's equations for one round, one vector at a time, with no mask or padding."""
    net, config = model.encoder, model.config

    def sentence(lstm, text):
        h = c = torch.zeros(config.width)
        for token in tokens_of(model, text) or [END]:
            h, c = lstm_step(lstm, model.embedding.weight[token], h, c)
        return h

    def guided(query, keys, values, scale):  # 1
        return torch.softmax(keys @ query / scale**0.5, 0) @ values

    def co_attention(view, regions, other, qh):  # 2
        guide = view.from_other_view.weight @ other + view.from_text.weight @ qh
        mu = torch.stack([torch.tanh(guide + view.from_regions.weight @ x) for x in regions])
        return torch.softmax(mu @ view.relevance.weight[0], 0)

    def regions_of(view, name):
        rows = torch.tensor(dialog.features[name]).float()
        return view.project((rows - view.standardize.mean) / view.standardize.std)

    pairs = [f"{turn.question} {turn.answer}" for turn in dialog.turns[:t]]
    q = sentence(net.question_lstm, dialog.turns[t].question)
    H = torch.stack([sentence(net.history_lstm, text) for text in [dialog.caption, *pairs]])
    if config.round_embedding:
        H, q = H + net.round_embedding.weight[: t + 1], q + net.round_embedding.weight[t + 1]

    text = net.textual
    qQ, HK, HV = text.query(q), text.key(H), text.value(H)  # 3
    size = config.head_width
    heads = [slice(h * size, (h + 1) * size) for h in range(config.heads)]
    z = text.merge(torch.cat([guided(qQ[h], HK[:, h], HV[:, h], size) for h in heads]))  # 4
    z_hat = text.first_norm(z + H.mean(0))  # 5
    h = text.feed_forward[2](torch.relu(text.feed_forward[0].weight @ z_hat))
    qh = torch.cat([q, text.second_norm(h + z_hat)])  # 6

    local, whole = net.local_view, net.global_view
    Vl, Vg = regions_of(local, "patches"), regions_of(whole, "grid")
    Vl1 = guided(local.query(qh), local.key(Vl), local.value(Vl), 1)  # 7, 8
    Vg1 = guided(whole.query(qh), whole.key(Vg), whole.value(Vg), 1)  # 7, 9
    Vl2 = co_attention(local, Vl, Vg1, qh) @ Vl  # 10
    Vg2 = co_attention(whole, Vg, Vl1, qh) @ Vg  # 11
    f = torch.tanh(net.gate_value.weight @ qh) * torch.sigmoid(net.gate.weight @ qh)  # 13
    return torch.tanh(net.fuse(torch.cat([qh, Vl2 * f, Vg2 * f])))  # 12, 14


def literal_log_likelihood(model, dialog, t, answer):
    h = c = literal_joint_embedding(model, dialog, t)
    total = 0
    words = tokens_of(model, answer)
    for given, wanted in zip([START, *words], [*words, END], strict=True):
        h, c = lstm_step(model.answer_lstm, model.embedding.weight[given], h, c)
        total = total + model.head(h).log_softmax(0)[wanted]
    return total


@pytest.mark.parametrize("round_embedding", [False, True])
def test_all_rounds_at_once_follow_the_equations(round_embedding):
    model = tiny_raanet(CORPUS, round_embedding=round_embedding)
    prompts = PROMPTS[::-3] + PROMPTS[::2]  # out of order, interleaved, some twice
    expected = torch.stack([literal_joint_embedding(model, *prompt[:2]) for prompt in prompts])
    torch.testing.assert_close(model.encode(prompts), expected)


def test_loss_and_gradients_are_those_of_the_equations():
    model = tiny_raanet(CORPUS, round_embedding=True)
    batch = model.collate(CORPUS.dialogs)
    loss = model(batch)
    expected = -sum(literal_log_likelihood(model, d, t, d.turns[t].answer) for d, t in PROMPTS)
    torch.testing.assert_close(loss, expected)
    assert batch.targets == sum(len(d.turns[t].answer.split()) + 1 for d, t in PROMPTS)
    parameters = list(model.parameters())  # `grad` fails if one takes no part
    torch.testing.assert_close(
        torch.autograd.grad(loss, parameters), torch.autograd.grad(expected, parameters)
    )


def test_scores_are_log_likelihoods():
    model = tiny_raanet(CORPUS)
    options = [["red", "two blue left", ""], ["it is red"]]
    scores = model.score(model.encode(PROMPTS[3:5]), options)
    for prompt, texts, found in zip(PROMPTS[3:5], options, scores, strict=True):
        expected = torch.stack([literal_log_likelihood(model, *prompt, text) for text in texts])
        torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_decoder_slots_are_independent_and_reusable():
    model = tiny_raanet(CORPUS)
    decoder = model.decoder(slots=3, max_tokens=8)
    (red,) = tokens_of(model, "red")
    decoder.start([2, 0], model.encode(PROMPTS[:2]))
    first = decoder.step([0, 2], [START, START]).log_softmax(-1)
    decoder.start([0], model.encode(PROMPTS[5:6]))
    second = decoder.step([2, 0], [red, START]).log_softmax(-1)
    expected = literal_log_likelihood(model, *PROMPTS[0], "red")
    torch.testing.assert_close(first[1, red] + second[0, END], expected)
    torch.testing.assert_close(second[1, END], literal_log_likelihood(model, *PROMPTS[5], ""))


@pytest.mark.parametrize("t", range(4))
def test_a_round_sees_earlier_answers_but_not_its_own_or_later_rounds(t):
    model, dialog = tiny_raanet(CORPUS), CORPUS.dialogs[3]
    later = [Turn("how many ?", "two two two two")] * (len(dialog.turns) - t - 1)
    turns = (*dialog.turns[:t], Turn(dialog.turns[t].question, "of of of of"), *later)
    before, after = (
        model.encode([Prompt(d, number) for number in range(len(turns))])
        for d in (dialog, replace(dialog, turns=turns))
    )
    torch.testing.assert_close(after[: t + 1], before[: t + 1])
    assert not torch.allclose(after[t + 1], before[t + 1], atol=1e-3)


def test_unanswered_turns_are_not_trained_on():
    model, dialog = tiny_raanet(CORPUS), CORPUS.dialogs[0]
    longer = replace(dialog, turns=(*dialog.turns, Turn("what is it ?")))
    torch.testing.assert_close(model(model.collate([longer])), model(model.collate([dialog])))


def test_no_dropout_means_none_in_the_fusion_either():
    model = tiny_raanet(CORPUS, dropout=0.0).train()
    batch = model.collate(CORPUS.dialogs)
    assert model(batch) == model(batch)
    model = tiny_raanet(CORPUS, dropout=1e-9).train()
    assert model(batch) != model(batch)


def test_vocabulary_keeps_frequent_words_and_user_text_stays_text():
    dialogs = [Dialog("d", (Turn("Is it Zoë's cat?", "yes, <end>"),) * 2, caption="a cat")]
    vocabulary = Vocabulary.fit(dialogs, min_count=2)
    assert vocabulary.encode("a", 9) == (UNKNOWN,)
    assert END not in vocabulary.encode("<end>", 9)
    assert vocabulary.decode(vocabulary.encode("Yes, it is zoë's CAT", 5)) == "yes, it is zoë's"


def test_bad_settings_are_named():
    with pytest.raises(SeesayError, match=r"'regions'.*patches, grid"):
        tiny_raanet(CORPUS, local_features="regions")
    with pytest.raises(ValueError, match="heads must be at least 1"):
        RaaNetConfig(heads=0)
