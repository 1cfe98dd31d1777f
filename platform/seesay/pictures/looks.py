"""Attention over a picture: a panel for each stage and feature."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image

from seesay.models.protocol import Look
from seesay.pictures.sheet import FAINT, GAP, MUTED, WIDTH, Box, Sheet, percent

MOST_ASPECT = 3  # a longer picture is squeezed; the model saw it squeezed to a square
MOST_HEIGHT = 220
HEAT_OPACITY = 0.6
MARKED = 3
TAG_WIDTH, TAG_HEIGHT = 28, 12


def draw_looks(
    sheet: Sheet, looks: Sequence[Look], image: Image.Image | None, boxes: Mapping[str, np.ndarray]
) -> None:
    panels: list[Look | None] = [None, *looks] if image else [*looks]
    aspect = float(
        np.clip(image.width / image.height if image else 1, 1 / MOST_ASPECT, MOST_ASPECT)
    )
    columns = min(len(panels), 5 if aspect < 1.2 else 3)
    pitch = (WIDTH + GAP) / max(columns, 3)
    height = min((pitch - GAP) / aspect, MOST_HEIGHT)
    frame = Box(0, 0, height * aspect, height)
    picture = _resized(image, frame.pixels) if image else Image.new("RGB", frame.pixels, FAINT)
    sheet.heading("Picture")
    if any(look.feature in boxes for look in looks):
        _draw_scale(sheet)
    # Where two rows are needed, the plain picture has the first column to itself.
    skipped = int(image is not None and len(panels) > columns)
    for number, look in enumerate(panels):
        row, column = divmod(number - skipped, columns - skipped) if look else (0, -skipped)
        box = frame._replace(x=(column + skipped) * pitch, y=sheet.y + row * (height + 40))
        if look is None:
            sheet.picture(picture, box)
        else:
            _draw_look(sheet, look, picture, boxes.get(look.feature), box, pitch - GAP)
    sheet.y = box.y + height + (32 if looks else 0)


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


def _draw_scale(sheet: Sheet) -> None:
    bar = Box(WIDTH - 88, sheet.y - 17, 60, 7)
    sheet.picture(_coloured(np.linspace(0, 1, 256)[None]), bar)
    sheet.text("attention: 0", bar.x - 4, bar.y - 2, 60, size=9, color=MUTED, align="right")
    sheet.text("peak", WIDTH, bar.y - 2, 28, size=9, color=MUTED, align="right")


def _draw_look(
    sheet: Sheet, look: Look, picture: Image.Image, boxes: np.ndarray | None, box: Box, room: float
) -> None:
    if boxes is None:  # imported features may not say where their rows lie
        sheet.histogram(look.weights, box)
    else:
        sheet.picture(_heat_map(picture, boxes, look.weights), box)
        _mark_heaviest(sheet, boxes, look.weights, box)
    below = box.y + box.height + 3
    below += sheet.text(look.stage, box.x, below, room, size=9.5)
    peak = f"{look.feature} ({len(look.weights)}), peak {percent(max(look.weights))}"
    sheet.text(peak, box.x, below, room, size=8.5, color=MUTED)


def _mark_heaviest(sheet: Sheet, boxes: np.ndarray, weights: Sequence[float], frame: Box) -> None:
    tags: list[Box] = []
    for row in np.argsort(weights)[::-1][:MARKED]:
        if weights[row] < max(1.2 / len(weights), max(weights) / 4):
            break  # it does not stand out
        x0, y0, x1, y1 = boxes[row] * (2 * frame[2:])
        box = Box(frame.x + x0, frame.y + y0, x1 - x0, y1 - y0)
        sheet.rectangle(box, fill=False, edgecolor="white", linewidth=1)
        tag = box._replace(width=TAG_WIDTH, height=TAG_HEIGHT)
        hidden = any(abs(t.x - tag.x) < t.width and abs(t.y - tag.y) < t.height for t in tags)
        if box.width >= tag.width and box.height >= 1.5 * tag.height and not hidden:
            tags.append(tag)
            sheet.rectangle(tag, facecolor="white", zorder=2)
            label, middle = percent(weights[row]), tag.x + tag.width / 2
            sheet.text(label, middle, tag.y + 1, tag.width, size=8, align="center")


def _resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.convert("RGB").resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
