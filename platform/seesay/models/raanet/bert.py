"""RAA-Bert's sentence features: the mean of a frozen BERT's last layer."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from tokenizers import AddedToken, Tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from seesay.errors import SeesayError
from seesay.models.packing import Movable
from seesay.models.raanet.vocabulary import Sentence

CONFIG_FILE = "bert.json"
TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Pieces(Movable):
    tokens: Tensor  # [windows, longest]: a sentence that is too long for BERT has several
    real: Tensor  # the same shape: 0 for padding, else 1
    windows: Tensor  # [sentences]: how many each has


class Bert(nn.Module):
    def __init__(self, network: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.width: int = network.config.hidden_size
        self.tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.enable_truncation(network.config.max_position_embeddings)

    @classmethod
    def download(cls, name: str, words: Iterable[str] = ()) -> Self:
        """It gets a token for each of `words` that it could not read."""
        from transformers import AutoTokenizer, BertConfig, BertModel, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            if BertConfig.get_config_dict(name)[0].get("model_type") != "bert":
                raise SeesayError(f"{name} is not a BERT, such as google-bert/bert-base-uncased")
            network = BertModel.from_pretrained(name, add_pooling_layer=False, dtype=torch.float32)
            bert = cls(network, AutoTokenizer.from_pretrained(name).backend_tokenizer)
        except OSError as error:
            raise SeesayError(f"cannot load {name}: {str(error).splitlines()[0]}") from error
        bert._add([word for word in words if not bert.knows(word)])
        return bert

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
        windows = [torch.tensor(w.ids) for each in encoded for w in (each, *each.overflowing)]
        tokens = pad_sequence(windows, batch_first=True, padding_value=-1)
        counts = torch.tensor([1 + len(each.overflowing) for each in encoded])
        return Pieces(tokens.clamp(min=0), (tokens >= 0).long(), counts)

    def knows(self, word: str) -> bool:
        """An uncased BERT strips marks, which in Indic scripts are the vowels."""
        if self.tokenizer.token_to_id(word) is not None:
            return True
        pieces = self.tokenizer.encode(word, add_special_tokens=False).tokens
        spelled = unicodedata.normalize("NFC", "".join(p.removeprefix("##") for p in pieces))
        return "[UNK]" not in pieces and (spelled == word or spelled.isascii())

    @torch.no_grad()
    def _add(self, words: Sequence[str]) -> None:
        """Their random vectors mean nothing, but tell them apart."""
        self.tokenizer.add_tokens(
            [AddedToken(w, single_word=True, normalized=False) for w in words]
        )
        table = self.network.get_input_embeddings().weight
        if (size := self.tokenizer.get_vocab_size()) > (known := len(table)):
            spread = float(table.std())
            grown = self.network.resize_token_embeddings(size, mean_resizing=False)
            grown.requires_grad_(False).weight[known:].normal_(std=spread)

    def train(self, mode: bool = True) -> Self:
        """It only extracts features, so its dropout stays off."""
        return super().train(False)

    def forward(self, pieces: Pieces) -> Tensor:
        """[sentences, width]"""
        states = self.network(pieces.tokens, attention_mask=pieces.real).last_hidden_state
        real = pieces.real[..., None]
        sums = (states * real).sum(dim=1, dtype=torch.float32), real.sum(dim=1, dtype=torch.float32)
        total, count = (
            torch.segment_reduce(x, "sum", lengths=pieces.windows, unsafe=True) for x in sums
        )
        return (total / count).to(states.dtype)
