"""RAA-Net: the encoder, and a decoder that either writes answers or only scores them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from seesay.dialog import Dialog, FeatureSpec, Prompt, Turn
from seesay.errors import SeesayError
from seesay.models.protocol import Corpus, DialogModel, Explanation, Look
from seesay.models.raanet import batch as packing
from seesay.models.raanet.batch import Answers, Options, RaaNetBatch, Rounds, Splitter
from seesay.models.raanet.bert import Bert
from seesay.models.raanet.config import RaaNetConfig
from seesay.models.raanet.decoder import LstmDecoder
from seesay.models.raanet.encoder import Encoded, Encoder
from seesay.models.raanet.glove import glove_embedding
from seesay.models.raanet.initialize import favour_tracker, initialize
from seesay.models.raanet.lstm import PrefixLstm, rows
from seesay.models.raanet.vocabulary import Vocabulary
from seesay.models.relevance import relevance_loss, relevance_shares
from seesay.models.standardize import SAMPLE_DIALOGS

VOCABULARY_FILE = "vocabulary.json"
PROMPTS_AT_ONCE = 8  # in generative ranking, where every node takes a row of logits


class RaaNet(DialogModel):
    Config = RaaNetConfig
    config: RaaNetConfig

    def __init__(
        self,
        config: RaaNetConfig,
        features: Mapping[str, FeatureSpec],
        vocabulary: Vocabulary,
        bert: Bert | None = None,
    ) -> None:
        super().__init__()
        self.config, self.vocabulary = config, vocabulary
        self.features = _features_read(config, features)
        self._cut, self._whole = Splitter(vocabulary, config.caps), Splitter(vocabulary, {})
        self.embedding = nn.Embedding(len(vocabulary), config.word_width)
        self.encoder = Encoder(config, self.features, bert)
        self.answer_lstm = PrefixLstm(config.word_width, config.width)
        if self.writes:
            self.head = nn.Linear(config.width, len(vocabulary))

    @classmethod
    def create(cls, config: RaaNetConfig, corpus: Corpus) -> Self:
        sample = [_checked(config, dialog) for dialog in corpus.sample(SAMPLE_DIALOGS)]
        features = _features_read(config, corpus.features)  # refused before the long pass
        dialogs = (_checked(config, dialog) for dialog in corpus.texts())
        vocabulary = Vocabulary.fit(dialogs, config.min_word_count, config.decoder == "generative")
        bert = Bert.download(config.bert, vocabulary.plain_words) if config.bert else None
        model = cls(config, features, vocabulary, bert)
        initialize(model)
        if config.tracker:
            favour_tracker(model.embedding, model.head if model.writes else None)
        if config.glove:
            vectors = glove_embedding(config.glove, vocabulary.words, config.word_width)
            model.embedding.load_state_dict({"weight": vectors})
        for name, view in model.encoder.views.items():
            view.standardize.fit(sample, config.views[name])
        return model

    @classmethod
    def restore(
        cls, config: RaaNetConfig, features: Mapping[str, FeatureSpec], folder: Path
    ) -> Self:
        vocabulary = Vocabulary.from_json((folder / VOCABULARY_FILE).read_bytes())
        return cls(config, features, vocabulary, Bert.restore(folder) if config.bert else None)

    def save_assets(self, folder: Path) -> None:
        (folder / VOCABULARY_FILE).write_text(self.vocabulary.to_json())
        if self.encoder.bert:
            self.encoder.bert.save_assets(folder)

    def collate(self, dialogs: Sequence[Dialog]) -> RaaNetBatch:
        prompts = [p for dialog in dialogs for p in self.examples(_checked(self.config, dialog))]
        turns = [prompt.turn for prompt in prompts]
        texts, shares = [turn.options for turn in turns], None
        if self.config.objective == "relevance":
            shares = torch.cat(relevance_shares(turns))
        elif self.writes:
            texts = [(turn.answer or "",) for turn in turns]
        else:  # the N-pair loss is the cross-entropy of the one right option
            places = [torch.arange(len(t.options)) == t.options.index(t.answer) for t in turns]
            shares = torch.cat(places).float()
        rounds = self._pack_rounds(prompts, self._cut)
        candidates = self._pack_candidates(texts, self._cut)
        counts, words = [len(row) for row in texts], len(candidates.forest.paths)
        targets = words if shares is None else len(turns)
        return RaaNetBatch(rounds, candidates, counts, shares, targets, rounds.words + words)

    def forward(self, batch: RaaNetBatch) -> Tensor:
        scores = self._scores(self.encoder(batch.rounds, self.embedding).joint, batch.candidates)
        if batch.shares is None:
            return -scores.sum()
        return relevance_loss(scores.split(batch.counts), batch.shares.split(batch.counts))

    def encode(self, prompts: Sequence[Prompt]) -> Tensor:
        return self._encode(prompts).joint

    def score(self, encoded: Tensor, options: Sequence[Sequence[str]]) -> list[Tensor]:
        size, scores = PROMPTS_AT_ONCE if self.writes else len(options), []
        for start in range(0, len(options), size):
            candidates = self._pack_candidates(options[start : start + size], self._whole)
            scores.append(self._scores(encoded[start : start + size], candidates.to(self.device)))
        return list(torch.cat(scores).split([len(row) for row in options]))

    @property
    def writes(self) -> bool:
        return self.config.decoder == "generative"

    def decoder(self, slots: int, max_tokens: int) -> LstmDecoder:
        if not self.writes:
            raise SeesayError(
                "this RAA-Net has the discriminative decoder, which ranks options and writes "
                "nothing: give it options, or train one with model.decoder=generative"
            )
        return LstmDecoder(self.embedding, self.answer_lstm, self.head, slots)

    def read(self, prompt: Prompt, tokens: Sequence[int]) -> Turn:
        return Turn(prompt.turn.question, self.vocabulary.decode(tokens))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(self.vocabulary.split(text)) for text in texts]

    def unknown_words(self, text: str) -> list[str]:
        unknown = [word for word in self.vocabulary.split(text) if word not in self.vocabulary]
        bert = self.encoder.bert
        return [word for word in unknown if not (bert and bert.knows(word))]

    def prompt_tokens(self, prompt: Prompt) -> int:
        questions, history = packing.sentences_up_to(prompt, self.config, self._whole)
        return sum(map(len, [questions[-1], *history]))

    @torch.no_grad()
    def explain(self, prompt: Prompt) -> Explanation:
        encoded = self._encode([prompt])
        looks = [
            Look(f"{view} {stage}", self.config.views[view], _adding_up(weights))
            for (view, stage), weights in encoded.looks.items()
        ]
        return Explanation(looks, [] if encoded.history is None else _adding_up(encoded.history))

    def layers(self) -> Iterable[nn.Module]:
        return self.encoder, self.answer_lstm

    def _encode(self, prompts: Sequence[Prompt]) -> Encoded:
        return self.encoder(self._pack_rounds(prompts, self._whole).to(self.device), self.embedding)

    def _pack_rounds(self, prompts: Sequence[Prompt], split: Splitter) -> Rounds:
        bert = self.encoder.bert
        pack = bert.pack if bert else partial(packing.pack_sentences, vocabulary=self.vocabulary)
        return packing.pack_rounds(prompts, self.config, split, pack)

    def _pack_candidates(
        self, texts: Sequence[Sequence[str]], split: Splitter
    ) -> Options | Answers:
        pack = packing.pack_answers if self.writes else packing.pack_options
        return pack(texts, split)

    def _scores(self, joint: Tensor, candidates: Options | Answers) -> Tensor:
        """In fp32: of an option, its product with e_t; of an answer, its log-likelihood."""
        forest = candidates.forest
        if isinstance(candidates, Options):
            options = rows(self.answer_lstm.read(forest, self.embedding).float(), candidates.index)
            return torch.linalg.vecdot(options, rows(joint.float(), candidates.prompts))
        start = (joint, joint)  # as the cell too: through the gates alone it is lost
        states, _ = self.answer_lstm(self.embedding(forest.vocabulary), forest, start)
        log_chances = self.head(states).log_softmax(dim=1, dtype=torch.float32)
        places = forest.paths * len(self.vocabulary) + candidates.outputs
        of_words = log_chances.flatten().gather(0, places)
        return torch.segment_reduce(of_words, "sum", lengths=forest.lengths, unsafe=True)


def _features_read(
    config: RaaNetConfig, features: Mapping[str, FeatureSpec]
) -> dict[str, FeatureSpec]:
    for view, name in config.views.items():
        if name not in features:
            raise SeesayError(
                f"RAA-Net reads the features {name!r}, but the data has only "
                f"{', '.join(features) or 'text'}: set model.{view}_features, or model.reads=text"
            )
    return {name: features[name] for name in config.views.values()}


def _checked(config: RaaNetConfig, dialog: Dialog) -> Dialog:
    """`dialog`, if it is one to train on."""
    packing.refuse_album(dialog)
    if (config.decoder, config.objective) == ("discriminative", "answer"):
        for number, turn in enumerate(dialog.turns, 1):
            if turn.answer is not None and turn.answer not in turn.options:
                raise SeesayError(
                    f"dialog {dialog.id}, turn {number} has no options with its answer among "
                    "them, and the discriminative decoder learns from those: give every answered "
                    "turn options, or set model.decoder=generative"
                )
    return dialog


def _adding_up(weights: Tensor) -> list[float]:
    """One prompt's weights. In bf16 they would miss 1."""
    return (weights.float() / weights.float().sum()).flatten().tolist()
