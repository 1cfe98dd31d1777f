"""Whole training steps of RAA-Net, beside the same model run with each round as a sample."""

from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from benchmarks.harness import Cost, Options, Result, compare, measure
from benchmarks.plain import PlainStrategy, mean_loss
from benchmarks.text import dialogs_and_tokenizer
from seesay.dialog import Dialog, FeatureSpec, Prompt
from seesay.linear import use_fast_linear
from seesay.models.packing import Movable, concatenate
from seesay.models.raanet import RaaNet, RaaNetConfig
from seesay.models.raanet.initialize import initialize
from seesay.models.raanet.inputs import Rounds, Sentences, pack_rounds, split_prompts, with_end
from seesay.models.raanet.lstm import PrefixLstm
from seesay.models.raanet.vocabulary import END, START, Vocabulary
from seesay.training.objectives import objective_for
from seesay.training.optimizer import OptimizerConfig

PAPER = RaaNetConfig(local_features="regions")
TINY = replace(PAPER, width=8, word_width=4, heads=2, head_width=4)
DECODERS: dict[str, dict[str, Any]] = {
    "discriminative": {"caption_words": 40, "question_words": 20, "answer_words": 20},
    "generative": {"caption_words": 24, "question_words": 16, "answer_words": 8},
}
FEATURES = {"regions": (36, 2048), "grid": (49, 512)}
WORDS = 11_000  # about as many as occur five times in VisDial's training split
DIALOGS_A_STEP = 32  # as in the recipe
SLOW_CASE_DIALOGS = 10  # with options on a CPU, where timing the peer would take over a minute


def run(options: Options) -> Iterator[Result]:
    for decoder in DECODERS:
        slow = (decoder, options.device.type) == ("discriminative", "cpu")
        size = 1 if options.tiny else SLOW_CASE_DIALOGS if slow else DIALOGS_A_STEP
        ours, peer, dialogs = twins(options, decoder, size)
        use_fast_linear(ours)
        turns = sum(len(dialog.turns) for dialog in dialogs)
        sides: list[Any] = [objective_for(ours), peer]
        loss, peer_loss = (mean_loss(side, side.collate(dialogs)) for side in sides)
        our_cost, cost = (_step_cost(side, dialogs, options) for side in sides)
        yield compare(
            f"train RAA-Net, {decoder}, {turns} turns",
            "raanet-by-round",
            our_cost,
            cost,
            {"loss": (loss, peer_loss)},
            turns_per_s=round(turns / our_cost.seconds, 1),
            peer_turns_per_s=round(turns / cost.seconds, 1),
        )


def twins(options: Options, decoder: Any, count: int) -> tuple[RaaNet, "ByRound", list[Dialog]]:
    """Two models with the same random weights, and dialogs with random features."""
    dialogs, _ = dialogs_and_tokenizer(options, count, 5 if options.tiny else 100)
    shapes = dict.fromkeys(FEATURES, (3, 4)) if options.tiny else FEATURES
    dialogs = [
        replace(d, features={name: torch.randn(s).half().numpy() for name, s in shapes.items()})
        for d in dialogs
    ]
    words = Vocabulary.fit(dialogs, min_count=1, spelled=False).words
    others = {
        w for d in dialogs for t in d.turns for text in t.options for w in Vocabulary.split(text)
    }
    words += sorted(others - set(words))
    words += [f"<unused {n}>" for n in range(len(words), 0 if options.tiny else WORDS)]
    config = replace(TINY if options.tiny else PAPER, decoder=decoder, **DECODERS[decoder])
    features = {name: FeatureSpec(width, None, {}) for name, (_, width) in shapes.items()}
    ours = RaaNet(config, features, Vocabulary(words))
    initialize(ours)
    return ours.to(options.device), ByRound(ours).to(options.device), dialogs


def _step_cost(model: Any, dialogs: Sequence[Dialog], options: Options) -> Cost:
    """From text to updated weights, since finding what is shared is part of our work."""
    strategy = PlainStrategy(model, OptimizerConfig())
    return measure(lambda: strategy.step(model.collate(dialogs)), options)


@dataclass(frozen=True)
class Padded(Movable):
    words: Tensor  # [sentences, longest]
    lengths: list[int]

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Padded":
        lengths = [len(row) for row in rows]
        real = _first(lengths, max(lengths))
        return cls(real.long().masked_scatter(real, concatenate(rows)), lengths)

    def packed(self, embedding: nn.Module) -> PackedSequence:
        words = pack_padded_sequence(self.words, self.lengths, True, enforce_sorted=False)
        return words._replace(data=embedding(words.data))


