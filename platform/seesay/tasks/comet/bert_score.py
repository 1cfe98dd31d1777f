"""BERTScore (Zhang et al., 2020) with its authors' defaults: no idf weights, and no rescaling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from seesay.errors import SeesayError

if TYPE_CHECKING:
    from torch import Tensor

# The layers that the authors chose, by the last part of the model's name.
LAYERS = {
    "roberta-large": 17,
    "roberta-base": 10,
    "distilroberta-base": 5,
    "bert-base-uncased": 9,
    "bert-base-multilingual-cased": 9,
    "distilbert-base-uncased": 5,
    "xlm-roberta-base": 9,
    "xlm-roberta-large": 17,
}
ROBERTA = "FacebookAI/roberta-large"
BATCH_PAIRS = 32
MAX_TOKENS = 512


@dataclass(frozen=True)
class BertScore:
    model: str = ROBERTA  # a name on the model hub, or a folder
    layer: int | None = None  # from 1; the authors' choice if None

    def __post_init__(self) -> None:
        if self._depth < 1:
            raise SeesayError(
                f"BERTScore needs the layer of {self.model} to compare, from 1: give "
                f"--bert-score-layer, or use one of {', '.join(LAYERS)}"
            )

    def f1(self, true: Sequence[str], predicted: Sequence[str]) -> list[float]:
        """For each pair of texts, and 0 where one is empty."""
        pairs = [(a.strip(), b.strip()) for a, b in zip(true, predicted, strict=True)]
        distinct = sorted(set(filter(all, pairs)), key=lambda pair: (max(map(len, pair)), pair))
        scores: dict[tuple[str, str], float] = {}
        try:
            tokenizer, encoder = self._load()
            for start in range(0, len(distinct), BATCH_PAIRS):
                batch = distinct[start : start + BATCH_PAIRS]
                sides = (_embed(tokenizer, encoder, texts) for texts in zip(*batch, strict=True))
                scores |= zip(batch, map(_f1, *sides), strict=True)
        except Exception as error:  # a download, a damaged file or a full GPU: they share no base
            cause = str(error).partition("\n")[0]
            raise SeesayError(f"cannot run {self.model}: {cause}") from error
        return [scores.get(pair, 0.0) for pair in pairs]

    @property
    def _depth(self) -> int:
        usual = LAYERS.get(self.model.rstrip("/").rpartition("/")[2], 0)
        return usual if self.layer is None else self.layer

    def _load(self) -> tuple[Any, Any]:
        import torch
        from transformers import AutoConfig, AutoModel, AutoTokenizer, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        config = AutoConfig.from_pretrained(self.model)
        if config.num_hidden_layers < self._depth:
            raise ValueError(f"it has only {config.num_hidden_layers} layers")
        config.num_hidden_layers = self._depth
        encoder = AutoModel.from_pretrained(self.model, config=config, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(self.model, split_special_tokens=True)
        return tokenizer, encoder.to("cuda" if torch.cuda.is_available() else "cpu")


def _embed(tokenizer: Any, encoder: Any, texts: Sequence[str]) -> list["Tensor"]:
    """For each text, a unit vector for each token, from the start token to the end token."""
    import torch

    # After a space, RoBERTa's tokenizer splits the first word as it splits the others.
    spaced = [f" {text}" for text in texts]
    batch = tokenizer(
        spaced, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
    ).to(encoder.device)
    with torch.no_grad():
        states = torch.nn.functional.normalize(encoder(**batch).last_hidden_state, dim=-1)
    return [rows[real] for rows, real in zip(states, batch.attention_mask.bool(), strict=True)]


def _f1(true: "Tensor", predicted: "Tensor") -> float:
    """Each word takes its best match. Special tokens can be matched, but are not scored."""
    cosines = true @ predicted.T
    recall, precision = cosines[1:-1].amax(1).mean(), cosines[:, 1:-1].amax(0).mean()
    return (2 * precision * recall / (precision + recall)).nan_to_num().item()
