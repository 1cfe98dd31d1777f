"""One figure for one answer: the question, and attention over picture and history."""

from collections.abc import Mapping, Sequence
from heapq import nlargest

import numpy as np
from matplotlib import colormaps
from PIL import Image

from seesay.dialog import Prompt
from seesay.models.interface import AttentionMap, Explanation
from seesay.tasks.comet.figure import draw_album
from seesay.vision.image import ImageSource, read_image
from seesay.viz.canvas import BLUE, FAINT, GAP, INK, MUTED, SIDE, WIDTH, Box, Canvas, percent

MOST_TURNS = 12

MOST_ASPECT = 3  # a longer picture is squeezed; the model saw it squeezed to a square
MOST_HEIGHT = 220
HEAT_OPACITY = 0.6
MARKED = 3
TAG_WIDTH, TAG_HEIGHT = 28, 12


def draw_explanation(
    explanation: Explanation,
    prompt: Prompt,
    answer: str,
    pictures: Sequence[ImageSource],
    boxes: Mapping[str, np.ndarray],
) -> Image.Image:
    """`boxes` are the extractor's."""
    canvas = Canvas()
    for mark, text, color in ("Q", prompt.turn.question, INK), ("A", answer, BLUE):
        canvas.text(mark, 0, canvas.y, 20, size=14, color=MUTED, weight="bold")
        canvas.y += canvas.text(text, 22, canvas.y, WIDTH - 22, size=14, lines=4, color=color) + 2
    maps = [each for each in explanation.maps if each.weights]
    if album := prompt.dialog.album:
        draw_album(canvas, album, pictures, explanation.memories, prompt.turn.result)
    elif maps or pictures:
        draw_maps(canvas, maps, read_image(pictures[0], SIDE) if pictures else None, boxes)
    if explanation.history and (prompt.round or prompt.dialog.caption):
        _draw_history(canvas, explanation.history, prompt)
    return canvas.render()


def _draw_history(canvas: Canvas, weights: Sequence[float], prompt: Prompt) -> None:
    turns = enumerate(prompt.dialog.turns[: prompt.round], 1)
    rows = [("caption", prompt.dialog.caption or "(none)", "")]
    rows += [(f"turn {number}", turn.question, turn.answer or "") for number, turn in turns]
    candidates = range(0 if prompt.dialog.caption or weights[0] else 1, len(rows))
    drawn = sorted(nlargest(MOST_TURNS, candidates, key=weights.__getitem__))
    note = ""
    if left_out := len(candidates) - len(drawn):
        rest = sum(weights[row] for row in candidates if row not in drawn)
        note = f"the {len(drawn)} most attended; {left_out} more share {percent(rest)}"
    canvas.heading("History", note)
    for row in drawn:
        label, question, answer = rows[row]
        canvas.text(label, 0, canvas.y + 1, 50, size=9, color=MUTED)
        height = max(
            canvas.text(question, 52, canvas.y, 290 if row else 440, lines=2),
            canvas.text(answer, 352, canvas.y, 140, lines=2, color=BLUE),
        )
        track = Box(502, canvas.y + 2, 140, 9)
        canvas.rectangle(track, facecolor=FAINT)
        canvas.rectangle(track._replace(width=track.width * weights[row]), facecolor=BLUE)
        canvas.text(percent(weights[row]), WIDTH, canvas.y, 36, align="right")
        canvas.y += height + 3


