"""The RAA-Net paper for one round, one vector at a time, with no mask, padding or sharing."""

from functools import cache

import torch

from seesay.models.raanet.vocabulary import END, START


def lstm_step(lstm, x, h, c):
    gates = lstm.weight_ih_l0 @ x + lstm.bias_ih_l0 + lstm.weight_hh_l0 @ h + lstm.bias_hh_l0
    i, f, g, o = gates.chunk(4)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def tokens_of(model, text):
    return [model.vocabulary.words.index(word) for word in text.split()]


def last_state(model, lstm, text):
    h = c = torch.zeros(model.config.width)
    for token in tokens_of(model, text) or [END]:
        h, c = lstm_step(lstm, model.embedding.weight[token], h, c)
    return h


@cache
def stock_bert(folder):
    from transformers import AutoModel, AutoTokenizer

    return AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@cache
@torch.no_grad()
def bert_features(folder, text):
    bert, tokenizer = stock_bert(folder)
    return bert(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)


def sentence(model, kind, text):
    if model.config.bert:
        return getattr(model.encoder, f"{kind}_projection")(bert_features(model.config.bert, text))
    return last_state(model, getattr(model.encoder, f"{kind}_lstm"), text)


def guided(query, keys, values, scale):  # 1
    weights = torch.softmax(keys @ query / scale**0.5, 0)
    return weights @ values, weights


def co_attention(view, regions, other, qh):  # 2
    guide = view.from_other_view.weight @ other + view.from_text.weight @ qh
    mu = torch.stack([torch.tanh(guide + view.from_regions.weight @ x) for x in regions])
    return torch.softmax(mu @ view.relevance.weight[0], 0)


def textual_reference(model, dialog, t, seen):
    net, config = model.encoder, model.config
    q = sentence(model, "question", dialog.turns[t].question)
    if config.reads == "question":
        return q
    pairs = [f"{turn.question} {turn.answer}" for turn in dialog.turns[:t]]
    H = torch.stack([sentence(model, "history", text) for text in [dialog.caption, *pairs]])
    if config.round_embedding:
        H, q = H + net.round_embedding.weight[: t + 1], q + net.round_embedding.weight[t + 1]
    if not config.history_attention:  # w/o T-att
        seen["history"] = torch.ones(t + 1) / (t + 1)
        return torch.cat([q, H.mean(0)])

    text, size = net.textual, config.head_width
    qQ, HK, HV = text.query(q), text.key(H), text.value(H)  # 3
    heads = [slice(h * size, (h + 1) * size) for h in range(config.heads)]
    A, weights = zip(*(guided(qQ[h], HK[:, h], HV[:, h], size) for h in heads), strict=True)
    seen["history"] = sum(weights) / config.heads
    z = text.merge(torch.cat(A))  # 4
    if not config.history_average:  # w/o Avg(H)
        return torch.cat([q, z])
    z_hat = text.first_norm(z + H.mean(0))  # 5
    h = text.feed_forward[2](torch.relu(text.feed_forward[0].weight @ z_hat))
    return torch.cat([q, text.second_norm(h + z_hat)])  # 6


def tracked(model, tracker, V, grid, dialog, t):
    """Not in the paper: see `tracker.py`."""
    V = tracker.see(V)

    def scores_of(text, attended):
        words = model.embedding.weight[tokens_of(model, text) or [END]].sum(0)
        bias, *steps = 3 * tracker.steer(words)
        scores = []
        for k, region in enumerate(V):
            score = bias + tracker.query(words) @ tracker.key(region) / len(region) ** 0.5
            score = score + steps[0] * attended[k]
            if grid:
                row, column = divmod(k, grid[1])
                sources = (row, column + 1), (row, column - 1), (row + 1, column), (row - 1, column)
                for step, (r, c) in zip(steps[1:], sources, strict=True):
                    if 0 <= r < grid[0] and 0 <= c < grid[1]:
                        score = score + step * attended[r * grid[1] + c]
            scores.append(score)
        return torch.stack(scores), words

    attended = torch.zeros(len(V))
    for text in [dialog.caption, *(f"{turn.question} {turn.answer}" for turn in dialog.turns[:t])]:
        attended = scores_of(text, attended)[0].sigmoid()
    scores, words = scores_of(dialog.turns[t].question, attended)
    weights = torch.softmax(scores * (1 + 3 * tracker.sharpen(words)), 0)
    count = tracker.count.weight[:, 0] * (2 * scores.sigmoid().mean() - 1)
    return weights @ tracker.value(V) + count, weights


