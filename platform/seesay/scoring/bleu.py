"""The BLEU of COMET's official scorer."""

from collections import Counter
from collections.abc import Sequence
from math import exp, log, prod


def sentence_bleu(true: Sequence[str], predicted: Sequence[str]) -> float:
    """BLEU-4 with smoothing 7 of Chen and Cherry (2014), as nltk 3.10 has it. It can exceed 1."""
    length = len(predicted)
    precisions, zeros = [], 0
    for n in range(1, 6):
        matches: float = (_ngrams(true, n) & _ngrams(predicted, n)).total()
        if not matches and n == 1:
            return 0.0
        if not matches and n <= 4:
            zeros += 1
            matches = log(length) / (5 * 2**zeros)
        precisions.append(matches / max(1, length - n + 1))

    smoothed = [precisions[0] + 1]
    for n in range(4):
        smoothed.append((smoothed[-1] + precisions[n] + precisions[n + 1]) / 3)
    return prod(smoothed[1:]) ** (1 / 4) * min(1, exp(1 - len(true) / length))


def _ngrams(tokens: Sequence[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1))
