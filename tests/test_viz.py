"""The figure of `--explain`, judged by its pixels and by the text that reaches matplotlib."""

import numpy as np
import pytest
from matplotlib import colormaps, rc_context
from matplotlib.backends.backend_agg import RendererAgg
from PIL import Image

from seesay.dialog import Album, Dialog, Memory, Prompt, Result, Turn
from seesay.models.interface import AttentionMap, Explanation
from seesay.vision.extractor import grid_boxes
from seesay.viz.figure import draw_explanation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as of a missing glyph

GREY = 100


@pytest.fixture
def written(monkeypatch):
    """Each line that is drawn, with its box in pixels: left, top, right, bottom."""
    lines, draw_text = [], RendererAgg.draw_text

    def record(renderer, gc, x, y, text, font, angle, ismath=False, mtext=None):
        assert not ismath
        width, height, descent = renderer.get_text_width_height_descent(text, font, False)
        lines.append((text, (x, y - height + descent, x + width, y)))
        draw_text(renderer, gc, x, y, text, font, angle, ismath, mtext)

    monkeypatch.setattr(RendererAgg, "draw_text", record)
    return lines


def texts(written):
    return [text for text, _ in written]


def assert_readable(written, figure):
    boxes = np.array([box for _, box in written])
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] <= figure.size).all()
    overlaps = (boxes[:, None, :2] < boxes[None, :, 2:]).all(-1)
    assert np.array_equal(overlaps & overlaps.T, np.eye(len(boxes)))
    assert figure.height < 2 * figure.width


def prompt_after(turns, question="why?", **dialog):
    return Prompt(Dialog("", (*turns, Turn(question)), **dialog), len(turns))


def extent(figure, *colours):
    """Left, top, right and bottom of the areas in these colours."""
    pixels = np.asarray(figure, int)
    found = np.any([(abs(pixels - colour) <= 2).all(-1) for colour in colours], axis=0)
    ys, xs = np.nonzero(found[:-8, :-8] & found[8:, 8:] & found[8:, :-8] & found[4:-4, 4:-4])
    return np.array([xs.min(), ys.min(), xs.max() + 9, ys.max() + 9])


def heat(share):
    return 0.4 * GREY + 0.6 * np.array(colormaps["viridis"](float(share), bytes=True)[:3])


@pytest.mark.parametrize("size", [(640, 480), (30, 3000), (3000, 30), (1, 1)])
@pytest.mark.parametrize(
    ("boxes", "weights", "hottest"),
    [
        (grid_boxes(2, 3), [0, 0, 0, 0, 0, 1], [2 / 3, 0.5, 1, 1]),
        (grid_boxes(2, 3), [0, 1, 0, 0, 0, 0], [1 / 3, 0, 2 / 3, 0.5]),
        ([[0.1, 0.3, 0.6, 0.8], [0, 0, 1, 1]], [1, 0], [0.1, 0.3, 0.6, 0.8]),
    ],
)
def test_heat_lies_on_the_box_of_its_row(written, size, boxes, weights, hottest):
    explanation = Explanation([AttentionMap("first", "rows", weights)])
    picture, where = Image.new("L", size, GREY), {"rows": np.array(boxes)}
    figure = draw_explanation(explanation, prompt_after([]), "so", [picture], where)
    left, top, right, bottom = extent(figure, heat(0), heat(1))
    shares = (extent(figure, heat(1)) - [left, top] * 2) / ([right - left, bottom - top] * 2)
    np.testing.assert_allclose(shares, hottest, atol=0.03)
    assert min(right - left, bottom - top) > 120
    assert_readable(written, figure)


