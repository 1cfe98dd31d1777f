"""RAA-Net's first weights: random ones, and word vectors from a text file such as GloVe's."""

import sys
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence

import fsspec
import numpy as np
import torch
from torch import Tensor, nn

from seesay.errors import SeesayError
from seesay.models.raanet.bert import Bert
from seesay.models.raanet.encoder import VisualReference
from seesay.models.raanet.lstm import PrefixLstm
from seesay.models.raanet.tracker import Tracker


@torch.no_grad()
def initialize(module: nn.Module) -> None:
    """With PyTorch's defaults, the question's signal vanishes on its way."""
    if isinstance(module, Bert):
        return
    for child in module.children():
        initialize(child)
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            module.bias.zero_()
    elif isinstance(module, PrefixLstm):
        from_input, from_state, input_bias, state_bias = module.parameters()
        from_input.normal_(std=from_input.shape[1] ** -0.5)
        for gate in from_state.chunk(4):
            nn.init.orthogonal_(gate)
        input_bias.zero_()
        state_bias.zero_().chunk(4)[1].fill_(1)  # the forget gate starts open
    elif isinstance(module, Tracker):
        module.steer.weight.mul_(0.3)  # a saturated sigmoid learns nothing
        module.sharpen.weight.zero_()
        module.count.weight.normal_(std=2)  # it learns its first words from counts
    elif isinstance(module, VisualReference) and module.attends and not module.tracker:
        # With λ = 1 nothing else keeps its first attention from being all on one region.
        module.query.weight.mul_(0.05)
        module.key.weight.mul_(0.3)


@torch.no_grad()
def favour_tracker(embedding: nn.Embedding, head: nn.Linear | None) -> None:
    """With the usual weights, the model fits the text alone before a tracker learns anything."""
    embedding.weight.mul_(0.3)  # about GloVe's scale: the tracker adds words up
    if head:  # a small head makes e_t saturate for the sake of a confident answer
        head.weight.normal_(std=6 / head.in_features**0.5)


def glove_embedding(url: str, words: Sequence[str], width: int) -> Tensor:
    """A row for each of `words`. Those that the file lacks are random, at the others' scale."""
    indices = {word: index for index, word in enumerate(words)}
    found: dict[int, np.ndarray] = {}
    try:
        with fsspec.open(url, "rb", compression="infer", expand=False) as file:
            for line, word, numbers in _entries(file, width):
                index = indices.get(word.lower())
                # Our words are in lower case, and a cased file may have that spelling further down.
                if index is not None and (index not in found or word == words[index]):
                    found[index] = _vector(line, numbers)
    except Exception as error:  # each file system and each compression has errors of its own
        raise SeesayError(f"model.glove: {url}: {error}") from error
    if not found:
        raise SeesayError(f"model.glove: {url} has none of the training data's words")
    print(f"{url} has {len(found)} of the vocabulary's {len(words)} words", file=sys.stderr)
    known = torch.from_numpy(np.stack(list(found.values())))
    table = torch.randn(len(words), width) * known.square().mean().sqrt()
    table[list(found)] = known
    return table


def _entries(file: Iterable[bytes], width: int) -> Iterator[tuple[int, str, list[bytes]]]:
    first = True
    for number, line in enumerate(file, 1):
        # As bytes and from the right, since some of GloVe's words are, or contain, spaces.
        fields = line.removeprefix(BOM_UTF8).rsplit(maxsplit=-1 if first else width)
        if not fields or (first and len(fields) == 2 and fields[0].isdigit()):
            continue  # blank, or word2vec's count of words and their width
        if len(fields) != width + 1:
            raise ValueError(
                f"line {number} has {len(fields) - 1} values after its word, but model.word_width "
                f"is {width}: give a whole text file of vectors that wide"
            )
        first = False
        yield number, fields[0].strip().decode(errors="replace"), fields[1:]


def _vector(line: int, numbers: Sequence[bytes]) -> np.ndarray:
    try:
        return np.asarray_chkfinite(numbers, dtype=np.float32)
    except ValueError as error:
        raise ValueError(f"line {line}: {error}") from error