@dataclass(frozen=True)
class Samples(Movable):
    rounds: Rounds
    answers: Padded  # each round's options, or the start token and its answer
    wanted: Tensor  # each round's right option, or what follows each packed word of `answers`
    targets: int
    tokens: int = 0


class StockLstm(nn.Module):
    """`nn.LSTM`, run so that it computes no padding either."""

    def __init__(self, ours: PrefixLstm) -> None:
        super().__init__()
        self.lstm = nn.LSTM(ours.weight_ih_l0.shape[1], ours.width, batch_first=True)
        self.lstm.load_state_dict(ours.state_dict())

    def read(self, sentences: Padded, embedding: nn.Embedding) -> Tensor:
        if sentences.words.is_cuda:
            return self.lstm(sentences.packed(embedding))[1][0][0]
        # On a CPU, one oneDNN call for each length is much faster than a packed sequence.
        lengths, order = torch.tensor(sentences.lengths).sort()
        vectors = embedding(sentences.words[order][_first(lengths, sentences.words.shape[1])])
        sizes, counts = lengths.unique(return_counts=True)
        groups = zip(vectors.split((sizes * counts).tolist()), sizes.tolist(), strict=True)
        last = [self.lstm(group.unflatten(0, (-1, size)))[1][0][0] for group, size in groups]
        return torch.cat(last)[order.argsort()]


class ByRound(nn.Module):
    """Each round encodes its own history, projects its own picture and reads its own options.

    The attention modules are seesay's, given one round for each picture.
    """

    def __init__(self, ours: RaaNet) -> None:
        super().__init__()
        self.config, self.vocabulary = ours.config, ours.vocabulary
        self.embedding, self.encoder = deepcopy(ours.embedding), deepcopy(ours.encoder)
        for name in ("question_lstm", "history_lstm"):
            setattr(self.encoder, name, StockLstm(getattr(ours.encoder, name)))
        self.answer_lstm = StockLstm(ours.answer_lstm)
        self.head = deepcopy(ours.head) if ours.generates else None
        self.tokens = cache(ours.vocabulary.read if self.head is None else ours.vocabulary.spell)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def collate(self, dialogs: Sequence[Dialog]) -> Samples:
        prompts = [Prompt(copy(d), n) for d in dialogs for n in range(len(d.turns))]
        split = split_prompts(prompts, self.vocabulary, self.config, self.config.caps)
        rounds = pack_rounds(split, self.config, pack=list)
        assert rounds.history is not None
        rounds = replace(
            rounds,
            questions=self._unshared(rounds.questions, [1] * len(prompts)),
            history=self._unshared(rounds.history, [prompt.round + 1 for prompt in prompts]),
        )
        turns, cap = [prompt.turn for prompt in prompts], self.config.answer_words
        if self.head is None:
            answers = [self.tokens(text)[:cap] or [END] for turn in turns for text in turn.options]
            wanted = torch.tensor([turn.options.index(turn.answer) for turn in turns])
        else:
            targets = [with_end(self.tokens(turn.answer), cap) for turn in turns]
            answers = [[START, *words[:-1]] for words in targets]
            wanted = Padded.of(targets).packed(nn.Identity()).data
        return Samples(rounds, Padded.of(answers), wanted, len(wanted))

    def forward(self, batch: Samples) -> Tensor:
        joint = self.encoder(batch.rounds, self.embedding).joint
        if self.head is None:
            options = self.answer_lstm.read(batch.answers, self.embedding)
            logits = (options.unflatten(0, (len(joint), -1)) @ joint[..., None])[..., 0]
        else:
            start = (joint[None], joint[None])
            states, _ = self.answer_lstm.lstm(batch.answers.packed(self.embedding), start)
            logits = self.head(states.data)
        return nn.functional.cross_entropy(logits, batch.wanted, reduction="sum")

    def _unshared(self, table: Sentences, counts: Sequence[int]) -> Sentences:
        """Each row's first `counts` sentences, each a copy of its own."""
        real = _first(counts, table.index.shape[1])
        tokens = [self.vocabulary.encode(sentence) or [END] for sentence in table.distinct]
        copies = Padded.of([tokens[n] for n in table.index[real].tolist()])
        return Sentences(copies, real.flatten().cumsum(0).view_as(real) - 1)


def _first(counts: Sequence[int] | Tensor, width: int) -> Tensor:
    return torch.arange(width) < torch.as_tensor(counts)[:, None]
