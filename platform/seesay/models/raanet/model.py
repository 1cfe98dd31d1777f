"""RAA-Net with its generative decoder: an LSTM that starts from the joint embedding."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from seesay.dialog import Dialog, FeatureSpec, Prompt, Turn
from seesay.errors import SeesayError
from seesay.models.protocol import Corpus, DialogModel
from seesay.models.raanet.batch import Answers, RaaNetBatch, pack_answers, pack_batch, pack_rounds
from seesay.models.raanet.config import RaaNetConfig
from seesay.models.raanet.encoder import Encoder, VisualReference
from seesay.models.raanet.vocabulary import END, START, Vocabulary
from seesay.models.standardize import SAMPLE_DIALOGS

VOCABULARY_FILE = "vocabulary.json"


class RaaNet(DialogModel):
    Config = RaaNetConfig
    config: RaaNetConfig

    def __init__(
        self, config: RaaNetConfig, features: Mapping[str, FeatureSpec], vocabulary: Vocabulary
    ) -> None:
        super().__init__()
        views = (config.local_features, config.global_features)
        for name in views:
            if name not in features:
                raise SeesayError(
                    f"RAA-Net reads the features {name!r}, but the data has only "
                    f"{', '.join(features)}: set model.local_features and model.global_features"
                )
        self.config = config
        self.features = {name: features[name] for name in views}
        self.vocabulary = vocabulary
        self.embedding = nn.Embedding(len(vocabulary), config.word_width)
        self.encoder = Encoder(config, *(features[name].width for name in views))
        self.answer_lstm = nn.LSTM(config.word_width, config.width, batch_first=True)
        self.head = nn.Linear(config.width, len(vocabulary))

    @classmethod
    def create(cls, config: RaaNetConfig, corpus: Corpus) -> Self:
        model = cls(config, corpus.features, Vocabulary.fit(corpus.texts(), config.min_word_count))
        model.apply(_initialize)
        sample = corpus.sample(SAMPLE_DIALOGS)
        model.encoder.local_view.standardize.fit(sample, config.local_features)
        model.encoder.global_view.standardize.fit(sample, config.global_features)
        return model

    @classmethod
    def restore(
        cls, config: RaaNetConfig, features: Mapping[str, FeatureSpec], folder: Path
    ) -> Self:
        words = json.loads((folder / VOCABULARY_FILE).read_bytes())
        return cls(config, features, Vocabulary(words))

    def save_assets(self, folder: Path) -> None:
        (folder / VOCABULARY_FILE).write_text(json.dumps(self.vocabulary.words, indent=0))

    def collate(self, dialogs: Sequence[Dialog]) -> RaaNetBatch:
        return pack_batch(dialogs, self.vocabulary, self.config)

    def forward(self, batch: RaaNetBatch) -> Tensor:
        joint = self.encoder(batch.rounds, self.embedding)
        return -self._log_likelihoods(joint, batch.answers).sum()

    def encode(self, prompts: Sequence[Prompt]) -> Tensor:
        rounds = pack_rounds(prompts, self.vocabulary, self.config)
        return self.encoder(rounds.to(self.device), self.embedding)

    def score(self, encoded: Tensor, options: Sequence[Sequence[str]]) -> list[Tensor]:
        scores = []
        for joint, texts in zip(encoded, options, strict=True):
            answers = pack_answers(texts, self.vocabulary, self.config).to(self.device)
            scores.append(self._log_likelihoods(joint.repeat(len(texts), 1), answers).sum(dim=1))
        return scores

    def decoder(self, slots: int, max_tokens: int) -> "LstmDecoder":
        return LstmDecoder(self, slots)

    def read(self, prompt: Prompt, tokens: Sequence[int]) -> Turn:
        return Turn(prompt.turn.question, self.vocabulary.decode(tokens))

    def _log_likelihoods(self, joint: Tensor, answers: Answers) -> Tensor:
        """Of each word of each answer, in fp32, and 0 for padding: [N, L]."""
        start = (joint[None], joint[None])  # as the cell too: through the gates alone it is lost
        states, _ = self.answer_lstm(self.embedding(answers.inputs), start)
        logits = self.head(states.flatten(0, 1)[answers.places]).float()
        real = -nn.functional.cross_entropy(logits, answers.outputs, reduction="none")
        padded = real.new_zeros(answers.inputs.numel()).index_copy(0, answers.places, real)
        return padded.view_as(answers.inputs)


@torch.no_grad()
def _initialize(module: nn.Module) -> None:
    """PyTorch's defaults shrink the question to nothing on its way to the decoder."""
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            module.bias.zero_()
    elif isinstance(module, nn.LSTM):
        from_input, from_state, input_bias, state_bias = module.parameters()
        from_input.normal_(std=module.input_size**-0.5)
        for gate in from_state.chunk(4):
            nn.init.orthogonal_(gate)
        input_bias.zero_()
        state_bias.zero_().chunk(4)[1].fill_(1)  # the forget gate starts open
    elif isinstance(module, VisualReference):
        # With λ = 1 nothing else keeps its first attention from being all on one region.
        module.query.weight.mul_(0.05)
        module.key.weight.mul_(0.3)


class LstmDecoder:
    start_token = START
    end_token = END

    def __init__(self, model: RaaNet, slots: int) -> None:
        self.model = model
        self.hidden = model.head.weight.new_zeros(1, slots, model.config.width)
        self.cell = torch.zeros_like(self.hidden)

    def start(self, slots: Sequence[int], encoded: Tensor) -> None:
        self.hidden[0, list(slots)] = encoded
        self.cell[0, list(slots)] = encoded

    def step(self, slots: Sequence[int], tokens: Sequence[int]) -> Tensor:
        model, rows = self.model, list(slots)
        words = model.embedding(torch.tensor(tokens, device=model.device)[:, None])
        states, last = model.answer_lstm(words, (self.hidden[:, rows], self.cell[:, rows]))
        self.hidden[:, rows], self.cell[:, rows] = last
        return model.head(states[:, 0])

    def fork(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        for state in (self.hidden, self.cell):
            state[:, list(slots)] = state[:, list(sources)]
