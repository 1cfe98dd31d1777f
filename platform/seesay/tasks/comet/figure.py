"""An album's part of the figure of attention."""

from collections.abc import Mapping, Sequence
from heapq import nlargest

from PIL import ImageOps

from seesay.dialog import Album, Memory, Result
from seesay.vision.image import ImageSource, read_image
from seesay.viz.canvas import BLUE, FAINT, GAP, MUTED, ORANGE, SIDE, WIDTH, Box, Canvas, percent

MOST_MEMORIES = 5
FOUND = {"fill": False, "edgecolor": ORANGE, "linewidth": 2.5}


def draw_album(
    canvas: Canvas,
    album: Album,
    photos: Sequence[ImageSource],
    weights: Mapping[str, Mapping[int, float]],
    result: Result | None,
) -> None:
    """Only the photos that are drawn are decoded. Those of `result` are marked."""
    if found := result.memories if result else ():
        label = "found by the call: " + ", ".join(f"#{memory}" for memory in found)
        canvas.rectangle(Box(1, canvas.y + 3, 10, 8), **FOUND)
        canvas.y += canvas.text(label, 22, canvas.y, WIDTH - 22, color=MUTED)
    for stage in filter(weights.get, weights):
        _draw_memories(canvas, stage, weights[stage], album, dict(enumerate(photos)), found)


def _draw_memories(
    canvas: Canvas,
    stage: str,
    weights: Mapping[int, float],
    album: Album,
    photos: Mapping[int, ImageSource],
    found: Sequence[int],
) -> None:
    in_order = [weights.get(memory.id, 0) for memory in album.memories]
    drawn = sorted(nlargest(MOST_MEMORIES, range(len(in_order)), key=in_order.__getitem__))
    canvas.heading(f"Memories: {stage}", f"all {len(in_order):,} in order, and the most attended")
    strip = Box(0, canvas.y, WIDTH, 24)
    canvas.histogram(in_order, strip)
    pitch = (WIDTH + GAP) / MOST_MEMORIES
    top = strip.y + strip.height + 2 * GAP
    for column, position in enumerate(drawn):
        memory = album.memories[position]
        card = Box(column * pitch, top, pitch - GAP, 0.75 * (pitch - GAP))
        bar = WIDTH * (position + 0.5) / len(in_order), strip.y + strip.height + 1
        canvas.line(bar, (card.x + card.width / 2, card.y - 1))
        bottom = _draw_memory(canvas, memory, in_order[position], photos.get(position), card)
        canvas.y = max(canvas.y, bottom)
        if memory.id in found:
            canvas.rectangle(card, **FOUND)


def _draw_memory(
    canvas: Canvas, memory: Memory, weight: float, photo: ImageSource | None, card: Box
) -> float:
    """Gives where it ends."""
    if photo:
        canvas.picture(ImageOps.pad(read_image(photo, SIDE), card.pixels, color=FAINT), card)
    else:
        canvas.rectangle(card, facecolor=FAINT)
    y = card.y + card.height + 3
    canvas.text(f"#{memory.id}", card.x + card.width, y + 1, 80, size=9, color=MUTED, align="right")
    y += canvas.text(percent(weight), card.x, y, 45, color=BLUE, weight="bold")
    for values in memory.activities, memory.participants, memory.location.values(), [memory.time]:
        if text := ", ".join(values):
            y += canvas.text(text, card.x, y, card.width, size=8.5, lines=2)
    return y
