"""RAA-Bert's sentence features: the mean of a frozen BERT's last layer."""

import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from tokenizers import AddedToken, Tokenizer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from seesay.errors import SeesayError
from seesay.models.raanet.vocabulary import Sentence

CONFIG_FILE = "bert.json"
TOKENIZER_FILE = "tokenizer.json"


KEPT_VALUES = 2**26  # of sentences' vectors in training: 256 MB in fp32

Windows = tuple[tuple[int, ...], ...]  # a sentence's tokens, in parts if BERT cannot take them all


class Bert(nn.Module):
    def __init__(self, network: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.width: int = network.config.hidden_size
        self.tokenizer = tokenizer
        self._kept: dict[Windows, Tensor] = {}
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

    def pack(self, sentences: Sequence[Sentence]) -> list[Windows]:
        # Brackets are words of their own, so no sentence spells a special token such as [SEP].
        encoded = self.tokenizer.encode_batch([" ".join(sentence) for sentence in sentences])
        return [tuple(tuple(w.ids) for w in (each, *each.overflowing)) for each in encoded]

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

    def forward(self, sentences: Sequence[Windows]) -> Tensor:
        """[sentences, width]. It is frozen, so training need read a sentence only once."""
        if not torch.is_grad_enabled():
            return self._read(sentences)
        # Never none: under ZeRO-3, every rank must run the network.
        new = [each for each in sentences if each not in self._kept] or sentences[:1]
        vectors = self._read(new)
        fresh = dict(zip(new, vectors, strict=True))
        found = [self._kept[each] if each in self._kept else fresh[each] for each in sentences]
        if len(self._kept) * self.width < KEPT_VALUES:
            self._kept.update((each, fresh[each]) for each in new if each not in self._kept)
        return torch.stack(found).to(vectors.dtype)

    def _read(self, sentences: Sequence[Windows]) -> Tensor:
        """The mean of the last layer, over all of a sentence's windows."""
        device = self.network.device
        windows = [torch.tensor(window) for each in sentences for window in each]
        tokens = pad_sequence(windows, batch_first=True, padding_value=-1).to(device)
        real = tokens >= 0
        states = self.network(tokens.clamp(min=0), attention_mask=real.long()).last_hidden_state
        lengths = torch.tensor([sum(map(len, each)) for each in sentences], device=device)
        exact = torch.promote_types(states.dtype, torch.float32)
        return torch.segment_reduce(
            states[real].to(exact), "mean", lengths=lengths, unsafe=True
        ).to(states.dtype)
