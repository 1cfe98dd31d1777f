"""The packed model against the same weights on padded, stock transformers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.models import every_turn
from seesay.dialog import Prompt, Turn
from seesay.inference.ranking import rank
from seesay.models import layers
from seesay.models.crossmod import CrossModConfig
from seesay.models.crossmod.blocks import Block
from seesay.models.t5.pretrained import _renamed
from seesay.training.objectives import objective_for
from seesay_kernels import adjacency_attention

close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def scores(model, prompts, options=("w1", "w2 w3")):
    return torch.tensor(rank(model, prompts, [options] * len(prompts)))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_loss_and_every_gradient_match_transformers(twins, backend, monkeypatch):
    chosen = partial(adjacency_attention, backend=backend)
    monkeypatch.setattr(layers, "adjacency_attention", chosen)
    ours, stock, dialogs = twins
    dialogs = [
        replace(dialogs[0], turns=dialogs[0].turns[:4]),
        replace(dialogs[1], turns=dialogs[1].turns[:2], caption=""),
    ]
    objective = objective_for(ours)
    batch = objective.collate(dialogs)
    padded = stock.collate(every_turn(dialogs))
    assert batch.targets == padded.targets
    losses = [m(b.to(ours.device)) / b.targets for m, b in ((objective, batch), (stock, padded))]
    close(*losses)

    sum(losses).backward()
    theirs = {name: p.grad for name, p in stock.t5.named_parameters()}
    expected = {f"t5.{name}": grad for name, grad in _renamed(theirs, ours.t5.shape).items()}
    expected |= {name: p.grad for name, p in stock.rest.named_parameters()}
    found = {name: p.grad for name, p in ours.named_parameters()}
    close(found, expected, atol=1e-5, rtol=1e-3)
    assert [name for name, grad in found.items() if not grad.any()] == []


@pytest.mark.parametrize("tokens_at_once", [1, 450, 10_000])
def test_tree_scores_equal_option_by_option_scores(twins, monkeypatch, tokens_at_once):
    for name, value in {
        "HEAD_ROWS": 100,
        "CPU_HEAD_ROWS": 100,
        "CPU_TOKENS": tokens_at_once,
    }.items():
        monkeypatch.setattr(f"seesay.models.scoring.{name}", value)
    ours, stock, dialogs = twins
    prompts = [Prompt(dialogs[0], 0), Prompt(dialogs[1], 7), Prompt(dialogs[0], 9)]
    options = [[*p.turn.options[: 30 + p.round], "", "w1", "w1"] for p in prompts]
    for found, prompt, texts in zip(rank(ours, prompts, options), prompts, options, strict=True):
        close(found, stock.score([prompt], [texts])[0])
        assert found[-1] == found[-2]


@torch.no_grad()
def test_cached_steps_equal_a_whole_pass_as_slots_come_and_go(twins):
    ours, stock, dialogs = twins
    prompts = {2: Prompt(dialogs[0], 0), 0: Prompt(dialogs[1], 9), 3: Prompt(dialogs[2], 3)}
    tokens = torch.randint(5, 100, (4, 6))
    found = {slot: [] for slot in prompts}
    cache = ours.new_cache(slots=4, max_tokens=6)

    def insert(slots, prompts):
        cache.insert(slots, ours.prefill(ours.tokenize(prompts)))

    def step(*slots):
        fed = [int(tokens[slot, len(found[slot])]) for slot in slots]
        for slot, logits in zip(slots, ours.decode(cache, slots, fed), strict=True):
            found[slot].append(logits)

    insert([3], [Prompt(dialogs[1], 1)])  # leaves a stale cache behind
    ours.decode(cache, [3], [7])
    insert([2], [prompts[2]])
    step(2), step(2)
    insert([0, 3], [prompts[0], prompts[3]])  # longer: the cache grows
    step(3, 2, 0), step(3, 0), step(0, 2, 3), step(2), step(2), step(3)
    for slot, prompt in prompts.items():
        inputs = stock.t5_inputs(stock.collate([prompt]).to(stock.device))
        fed = tokens[None, slot, : len(found[slot])].to(stock.device)
        close(torch.stack(found[slot]), stock.t5(**inputs, decoder_input_ids=fed).logits[0])


def test_a_turn_reads_its_picture_and_past_but_not_its_answer_future_or_neighbours(twins):
    ours, _, (dialog, other, _) = twins

    def changed(dialog, *neighbours):
        after = scores(ours, [*neighbours, Prompt(dialog, 3)])[-1]
        return not torch.allclose(after, before, atol=2e-5, rtol=0)

    def with_turn(n, **change):
        turns = list(dialog.turns)
        turns[n] = replace(turns[n], **change)
        return replace(dialog, turns=tuple(turns))

    before = scores(ours, [Prompt(dialog, 3)])[0]
    assert not changed(with_turn(3, answer="w9 w9"))
    assert not changed(with_turn(4, question="w9", answer="w9"))
    assert not changed(dialog, Prompt(other, 5), Prompt(dialog, 8), Prompt(other, 0))
    assert all(changed(with_turn(n, answer="w9 w9")) for n in range(3))
    assert changed(replace(dialog, caption="w9"))
    assert changed(replace(dialog, features={"patches": np.flipud(dialog.features["patches"])}))


def test_a_long_history_loses_its_oldest_turns(twins):
    ours, _, (dialog, *_) = twins
    turns = tuple(Turn(f"w{n} w1 w2 w3 w4 w5", "w6 w7") for n in range(300))  # 10 tokens each
    whole, recent = replace(dialog, turns=turns), replace(dialog, turns=turns[-52:])
    close(scores(ours, [Prompt(whole, 299)]), scores(ours, [Prompt(recent, 51)]))


def test_a_block_has_the_papers_66m_parameters():
    with torch.device("meta"):
        size = sum(p.numel() for p in Block(CrossModConfig()).parameters())
    assert size == pytest.approx(66e6, rel=0.02)
