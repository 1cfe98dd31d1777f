"""A page that is filled from the top, and is as long as its content. Lengths are in points."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from seesay.pictures.text import font_for, wrap

WIDTH, MARGIN, GAP = 680, 20, 10
PIXELS_A_POINT = 2
LINE_HEIGHT = 1.4
HINTING = 1.02  # letters fitted to pixels run a little wider than they measure
INK, MUTED, RULE, FAINT = "#1b2027", "#5d6773", "#b9c0ca", "#e6e9ed"
BLUE, ORANGE = "#2563c4", "#f08c00"


class Box(NamedTuple):
    x: float
    y: float  # downwards
    width: float
    height: float

    @property
    def pixels(self) -> tuple[int, int]:
        return round(self.width * PIXELS_A_POINT), round(self.height * PIXELS_A_POINT)


class Sheet:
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
            look = {"font": font_for(line, size, weight), "color": color, "ha": align}
            self._axes.text(x, baseline, line, look, parse_math=False, usetex=False)
        return len(wrapped) * size * LINE_HEIGHT

    def rectangle(self, box: Box, **look: Any) -> None:
        look.setdefault("linewidth", 0)
        self._axes.add_artist(Rectangle((box.x, box.y), box.width, box.height, **look))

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
