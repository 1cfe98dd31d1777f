"""`evaluate` on a user's file, with its predictions and report, and `ask` on a folder."""

import csv
import json
import math
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import seesay
from benchmarks.plain import PlainStrategy
from seesay.answer_files import as_csv
from seesay.errors import SeesayError
from seesay.evaluation import Decoding, evaluate
from seesay.inference.generation import generate
from seesay.models.folder import load_model, save_model
from seesay.prepare import prepare
from seesay.shards import ShardSet
from seesay.training.objectives import Likelihood
from seesay.training.optimizer import OptimizerConfig
from seesay_cli.main import main
from tests.data.helpers import noise, write_lines
from tests.toy_corpus import tiny_raanet

COLOURS = "red", "dark blue", "green", "=pink"
MARKUP = "<img src=x onerror=\"document.title='run'\"></h3><script>document.title='run'</script>"
ROWS = [
    {"image": f"{n}.png", "question": question, "answer": answer, "kind": kind}
    for question, answers, kind in [
        ("which colour?", COLOURS, "open"),
        ("is it red?", ("yes", "no", "no", "no"), "closed"),
    ]
    for n, answer in enumerate(answers)
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_vit):
    """A folder with four pictures, their shards, and a model that knows them by heart."""
    folder = tmp_path_factory.mktemp("own")
    for number in range(4):
        noise(number).save(folder / f"{number}.png")
    task = {"dialogs": write_lines(folder / "rows.jsonl", ROWS), "task": "jsonl"}
    [url] = prepare(task | {"features": [f"patches={tiny_vit}"]}, folder / "shards")
    model = tiny_raanet(shards := ShardSet(url), global_features=None, dropout=0, width=32)
    objective = Likelihood(model)
    strategy, batch = PlainStrategy(objective, OptimizerConfig()), objective.collate(list(shards))
    for _ in range(150):
        strategy.step(batch, 0.01)
    save_model(model, folder / "model")
    return folder


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_file_scores_as_its_shards_do(trained, tmp_path):
    model = trained / "model"
    metrics = evaluate(model, trained / "shards", swap_images=True, loss=True)
    assert metrics["accuracy"] + metrics["accuracy_gain"] == 1 > metrics["accuracy"]
    pd.DataFrame(ROWS).rename(columns={"answer": "label"}).to_parquet(tmp_path / "rows.parquet")
    reading = {"images": trained, "columns": {"answer": "label"}}
    assert evaluate(model, tmp_path / "rows.parquet", True, loss=True, **reading) == metrics

    objective = Likelihood(load_model(model, "cpu"))
    batch = objective.collate(list(ShardSet(trained / "shards")))
    with torch.no_grad():
        loss = float(objective(batch)) / batch.targets
    assert metrics["loss"] + metrics["loss_gain"] == pytest.approx(loss, abs=1e-5)


def test_predictions_keep_the_files_order_and_give_each_answers_probability(trained, tmp_path):
    for name in ("out.csv", "out.jsonl", "out.csv", "out.jsonl"):  # and replace their own kind
        file = tmp_path / name
        evaluate(trained / "model", trained / "rows.jsonl", swap_images=True, predictions=file)
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assistant = seesay.load(trained / "model", precision="fp32")
    for row, record, cells in zip(ROWS, records, table(tmp_path / "out.csv"), strict=True):
        assert row.items() < record.items() and record["accuracy"] == 1
        [score] = assistant.rank(trained / row["image"], row["question"], [record["prediction"]])
        assert record["confidence"] == pytest.approx(math.exp(score), rel=1e-4)
        assert cells["answer"] == row["answer"].replace("=", "'=")


@pytest.mark.parametrize("settings", [{"beams": 3}, {"temperature": 3.0, "seed": 1}])
def test_confidence_is_the_models_own_however_the_answer_was_found(trained, settings):
    assistant, asked = seesay.load(trained / "model", precision="fp32"), (trained / "1.png", "red?")
    decoding = Decoding(confidence=True, **settings)
    [turn] = generate(assistant.model, [assistant.prompt(*asked)], decoding=decoding)
    [score] = assistant.rank(*asked, [turn.answer])
    assert math.log(turn.confidence) == pytest.approx(score, abs=1e-4)


def test_the_chosen_option_is_a_prediction(trained, tmp_path):
    rows = [row | {"options": ["no", "yes"], "answer": "yes"} for row in ROWS[4:6]]
    file, out = write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "out.csv"
    evaluate(trained / "model", file, images=trained, predictions=out, report=tmp_path / "a.html")
    assert [(row["prediction"], row["accuracy"]) for row in table(out)] == [
        ("yes", "1"),
        ("no", "0"),
    ]


