"""RAA-Bert's sentence features: the mean of a frozen BERT's last layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from seesay.errors import SeesayError
from seesay.models.packing import Movable
from seesay.models.raanet.vocabulary import Sentence

CONFIG_FILE = "bert.json"
TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Pieces(Movable):
    tokens: Tensor  # [sentences, longest]
    real: Tensor  # the same shape: 0 for padding, else 1


class Bert(nn.Module):
    def __init__(self, network: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.width: int = network.config.hidden_size
        self.tokenizer = tokenizer
        tokenizer.enable_padding()
        tokenizer.enable_truncation(network.config.max_position_embeddings)

    @classmethod
    def download(cls, name: str) -> Self:
        from transformers import AutoTokenizer, BertConfig, BertModel, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            if BertConfig.get_config_dict(name)[0].get("model_type") != "bert":
                raise SeesayError(f"{name} is not a BERT, such as google-bert/bert-base-uncased")
            network = BertModel.from_pretrained(name, add_pooling_layer=False, dtype=torch.float32)
            return cls(network, AutoTokenizer.from_pretrained(name).backend_tokenizer)
        except OSError as error:
            raise SeesayError(f"cannot load {name}: {str(error).splitlines()[0]}") from error

    @classmethod
    def restore(cls, folder: Path) -> Self:
        from transformers import BertConfig, BertModel

        config = BertConfig.from_json_file(folder / CONFIG_FILE)
        tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        return cls(BertModel(config, add_pooling_layer=False), tokenizer)

    def save_assets(self, folder: Path) -> None:
        self.network.config.to_json_file(folder / CONFIG_FILE)
        self.tokenizer.save(str(folder / TOKENIZER_FILE))

    def pack(self, sentences: Sequence[Sentence]) -> Pieces:
        # Brackets are words of their own, so no sentence spells a special token such as [SEP].
        encoded = self.tokenizer.encode_batch([" ".join(sentence) for sentence in sentences])
        return Pieces(
            torch.tensor([each.ids for each in encoded]),
            torch.tensor([each.attention_mask for each in encoded]),
        )

    def train(self, mode: bool = True) -> Self:
        """It only extracts features, so its dropout stays off."""
        return super().train(False)

    def forward(self, pieces: Pieces) -> Tensor:
        """[sentences, width]"""
        states = self.network(pieces.tokens, attention_mask=pieces.real).last_hidden_state
        real = pieces.real[..., None]
        return (states * real).sum(dim=1) / real.sum(dim=1)
