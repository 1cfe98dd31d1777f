"""The BLEU of COMET's official scorer, with words split as by nltk's `word_tokenize`.

nltk takes over a second to import, and finds sentences with a model that must be downloaded.
"""

import re
from collections import Counter
from collections.abc import Sequence
from math import exp, log, prod

# A full stop is a word of its own where it ends a sentence. In lower-case text, nltk's model sees
# no end after an initial, a number or an abbreviation that a word follows. To it, "ok" is one.
_ABBREVIATIONS = r"ok|mrs?|ms|dr|st|jr|vs|[ap]\.m|u\.s|u\.s\.a|jan|feb|aug|sept?|oct|nov|dec"
_NO_END = re.compile(rf"(?:^|[^\w'-])(?:[^\W\d]|\d[\d,.-]*|{_ABBREVIATIONS})$")
_FULL_STOP = re.compile(r"(?<!\S)(\S*[^\s.])\.(?=[])}'”’]*(?:\s+(\S)|\s*$))")

_OPENING_QUOTE = re.compile(r"""(?<![^\s(\[{<])(?:"|'')""")
_SET_APART = [
    re.compile(pattern)
    for pattern in (
        r"\.{2,}|--|`+|''|[,:](?!\d)|[][(){}<>;@#$%&*?!«»“”‘’„\u2012-\u2015]",  # punctuation
        r"(?<![\w'])'(?!(?:[smdtn]|ll|re|ve)\b)(?=\w)",  # an opening single quote
        r"(?<=[^'\s])(?:n't|'(?:[smd]|ll|re|ve)?)(?!\S)",  # a clitic, or a closing single quote
        r"\b(?:can(?=not\b)|(?:gim|lem)(?=me\b)|(?:gon|wan)(?=na\b)|got(?=ta\b))",
    )
]


def words(text: str) -> list[str]:
    text = _OPENING_QUOTE.sub("``", text.lower()).replace('"', "''")
    text = _FULL_STOP.sub(_part_full_stop, text)
    for pattern in _SET_APART:
        text = pattern.sub(r" \g<0> ", text)
    return text.split()


def _part_full_stop(match: re.Match[str]) -> str:
    before, after = match.groups("")
    return match[0] if after.isalpha() and _NO_END.search(before) else f"{before} . "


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