def test_no_cell_is_a_formula():
    cells = ["=1+1", "+A1", "-2+3", "@SUM(1)", " =1", "\t1", "-2.5", "a=b", 'say "=",\n=1']
    _, *rows = csv.reader(as_csv(["a"], [{"a": cell} for cell in cells]).splitlines(True))
    assert [cell for [cell] in rows] == [f"'{cell}" for cell in cells[:6]] + cells[6:]


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("predictions", "rows.jsonl", "holds something else"),
        ("predictions", "out.txt", r"must end in \.csv or \.jsonl"),
        ("predictions", "rows.jsonl/out.csv", "a file is in the place of its folder"),
        ("report", "index.html", "holds something else"),
    ],
)
def test_other_files_are_refused_before_any_work(trained, tmp_path, option, name, message):
    file = Path(shutil.copy(trained / "rows.jsonl", tmp_path))
    (tmp_path / "index.html").write_text("<!doctype html>mine")
    with pytest.raises(SeesayError, match=message):
        evaluate(tmp_path / "no model", file, **{option: tmp_path / name})


@pytest.mark.system
def test_the_report_shows_wrong_answers_with_their_pictures(trained, tmp_path, browser):
    rows = [row | {"answer": MARKUP} for row in ROWS[:3]] + ROWS[3:]
    rows.append(ROWS[0] | {"question": MARKUP, "answer": "?", "kind": MARKUP, "caption": MARKUP})
    files = {name: tmp_path / name for name in ("out.csv", "out.html")}
    data = write_lines(tmp_path / "rows.jsonl", rows)
    outputs = [f"--predictions={files['out.csv']}", f"--report={files['out.html']}"]
    assert main(["evaluate", str(trained / "model"), data, f"--images={trained}", *outputs]) == 0

    with browser.new_page(viewport={"width": 360, "height": 700}) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(files["out.html"].as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.title() == "Wrong answers on rows.jsonl"
        headings = ["open: 3 of 4 wrong", f"{MARKUP}: 1 of 1 wrong", "closed: 0 of 4 wrong"]
        assert page.locator("h2").all_inner_texts() == headings
        assert page.locator("h3").all_inner_texts() == ["which colour?"] * 3 + [MARKUP]
        surest_first = sorted(table(files["out.csv"])[:3], key=lambda r: -float(r["confidence"]))
        shown = page.eval_on_selector_all("img", "all => all.map(i => [i.alt, i.naturalWidth])")
        assert shown == [[row["image"], 48] for row in (*surest_first, ROWS[0])]


def test_a_report_on_shards_takes_its_pictures_from_images(trained, tmp_path, capsys):
    model, page = (
        tiny_raanet(ShardSet(trained / "shards"), global_features=None),
        tmp_path / "a.html",
    )
    evaluate(model, trained / "shards", report=page)
    assert "<img" not in page.read_text() and "lacks 4 pictures" in capsys.readouterr().err
    evaluate(model, trained / "shards", report=page, images=trained)
    assert page.read_text().count("<img") == 8


@pytest.fixture
def photos(trained, tmp_path):
    folder = tmp_path / "my [photos]"
    (folder / "trip").mkdir(parents=True)
    for number, name in enumerate(["=a.PNG", "café", "trip/c.jpg", os.fsdecode(b"trip/\xe9.png")]):
        shutil.copy(trained / f"{number}.png", folder / name)
    for name in ("broken.jpg", "._café", ".DS_Store", "notes.txt"):
        (folder / name).write_text("no picture")
    (folder / "trip/up").symlink_to(folder)
    os.mkfifo(folder / "pipe.jpg")
    return folder


def test_a_folder_gets_a_row_for_each_picture_that_can_be_read(trained, photos, capsys):
    out = photos / "answers.csv"
    command = ["ask", str(trained / "model"), str(photos), "which colour?"]
    assert main([*command, f"--out={out}"]) == 0
    error, rows = capsys.readouterr().err, table(out)
    assert [row["image"] for row in rows] == ["'=a.PNG", "café", "trip/c.jpg", r"trip/\xe9.png"]
    assert [row["answer"] for row in rows] == [*COLOURS[:3], "'=pink"]
    assert all(0.5 < float(row["confidence"]) <= 1 for row in rows)
    assert "broken.jpg is not a picture" in error and "left out 2 other files" in error
    assert "5/5" in error and "._" not in error

    assert main([*command, "--options", "green", "red"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert (rows[0]["answer"], rows[2]["answer"]) == ("red", "green")


def test_a_folder_is_answered_in_batches(trained, monkeypatch):
    assistant, sizes = seesay.load(trained / "model"), []
    prefill = assistant.model.prefill
    monkeypatch.setattr(assistant.model, "prefill", lambda p: sizes.append(len(p)) or prefill(p))
    pictures = [trained / f"{n % 3}.png" for n in range(40)]
    answers = [turn.answer for turn in assistant.reply_to_each(pictures, "which colour?")]
    assert answers == [COLOURS[n % 3] for n in range(40)] and sizes == [32, 8]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "give the question"),
        (["trip/c.jpg", "?", "--out=a.csv"], "--out goes with a folder"),
        ([".", "?", "--out=labels.csv"], "holds something else"),
        ([".", "?", "--explain=a.png"], "do not go with a folder"),
    ],
)
def test_a_mistake_with_a_folder_gives_one_line(photos, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(photos)
    Path("labels.csv").write_text("image,answer\r\na.png,mine\r\n")
    assert main(["ask", "no model", *arguments]) == 1
    assert message in capsys.readouterr().err
