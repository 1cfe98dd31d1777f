import re
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

from seesay.dialog import Dialog, Turn
from seesay.prepare import prepare
from seesay.shards import ShardSet
from seesay.tasks.mnist_dialog import MnistDialog
from seesay.vision import Extractor, read_image
from tests.data.helpers import noise, same_features, write_json

COUNTS = [
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten",
    "eleven", "twelve", "thirteen", "fourteen", "fifteen",
]  # fmt: skip
LOOKS = {
    **dict.fromkeys("0123456789", "number"),
    **dict.fromkeys(["red", "blue", "green", "violet", "brown"], "color"),
    **dict.fromkeys(["white", "cyan", "salmon", "yellow", "silver"], "background"),
    **dict.fromkeys(["flat", "stroke"], "style"),
}
STEPS = {"left of": (0, -1), "right of": (0, 1), "above": (-1, 0), "below": (1, 0)}


def solve(scene, questions):
    """From the text alone: each answer, whether it needed the history, and the fact it gives."""
    board = {divmod(cell, scene.grid): digit for cell, digit in enumerate(scene.digits)}

    def having(phrase, cells):
        [value] = [w for w in re.findall(r"\d|[a-z]+", phrase) if w in LOOKS]
        return value, [cell for cell in cells if getattr(board[cell], LOOKS[value]) == value]

    picked = []
    for question in questions:
        if count := re.fullmatch(r"how many (.+) are (there|among them)\?", question):
            refers = count[2] == "among them"
            assert not refers or len(picked) > 1
            cells = picked if refers else list(board)
            value, picked = having(count[1], cells)
            yield COUNTS[len(picked)], refers, {(cell, value) for cell in cells}
            continue
        asked = re.fullmatch(r"what is (?:its (\w+)|the (\w+) of the (.+))\?", question)
        name, step = asked[1] or asked[2], re.fullmatch(r"digit (.+) it", asked[3] or "")
        if asked[3] and not step:
            _, picked = having(asked[3], board)
        [(row, column)] = picked  # or the reference is ambiguous
        down, across = STEPS[step[1]] if step else (0, 0)
        picked = [(row + down, column + across)]
        facts = {(picked[0], value) for value in LOOKS if LOOKS[value] == name}
        yield getattr(board[picked[0]], name), bool(asked[1] or step), facts


@pytest.fixture(scope="module", params=[2, 4])
def generated(request):
    source = MnistDialog(grid=request.param, train=1000)
    return source, source.scenes("train"), list(source.read("train").dialogs.values())


def test_an_independent_solver_agrees_and_nothing_is_asked_twice(generated):
    _, scenes, dialogs = generated
    assert len({dialog.id for dialog in dialogs}) == 3000
    for dialog in dialogs:
        solved = solve(scenes[dialog.image], [turn.question for turn in dialog.turns])
        answers, refers, facts = zip(*solved, strict=True)
        assert answers == tuple(turn.answer for turn in dialog.turns)
        assert len(answers) == 10 and sum(refers) >= 5
        assert all(new - set().union(*facts[:n]) for n, new in enumerate(facts))
        assert set(answers) <= {*COUNTS, *LOOKS}
    assert len({*COUNTS, *LOOKS}) == 38


def test_the_question_alone_is_a_poor_guide(generated):
    source, _, dialogs = generated
    answers = defaultdict(Counter)
    for turn in (turn for dialog in dialogs for turn in dialog.turns):
        answers[turn.question][turn.answer] += 1
    best = sum(max(counts.values()) for counts in answers.values()) / (10 * len(dialogs))
    assert best <= {2: 0.50, 4: 0.42}[source.grid]


def test_splits_share_no_handwriting():
    source = MnistDialog(train=500, val=500, test=500)
    train, val, test = (
        {(d.number, d.sample) for scene in source.scenes(split).values() for d in scene.digits}
        for split in source.splits()
    )
    assert len(train | val | test) == len(train) + len(val) + len(test) > 4000


def test_the_seed_decides_the_dialogs():
    source = MnistDialog(train=3)
    assert source.read("train").dialogs == replace(source, val=9).read("train").dialogs
    assert source.read("train").dialogs != replace(source, seed=1).read("train").dialogs


@pytest.fixture(scope="module")
def with_features(tmp_path_factory):
    source = MnistDialog(grid=2, train=800, val=0, test=100, dialogs_per_image=1)
    folder = tmp_path_factory.mktemp("mnist")
    assert prepare(source, folder) == [f"{folder}/train", f"{folder}/test"]
    return source, folder


@pytest.mark.parametrize(("feature", "width"), [("patches", 768), ("grid", 128)])
def test_a_linear_probe_reads_each_cell(with_features, feature, width):
    source, folder = with_features

    def cells(split):
        shards, scenes = ShardSet(folder / split), source.scenes(split)
        assert (shards.features[feature].width, shards.features[feature].grid) == (width, (2, 2))
        rows = np.concatenate([dialog.features[feature] for dialog in shards]).astype(float)
        return rows, np.array([d[:4] for dialog in shards for d in scenes[dialog.image].digits])

    (train, known), (test, hidden) = cells("train"), cells("test")
    train, test = ((rows - train.mean(0)) / (train.std(0) + 1e-3) for rows in (train, test))
    for column, least in enumerate([0.8, 0.85, 0.95, 0.95]):  # number, colour, background, style
        values = np.unique(known[:, column])
        targets = known[:, column, None] == values
        weights = np.linalg.solve(train.T @ train + 10 * np.eye(width), train.T @ targets)
        assert np.mean(values[(test @ weights).argmax(1)] == hidden[:, column]) >= least


def test_a_kept_picture_gives_its_stored_features_when_served(with_features):
    folder = with_features[1] / "test"
    shards = ShardSet(folder)
    [dialog] = shards.read([15])
    [served] = Extractor(shards.features)([read_image(folder / "images" / dialog.image)])
    assert {rows.dtype for rows in served.values()} == {np.dtype("float16")}
    same_features(served, dialog.features, rtol=2e-3, atol=2e-3)


def test_the_published_layout(tmp_path, prepared, tiny_vit):
    def example(image, kind):
        return {"img": image, "qa": [{"question": "q ?", "answer": "two", "metaInfo": [kind, 1]}]}

    examples = {"validExamples": [example(7, "Qb"), example(7, "Qd")], "testExamples": []}
    write_json(tmp_path / "dataset.json", examples)
    (tmp_path / "imgs/valid").mkdir(parents=True)
    noise(0).save(tmp_path / "imgs/valid/00007.jpg")
    shards = prepared("mnist-dialog-published", folder=tmp_path, features=[f"cls={tiny_vit}"])
    assert shards.url.endswith("/val")
    assert list(shards) == [
        Dialog("val-00007-0", (Turn("q ?", "two", kind="count"),), "valid/00007.jpg"),
        Dialog("val-00007-1", (Turn("q ?", "two", kind="neighbour"),), "valid/00007.jpg"),
    ]
