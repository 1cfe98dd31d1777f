"""A page that is filled from the top, with plain text in any script. Lengths are in points."""

import unicodedata
from bisect import bisect_right
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path
from PIL import Image

WIDTH, MARGIN, GAP = 680, 20, 10
PIXELS_A_POINT = 2
SIDE = 256  # about the pixels that a picture is drawn with
LINE_HEIGHT = 1.4
HINTING = 1.02  # letters fitted to pixels run a little wider than they measure
INK, MUTED, RULE, FAINT = "#1b2027", "#5d6773", "#b9c0ca", "#e6e9ed"
BLUE, ORANGE = "#2563c4", "#f08c00"

FIRST_FONT = "DejaVu Sans"  # comes with matplotlib
MOST_CHARACTERS_A_LINE = 200


class Box(NamedTuple):
    x: float
    y: float  # downwards
    width: float
    height: float

    @property
    def pixels(self) -> tuple[int, int]:
        return round(self.width * PIXELS_A_POINT), round(self.height * PIXELS_A_POINT)


class Canvas:
    def __init__(self) -> None:
        self.y = 0.0  # all above is taken
        self._figure = Figure(dpi=72 * PIXELS_A_POINT, facecolor="white")
        self._figure.set_layout_engine("none")
        self._axes = self._figure.add_axes((0, 0, 1, 1))
        self._axes.set_axis_off()

    def heading(self, title: str, note: str = "") -> None:
        self.y += GAP
        self.line((0, self.y), (WIDTH, self.y))
        self.y += GAP
        self.text(note, WIDTH, self.y + 2, WIDTH, size=9, color=MUTED, align="right")
        self.y += self.text(title, 0, self.y, WIDTH, size=11, weight="bold") + GAP / 2

    def text(
        self,
        text: str,
        x: float,
        y: float,
        width: float,
        *,
        size: float = 10,
        lines: int = 1,
        color: str = INK,
        weight: str = "normal",
        align: str = "left",
    ) -> float:
        """Gives the height that it took."""
        wrapped = wrap(text, width / HINTING, size, lines, weight)
        for number, line in enumerate(wrapped):
            baseline = y + size * (1 + number * LINE_HEIGHT)
            style = {"font": font_for(line, size, weight), "color": color, "ha": align}
            self._axes.text(x, baseline, line, style, parse_math=False, usetex=False)
        return len(wrapped) * size * LINE_HEIGHT

    def rectangle(self, box: Box, **style: Any) -> None:
        style.setdefault("linewidth", 0)
        self._axes.add_artist(Rectangle((box.x, box.y), box.width, box.height, **style))

    def line(self, start: tuple[float, float], end: tuple[float, float]) -> None:
        self._axes.plot(*zip(start, end, strict=True), color=RULE, linewidth=0.6)

    def picture(self, image: Image.Image, box: Box) -> None:
        extent = box.x, box.x + box.width, box.y + box.height, box.y
        self._axes.imshow(image, extent=extent, aspect="auto", origin="upper")
        self.rectangle(box, fill=False, edgecolor=RULE, linewidth=0.5)

    def histogram(self, weights: list[float], box: Box) -> None:
        """The largest weight fills the box's height."""
        edges = np.linspace(box.x, box.x + box.width, len(weights) + 1)
        bottom = box.y + box.height
        tops = bottom - box.height * np.divide(weights, max(weights) or 1)
        # The outline keeps one bar among thousands visible.
        self._axes.stairs(tops, edges, baseline=bottom, fill=True, fc=BLUE, ec=BLUE, lw=0.4)

    def render(self) -> Image.Image:
        self._figure.set_size_inches((WIDTH + 2 * MARGIN) / 72, round(self.y + 2 * MARGIN) / 72)
        self._axes.set(xlim=(-MARGIN, WIDTH + MARGIN), ylim=(round(self.y + MARGIN), -MARGIN))
        canvas = FigureCanvasAgg(self._figure)
        canvas.draw()
        return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def percent(weight: float) -> str:
    return f"{weight:.0%}" if weight >= 0.0995 else f"{weight:.1%}"


def font_for(text: str, size: float, weight: str = "normal") -> FontProperties:
    families = dict.fromkeys([FIRST_FONT, *filter(None, map(_family_with, text))])
    return FontProperties(family=list(families), size=size, weight=weight)


def wrap(text: str, width: float, size: float, lines: int = 1, weight: str = "normal") -> list[str]:
    """`text` in up to `lines` lines of `width` points. An ellipsis marks what does not fit."""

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