@pytest.mark.parametrize("picture", [None, Image.new("RGB", (9, 9)), Image.new("RGB", (30, 9))])
def test_every_stage_has_a_panel_even_with_no_boxes(written, picture):
    maps = [
        AttentionMap(f"{view} {stage}-attention", view, [0.1, 0.2, 0.3, 0.4])
        for stage in ("self", "cross")
        for view in ("local", "global")
    ]
    boxes = {"global": grid_boxes(2, 2)}
    pictures = [picture] if picture else []
    figure = draw_explanation(Explanation(maps), prompt_after([]), "so", pictures, boxes)
    assert {each.stage for each in maps} <= set(texts(written))
    assert_readable(written, figure)


def test_a_long_history_shows_its_heaviest_turns_and_the_rest_as_one_share(written):
    turns = [Turn(f"question {n}", f"answer {n}") for n in range(1, 51)]
    weights = [0.01] * 51
    weights[0], weights[37] = 0.11, 0.4
    prompt = prompt_after(turns, caption="a kite")
    figure = draw_explanation(Explanation(history=weights), prompt, "so", [], {})
    lines = texts(written)
    assert lines[lines.index("turn 37") :][:4] == ["turn 37", "question 37", "answer 37", "40%"]
    assert lines[lines.index("caption") :][:3] == ["caption", "a kite", "11%"]
    assert "the 12 most attended; 39 more share 39%" in lines
    assert_readable(written, figure)


@pytest.mark.parametrize(
    "text",
    [
        "word " * 20_000,
        "W" * 1000,
        "这张照片里有几只猫？" * 50,
        "ما لون القطة؟ " * 50,
        "a\nb\t\0\udc80🦄",
    ],
    ids=["words", "one word", "Chinese", "Arabic", "controls"],
)
def test_any_text_keeps_to_its_place(written, text):
    album = Album("", (Memory(1, None, text, {"place": text}, (text,), (text,)), Memory(2)))
    prompt = prompt_after([Turn(text, text)] * 2, text, caption=text, album=album)
    explanation = Explanation([], [0.2, 0.3, 0.5], {"utterance": {1: 0.5, 2: 0.5}})
    assert_readable(written, draw_explanation(explanation, prompt, text, [], {}))


def test_text_stays_text_whatever_the_users_matplotlib_settings(written):
    question, answer = r"is $\frac{a$ <b>%s</b> Zoë's, or Ивана?", "a\U0010fffdb"
    arguments = Explanation(), prompt_after([], question), answer, [], {}
    plain = draw_explanation(*arguments)
    assert texts(written) == ["Q", question, "A", "a[U+10FFFD]b"]
    with rc_context({"text.usetex": True, "text.color": "white", "figure.facecolor": "black"}):
        assert draw_explanation(*arguments) == plain


def test_of_a_thousand_memories_the_heaviest_are_shown_with_their_own_photos(written):
    memories = [Memory(5000 - n, participants=(f"person {n}",)) for n in range(1000)]
    heavy = {4990: (0.3, "red"), 4500: (0.2, "lime"), 4001: (0.1, "magenta")}
    weights = {m.id: 0.0 for m in memories} | {4400: 0.25, 4300: 0.15}  # these have no photo
    weights |= {memory: weight for memory, (weight, _) in heavy.items()}
    photos = {5000: b"never decoded"} | {n: Image.new("RGB", (9, 30), heavy[n][1]) for n in heavy}
    in_order = [photos.get(memory.id) for memory in memories]
    prompt = prompt_after([], album=Album("", tuple(memories)))
    prompt = prompt.following(None, Result("SEARCH_FOUND", (4500,)))
    explanation = Explanation(memories={"utterance": weights})
    figure = draw_explanation(explanation, prompt, "so", in_order, {})
    lines, boxes = texts(written), dict(written)
    for memory, (weight, _) in heavy.items():
        assert lines[lines.index(f"#{memory}") :][1:3] == [
            f"{weight:.0%}",
            f"person {5000 - memory}",
        ]
        left, _, right, _ = extent(figure, photos[memory].getpixel((0, 0)))
        assert boxes[f"{weight:.0%}"][0] < left < right < boxes[f"#{memory}"][2]
    assert "found by the call: #4500" in lines
    assert_readable(written, figure)
