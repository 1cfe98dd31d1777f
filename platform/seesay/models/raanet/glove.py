"""Word vectors from a text file: on each line a word, then its numbers."""

import sys
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence

import fsspec
import numpy as np
import torch
from torch import Tensor

from seesay.errors import SeesayError


def glove_embedding(url: str, words: Sequence[str], width: int) -> Tensor:
    """A row for each of `words`. Those that the file lacks are random, at the others' scale."""
    places = {word: place for place, word in enumerate(words)}
    found: dict[int, np.ndarray] = {}
    try:
        with fsspec.open(url, "rb", compression="infer", expand=False) as file:
            for line, word, numbers in _entries(file, width):
                place = places.get(word.lower())
                # Our words are in lower case, and a cased file may have that spelling further down.
                if place is not None and (place not in found or word == words[place]):
                    found[place] = _vector(line, numbers)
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
