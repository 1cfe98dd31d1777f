"""Sets any text in any script: as plain text, in the machine's fonts, and within a given width."""

import unicodedata
from bisect import bisect_right
from functools import cache

from matplotlib import font_manager
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

FIRST_FONT = "DejaVu Sans"  # comes with matplotlib
MOST_CHARACTERS_A_LINE = 200


def font_for(text: str, size: float, weight: str = "normal") -> FontProperties:
    families = dict.fromkeys([FIRST_FONT, *filter(None, map(_family_with, text))])
    return FontProperties(family=list(families), size=size, weight=weight)


def wrap(text: str, width: float, size: float, lines: int = 1, weight: str = "normal") -> list[str]:
    """`text` in up to `lines` lines of `width` points. An ellipsis marks what has no room."""

    def measure(line: str) -> float:
        font = font_for(line, size, weight)
        return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]

    def fitting(line: str, mark: str = "") -> int:
        ends = range(1, min(len(line), MOST_CHARACTERS_A_LINE) + 1)
        if len(ends) == len(line) and measure(line + mark) <= width:
            return len(line)
        return bisect_right(ends, width, key=lambda end: measure(line[:end] + mark))

    rest = _drawable(" ".join(text.split())[: lines * MOST_CHARACTERS_A_LINE + 1])
    wrapped: list[str] = []
    while (end := fitting(rest)) < len(rest):
        if len(wrapped) == lines - 1:
            return [*wrapped, rest[: fitting(rest, "…")].rstrip() + "…"]
        if (space := rest.rfind(" ", 0, end + 1)) > end / 2:
            end = space
        wrapped.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*wrapped, rest]


def _drawable(text: str) -> str:
    """A character that no font has is written as its code, which says more than an empty box."""
    return "".join(
        character if _family_with(character) else f"[U+{ord(character):04X}]"
        for character in unicodedata.normalize("NFC", text)
    )


@cache
def _family_with(character: str) -> str | None:
    return next((family for family in _families() if ord(character) in _characters(family)), None)


@cache
def _families() -> list[str]:
    """The machine's upright text fonts, those without serifs first."""
    names = {
        font.name
        for font in font_manager.fontManager.ttflist
        if (font.style, font.weight) == ("normal", 400) and "mpl-data" not in font.fname
    }
    return [FIRST_FONT, *sorted(names, key=lambda name: ("Sans" not in name, "Mono" in name, name))]


@cache
def _characters(family: str) -> frozenset[int]:
    file = font_manager.findfont(FontProperties(family=[family]))
    return frozenset(font_manager.get_font(file).get_charmap())