def joint_embedding(model, dialog, t, seen=None):
    """e_t. The weights of each attention go into `seen`."""
    net, config, seen = model.encoder, model.config, {} if seen is None else seen
    qh = textual_reference(model, dialog, t, seen)
    if config.reads != "all":
        return torch.tanh(net.fuse(qh))

    def fused(*cues):  # 12, 14
        e = net.fuse(torch.cat([qh, *(cue * f for cue in cues)]))
        if config.tracker:
            e = (e - e.mean()) / (e.var(correction=0) + 1e-5).sqrt()
        return torch.tanh(e)

    def first_stage(name, view, feature):
        rows = torch.tensor(dialog.features[feature]).float()
        V = view.project((rows - view.standardize.mean) / view.standardize.std)
        if not config.self_attention:  # w/o V-self-att
            return V, V.mean(0)
        if config.tracker:
            grid = model.features[feature].grid
            found, weights = tracked(model, view.tracker, V, grid, dialog, t)
        else:
            found, weights = guided(view.query(qh), view.key(V), view.value(V), 1)  # 7, 8, 9
        seen[f"{name} self-attention"] = weights
        return V, found

    f = torch.tanh(net.gate_value.weight @ qh) * torch.sigmoid(net.gate.weight @ qh)  # 13
    if config.local_features is None:  # w/o V_l
        _, Vg1 = first_stage("global", net.global_view, "grid")
        return fused(Vg1)
    Vl, Vl1 = first_stage("local", net.local_view, "patches")
    if config.global_features is None:  # w/o V_g
        return fused(Vl1)
    Vg, Vg1 = first_stage("global", net.global_view, "grid")
    if not config.cross_attention:  # w/o V-cross-att
        return fused(Vl1, Vg1)
    seen["local cross-attention"] = alpha_l = co_attention(net.local_view, Vl, Vg1, qh)  # 10
    seen["global cross-attention"] = alpha_g = co_attention(net.global_view, Vg, Vl1, qh)  # 11
    return fused(alpha_l @ Vl, alpha_g @ Vg)


def score(model, e, answer):
    if model.config.decoder == "discriminative":
        return e @ last_state(model, model.answer_lstm, answer)
    h, c, total = e, e, 0
    words = tokens_of(model, answer)
    for given, wanted in zip([START, *words], [*words, END], strict=True):
        h, c = lstm_step(model.answer_lstm, model.embedding.weight[given], h, c)
        total = total + model.head(h).log_softmax(0)[wanted]
    return total


def loss(model, dialog, t):
    """The round's loss, and how many targets it counts as."""
    turn, config = dialog.turns[t], model.config
    if config.objective == "relevance" and not turn.relevance:
        return 0, 0
    e = joint_embedding(model, dialog, t)
    if config.objective == "answer" and config.decoder == "generative":  # maximum likelihood
        return -score(model, e, turn.answer), len(turn.answer.split()) + 1
    scores = torch.stack([score(model, e, option) for option in turn.options])
    if config.objective == "relevance":
        return -torch.tensor(turn.relevance) @ scores.log_softmax(0) / sum(turn.relevance), 1
    wrong = [s for n, s in enumerate(scores) if n != turn.answer_index]
    return torch.log(1 + sum(torch.exp(s - scores[turn.answer_index]) for s in wrong)), 1  # N-pair