def draw_maps(
    canvas: Canvas,
    maps: Sequence[AttentionMap],
    image: Image.Image | None,
    boxes: Mapping[str, np.ndarray],
) -> None:
    panels: list[AttentionMap | None] = [None, *maps] if image else [*maps]
    aspect = float(
        np.clip(image.width / image.height if image else 1, 1 / MOST_ASPECT, MOST_ASPECT)
    )
    columns = min(len(panels), 5 if aspect < 1.2 else 3)
    pitch = (WIDTH + GAP) / max(columns, 3)
    height = min((pitch - GAP) / aspect, MOST_HEIGHT)
    frame = Box(0, 0, height * aspect, height)
    picture = _resized(image, frame.pixels) if image else Image.new("RGB", frame.pixels, FAINT)
    canvas.heading("Picture")
    if any(shown.feature in boxes for shown in maps):
        _draw_scale(canvas)
    # Where two rows are needed, the plain picture has the first column to itself.
    skipped = int(image is not None and len(panels) > columns)
    for number, shown in enumerate(panels):
        row, column = divmod(number - skipped, columns - skipped) if shown else (0, -skipped)
        box = frame._replace(x=(column + skipped) * pitch, y=canvas.y + row * (height + 40))
        if shown is None:
            canvas.picture(picture, box)
        else:
            _draw_map(canvas, shown, picture, boxes.get(shown.feature), box, pitch - GAP)
    canvas.y = box.y + height + (32 if maps else 0)


def _heat_map(picture: Image.Image, boxes: np.ndarray, weights: Sequence[float]) -> Image.Image:
    """The picture in grey, and each pixel in the colour of the heaviest box that holds it."""
    heat = np.zeros(picture.size[::-1])
    corners = np.rint(boxes * (2 * picture.size)).astype(int)
    for (x0, y0, x1, y1), weight in zip(corners, weights, strict=True):
        heat[y0:y1, x0:x1] = heat[y0:y1, x0:x1].clip(min=weight)
    colours = _coloured(heat / (max(weights) or 1))
    return Image.blend(picture.convert("L").convert("RGB"), colours, HEAT_OPACITY)


def _coloured(shares: np.ndarray) -> Image.Image:
    return Image.fromarray(colormaps["viridis"](shares, bytes=True)[..., :3])


def _draw_scale(canvas: Canvas) -> None:
    bar = Box(WIDTH - 88, canvas.y - 17, 60, 7)
    canvas.picture(_coloured(np.linspace(0, 1, 256)[None]), bar)
    canvas.text("attention: 0", bar.x - 4, bar.y - 2, 60, size=9, color=MUTED, align="right")
    canvas.text("peak", WIDTH, bar.y - 2, 28, size=9, color=MUTED, align="right")


def _draw_map(
    canvas: Canvas,
    shown: AttentionMap,
    picture: Image.Image,
    boxes: np.ndarray | None,
    box: Box,
    width: float,
) -> None:
    if boxes is None:  # imported features may not say where their rows lie
        canvas.histogram(shown.weights, box)
    else:
        canvas.picture(_heat_map(picture, boxes, shown.weights), box)
        _mark_heaviest(canvas, boxes, shown.weights, box)
    below = box.y + box.height + 3
    below += canvas.text(shown.stage, box.x, below, width, size=9.5)
    peak = f"{shown.feature} ({len(shown.weights)}), peak {percent(max(shown.weights))}"
    canvas.text(peak, box.x, below, width, size=8.5, color=MUTED)


def _mark_heaviest(canvas: Canvas, boxes: np.ndarray, weights: Sequence[float], frame: Box) -> None:
    tags: list[Box] = []
    for row in np.argsort(weights)[::-1][:MARKED].tolist():
        if weights[row] < max(1.2 / len(weights), max(weights) / 4):
            break  # it does not stand out
        x0, y0, x1, y1 = boxes[row] * (2 * frame[2:])
        box = Box(frame.x + x0, frame.y + y0, x1 - x0, y1 - y0)
        canvas.rectangle(box, fill=False, edgecolor="white", linewidth=1)
        tag = box._replace(width=TAG_WIDTH, height=TAG_HEIGHT)
        hidden = any(abs(t.x - tag.x) < t.width and abs(t.y - tag.y) < t.height for t in tags)
        if box.width >= tag.width and box.height >= 1.5 * tag.height and not hidden:
            tags.append(tag)
            canvas.rectangle(tag, facecolor="white", zorder=2)
            label, middle = percent(weights[row]), tag.x + tag.width / 2
            canvas.text(label, middle, tag.y + 1, tag.width, size=8, align="center")


def _resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.convert("RGB").resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
