"""One figure for one answer: the question, and attention over picture, history and memories."""

from collections.abc import Mapping, Sequence
from heapq import nlargest

import numpy as np
from PIL import Image, ImageOps

from seesay.dialog import Album, Memory, Prompt
from seesay.models.protocol import Explanation
from seesay.pictures.looks import draw_looks
from seesay.pictures.sheet import BLUE, FAINT, GAP, INK, MUTED, ORANGE, WIDTH, Box, Sheet, percent
from seesay.vision.image import ImageSource, read_image

MOST_TURNS = 12
MOST_MEMORIES = 5
SIDE = 256  # about the pixels that a picture is drawn with
FOUND = {"fill": False, "edgecolor": ORANGE, "linewidth": 2.5}


def draw_explanation(
    explanation: Explanation,
    prompt: Prompt,
    answer: str,
    image: ImageSource | None,
    boxes: Mapping[str, np.ndarray],
    photos: Mapping[int, ImageSource] = {},
) -> Image.Image:
    """`boxes` are the extractor's. Of `photos`, by memory id, only those drawn are decoded.

    If the prompt's turn has a result, the memories in it are marked.
    """
    sheet = Sheet()
    for mark, text, color in ("Q", prompt.turn.question, INK), ("A", answer, BLUE):
        sheet.text(mark, 0, sheet.y, 20, size=14, color=MUTED, weight="bold")
        sheet.y += sheet.text(text, 22, sheet.y, WIDTH - 22, size=14, lines=4, color=color) + 2
    if found := prompt.turn.result.memories if prompt.turn.result else ():
        names = ", ".join(f"#{memory}" for memory in found)
        sheet.rectangle(Box(1, sheet.y + 3, 10, 8), **FOUND)
        sheet.y += sheet.text(f"found by the call: {names}", 22, sheet.y, WIDTH - 22, color=MUTED)
    looks = [look for look in explanation.looks if look.weights]
    if looks or image:
        draw_looks(sheet, looks, read_image(image, SIDE) if image else None, boxes)
    for stage, weights in explanation.memories.items():
        if weights and prompt.dialog.album:
            _draw_memories(sheet, stage, weights, prompt.dialog.album, photos, found)
    if explanation.history and (prompt.round or prompt.dialog.caption):
        _draw_history(sheet, explanation.history, prompt)
    return sheet.render()


def _draw_history(sheet: Sheet, weights: Sequence[float], prompt: Prompt) -> None:
    turns = enumerate(prompt.dialog.turns[: prompt.round], 1)
    rows = [("caption", prompt.dialog.caption or "(none)", "")]
    rows += [(f"turn {number}", turn.question, turn.answer or "") for number, turn in turns]
    candidates = range(0 if prompt.dialog.caption or weights[0] else 1, len(rows))
    drawn = sorted(nlargest(MOST_TURNS, candidates, key=weights.__getitem__))
    note = ""
    if left_out := len(candidates) - len(drawn):
        rest = sum(weights[row] for row in candidates if row not in drawn)
        note = f"the {len(drawn)} most attended; {left_out} more share {percent(rest)}"
    sheet.heading("History", note)
    for row in drawn:
        label, question, answer = rows[row]
        sheet.text(label, 0, sheet.y + 1, 50, size=9, color=MUTED)
        height = max(
            sheet.text(question, 52, sheet.y, 290 if row else 440, lines=2),
            sheet.text(answer, 352, sheet.y, 140, lines=2, color=BLUE),
        )
        track = Box(502, sheet.y + 2, 140, 9)
        sheet.rectangle(track, facecolor=FAINT)
        sheet.rectangle(track._replace(width=track.width * weights[row]), facecolor=BLUE)
        sheet.text(percent(weights[row]), WIDTH, sheet.y, 36, align="right")
        sheet.y += height + 3


def _draw_memories(
    sheet: Sheet,
    stage: str,
    weights: Mapping[int, float],
    album: Album,
    photos: Mapping[int, ImageSource],
    found: Sequence[int],
) -> None:
    in_order = [weights.get(memory.id, 0) for memory in album.memories]
    drawn = sorted(nlargest(MOST_MEMORIES, range(len(in_order)), key=in_order.__getitem__))
    sheet.heading(f"Memories: {stage}", f"all {len(in_order):,} in order, and the most attended")
    strip = Box(0, sheet.y, WIDTH, 24)
    sheet.histogram(in_order, strip)
    pitch = (WIDTH + GAP) / MOST_MEMORIES
    top = strip.y + strip.height + 2 * GAP
    for column, position in enumerate(drawn):
        memory = album.memories[position]
        card = Box(column * pitch, top, pitch - GAP, 0.75 * (pitch - GAP))
        bar = WIDTH * (position + 0.5) / len(in_order), strip.y + strip.height + 1
        sheet.line(bar, (card.x + card.width / 2, card.y - 1))
        bottom = _draw_memory(sheet, memory, in_order[position], photos.get(memory.id), card)
        sheet.y = max(sheet.y, bottom)
        if memory.id in found:
            sheet.rectangle(card, **FOUND)


def _draw_memory(
    sheet: Sheet, memory: Memory, weight: float, photo: ImageSource | None, card: Box
) -> float:
    """Gives where it ends."""
    if photo:
        sheet.picture(ImageOps.pad(read_image(photo, SIDE), card.pixels, color=FAINT), card)
    else:
        sheet.rectangle(card, facecolor=FAINT)
    y = card.y + card.height + 3
    sheet.text(f"#{memory.id}", card.x + card.width, y + 1, 80, size=9, color=MUTED, align="right")
    y += sheet.text(percent(weight), card.x, y, 45, color=BLUE, weight="bold")
    for values in memory.activities, memory.participants, memory.location.values(), [memory.time]:
        if text := ", ".join(values):
            y += sheet.text(text, card.x, y, card.width, size=8.5, lines=2)
    return y
