"""RAA-Net: the encoder, and a decoder that either writes answers or only scores them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from seesay.dialog import FeatureSpec, Prompt, Turn
from seesay.errors import SeesayError
from seesay.models.interface import (
    AttentionMap,
    Batch,
    Corpus,
    DialogModel,
    Explanation,
    Tokens,
    shares,
)
from seesay.models.layers import SAMPLE_DIALOGS
from seesay.models.raanet import inputs
from seesay.models.raanet.bert import Bert
from seesay.models.raanet.config import RaaNetConfig
from seesay.models.raanet.encoder import Encoder
from seesay.models.raanet.initialize import favour_tracker, glove_embedding, initialize
from seesay.models.raanet.inputs import Answers, Options, PromptWords, Rounds
from seesay.models.raanet.lstm import Forest, PrefixLstm, rows
from seesay.models.raanet.vocabulary import END, START, Sentence, Vocabulary

VOCABULARY_FILE = "vocabulary.json"
PROMPTS_AT_ONCE = 8  # in generative ranking, where every node takes a row of logits


class LstmCache:
    def __init__(self, states: Tensor) -> None:
        self.states = states  # [hidden and cell, slots, width]

    def insert(self, slots: Sequence[int], joint: Tensor) -> list[int]:
        self.states[:, list(slots)] = joint
        return [START] * len(slots)

    def reorder(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        self.states[:, list(slots)] = self.states[:, list(sources)]


class RaaNet(DialogModel):
    Config = RaaNetConfig
    config: RaaNetConfig
    end_token = END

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
        self.generates = config.decoder == "generative"
        self.embedding = nn.Embedding(len(vocabulary), config.word_width)
        self.encoder = Encoder(config, self.features, bert)
        self.answer_lstm = PrefixLstm(config.word_width, config.width)
        if self.generates:
            self.head = nn.Linear(config.width, len(vocabulary))

    @classmethod
    def create(cls, config: RaaNetConfig, corpus: Corpus) -> Self:
        inputs.refuse_albums(sample := corpus.sample(SAMPLE_DIALOGS))
        features = _features_read(config, corpus.features)  # refused before the long pass
        spelled = config.decoder == "generative"
        vocabulary = Vocabulary.fit(corpus.texts(), config.min_word_count, spelled)
        bert = Bert.download(config.bert, vocabulary.plain_words) if config.bert else None
        model = cls(config, features, vocabulary, bert)
        initialize(model)
        if config.tracker:
            favour_tracker(model.embedding, model.head if model.generates else None)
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

    def collate(
        self, prompts: Sequence[Prompt], options: Sequence[Sequence[str]] | None = None
    ) -> Batch[Rounds, Options | Answers]:
        rounds = self._pack(self.tokenize(prompts, self.config.caps))
        options = options or [[prompt.turn.answer or ""] for prompt in prompts]
        tokens = iter(self.tokenize_texts([text for row in options for text in row]))
        table = [[next(tokens) for _ in row] for row in options]
        candidates = self._pack_candidates(table, self.config.answer_words)
        words = len(candidates.forest.paths)
        return Batch(rounds, candidates, words, rounds.words + words)

    def forward(self, batch: Batch[Rounds, Options | Answers]) -> Tensor:
        return self._scores(self.encoder(batch.inputs, self.embedding).joint, batch.candidates)

    def checkpointed_layers(self) -> Iterable[nn.Module]:
        return self.encoder, self.answer_lstm

    def tokenize(
        self, prompts: Sequence[Prompt], caps: Mapping[str, int | None] = {}
    ) -> list[PromptWords]:
        return inputs.split_prompts(prompts, self.vocabulary, self.config, caps)

    def tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        tokenize = self.vocabulary.spell if self.generates else self.vocabulary.read
        tokens = {text: tokenize(text) for text in set(texts)}
        return [tokens[text] for text in texts]

    def detokenize(self, prompt: Prompt, tokens: Tokens) -> Turn:
        return Turn(prompt.turn.question, self.vocabulary.decode(tokens))

    def prefill(self, prompts: Sequence[PromptWords]) -> Tensor:
        return self.encoder(self._pack(prompts).to(self.device), self.embedding).joint

    def score(self, prefilled: Tensor, options: Sequence[Sequence[Tokens]]) -> Sequence[Tensor]:
        size, scores = PROMPTS_AT_ONCE if self.generates else len(options), []
        for start in range(0, len(options), size):
            candidates = self._pack_candidates(options[start : start + size]).to(self.device)
            scores.append(self._scores(prefilled[start : start + size], candidates))
        return torch.cat(scores).split([len(row) for row in options])

    def new_cache(self, slots: int, max_tokens: int) -> LstmCache:
        if not self.generates:
            raise SeesayError(
                "this RAA-Net has the discriminative decoder, which ranks options and writes "
                "nothing: give it options, or train one with model.decoder=generative"
            )
        return LstmCache(self.embedding.weight.new_zeros(2, slots, self.config.width))

    def decode(self, cache: LstmCache, slots: Sequence[int], tokens: Tokens) -> Tensor:
        vectors = self.embedding(torch.tensor(tokens, device=cache.states.device))
        states = torch.stack(self.answer_lstm.step(vectors, *cache.states[:, list(slots)]))
        cache.states[:, list(slots)] = states
        return self.head(states[0])

    def unknown_words(self, text: str) -> list[str]:
        unknown = [word for word in self.vocabulary.split(text) if word not in self.vocabulary]
        bert = self.encoder.bert
        return [word for word in unknown if not (bert and bert.knows(word))]

    @torch.no_grad()
    def explain(self, prompt: Prompt) -> Explanation:
        found = self.encoder(self._pack(self.tokenize([prompt])).to(self.device), self.embedding)
        maps = [
            AttentionMap(f"{view} {stage}", self.config.views[view], shares(weights))
            for (view, stage), weights in found.maps.items()
        ]
        return Explanation(maps, [] if found.history is None else shares(found.history))

    def _pack(self, prompts: Sequence[PromptWords]) -> Rounds:
        def for_lstm(sentences: Sequence[Sentence]) -> Forest:
            return inputs.pack_sentences(list(map(self.vocabulary.encode, sentences)))

        bert = self.encoder.bert
        return inputs.pack_rounds(prompts, self.config, bert.pack if bert else for_lstm)

    def _pack_candidates(
        self, candidates: Sequence[Sequence[Tokens]], cap: int | None = None
    ) -> Options | Answers:
        if self.generates:
            return inputs.pack_answers(candidates, cap)
        return inputs.pack_options([[tokens[:cap] for tokens in row] for row in candidates])

    def _scores(self, joint: Tensor, candidates: Options | Answers) -> Tensor:
        """In fp32: of an option, its dot product with e_t; of an answer, its log-likelihood."""
        forest = candidates.forest
        if isinstance(candidates, Options):
            options = rows(self.answer_lstm.read(forest, self.embedding).float(), candidates.index)
            return torch.linalg.vecdot(options, rows(joint.float(), candidates.segment_ids))
        start = (joint, joint)  # as the cell too: through the gates alone it is lost
        states = self.answer_lstm(self.embedding(forest.vocabulary), forest, start)
        log_probabilities = self.head(states).log_softmax(dim=1, dtype=torch.float32)
        indices = forest.paths * len(self.vocabulary) + candidates.outputs
        of_words = log_probabilities.flatten().gather(0, indices)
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
