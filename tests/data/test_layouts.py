"""One set of questions, in every layout and from every program that people write them with."""

import base64
import csv
import io
import json
import os
import shutil
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seesay.dialog import Turn
from seesay.errors import SeesayError
from seesay.shards import ShardSet
from seesay.tasks.own import Jsonl, Table
from seesay_cli.main import main
from tests.data.helpers import LFS_POINTER, noise, write_json, write_lines

ROWS = [
    {"image": "img/a.png", "question": 'Is it "red", or\nblue?', "answer": "None", "kind": "open"},
    {"image": "img/a.png", "question": "Où; quoi?", "answer": "007", "kind": "open"},
    {"image": "img/b.png", "question": "Is it?", "answer": "N/A", "kind": "closed"},
]
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    (tmp_path / "img").mkdir()
    for number, name in enumerate("ab"):
        noise(number).save(tmp_path / f"img/{name}.png")


def read(path, **settings):
    reading = Jsonl(dialogs=str(path), **settings).read("")
    assert not reading.faults
    return reading


def seen(reading):
    """Each dialog's picture and turns."""
    return [(reading.picture(d.image).read_bytes(), d.turns) for d in reading.dialogs.values()]


def expected(folder):
    turns = [(Turn(row["question"], row["answer"], kind=row["kind"]),) for row in ROWS]
    return list(zip([(folder / row["image"]).read_bytes() for row in ROWS], turns, strict=True))


def only_turn(tmp_path, **values):
    path = write_lines(tmp_path / "own.jsonl", [{"image": "img/a.png", "question": "?"} | values])
    [dialog] = read(path).dialogs.values()
    return dialog.turns[0]


WRITTEN = {
    **{
        f"{orient}.json": FRAME.to_json(orient=orient).encode()
        for orient in ("records", "columns", "index", "split", "table")
    },
    "lines.jsonl": FRAME.to_json(orient="records", lines=True).encode(),
    "lists.json": json.dumps(FRAME.to_dict("list")).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1).encode(),
    "index.csv": FRAME.to_csv().encode(),
    "quoted.CSV": FRAME.to_csv(quoting=csv.QUOTE_ALL).encode(),
    "tabs.tsv": FRAME.to_csv(sep="\t").encode(),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "german.csv": f"sep=;\n{FRAME.to_csv(sep=';', index=False)};;;\n".encode(),
    "unicode.tsv": FRAME.to_csv(sep="\t").encode("utf-16"),
    "titled.csv": f"Our labels,,,\n,,,\n{CSV}\n,,,\n".encode(),
    "headers.csv": CSV.replace("image,question,answer", "File Name, Question ,ANSWER").encode(),
    "kinds.csv": CSV.replace("007,open", "007, OPEN ").encode(),
    "joined.csv": b"".join(part.to_csv().encode("utf-8-sig") for part in (FRAME[:1], FRAME[1:])),
    "plain.parquet": FRAME.to_parquet(),
    "categories.parquet": FRAME.astype("category").to_parquet(),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_every_way_of_saving_gives_the_same_questions(tmp_path, name):
    (tmp_path / name).write_bytes(WRITTEN[name])
    assert seen(read(tmp_path / name)) == expected(tmp_path)


@pytest.mark.parametrize("form", [bytes, lambda data: {"bytes": data, "path": "image.png"}])
def test_pictures_inside_parquet_are_told_apart_by_content(tmp_path, form):
    rows = [row | {"image": form((tmp_path / row["image"]).read_bytes())} for row in ROWS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "inside.parquet")
    reading = read(tmp_path / "inside.parquet")
    assert seen(reading) == expected(tmp_path)
    [unpacked] = {reading.picture(dialog.image).parent for dialog in reading.dialogs.values()}
    assert len(list(unpacked.iterdir())) == 2
    del reading
    assert not unpacked.exists()


@pytest.mark.parametrize(
    ("column", "text"),
    [(pa.array([2.0]), "2"), (pa.array([0.1], pa.float32()), "0.1"), (pa.array([False]), "false")],
)
def test_typed_columns_count_as_their_text(tmp_path, column, text):
    pq.write_table(pa.table({"question": ["?"], "answer": column}), tmp_path / "a.parquet")
    [dialog] = read(tmp_path / "a.parquet", text_only=True).dialogs.values()
    assert dialog.turns[0].answer == text


def test_class_labels_of_hugging_face_get_their_names(tmp_path):
    features = {"answer": {"names": ["no", "yes"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"question": ["?"], "answer": [1]}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    [dialog] = read(tmp_path / "a.parquet", text_only=True).dialogs.values()
    assert dialog.turns[0].answer == "yes"


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_gap_is_a_fault_and_never_the_answer_nan(tmp_path, name):
    frame = FRAME.assign(answer=[1.5, np.nan, 0], kind=np.nan)
    lines = "\n".join(map(json.dumps, frame.to_dict("records")))
    data = {"a.csv": frame.to_csv().encode(), "a.jsonl": lines.encode()}
    (tmp_path / name).write_bytes(data.get(name) or frame.to_parquet())
    reading = Table(dialogs=str(tmp_path / name)).read("")
    assert [fault.text for fault in reading.faults] == ["it has no answer"]
    assert [(float(t.answer), t.kind) for _, [t] in seen(reading)] == [(1.5, None), (0, None)]


SEVERAL = ["it's red", "pink", "pink"]


@pytest.mark.parametrize(
    "values",
    [
        {"answers": SEVERAL},
        {"answer": SEVERAL},
        {"answers": [{"answer": text, "answer_id": n} for n, text in enumerate(SEVERAL)]},
    ],
)
def test_several_answers_are_kept_and_the_commonest_is_learnt(tmp_path, values):
    assert only_turn(tmp_path, **values) == Turn("?", "pink", answers=tuple(SEVERAL))
    assert only_turn(tmp_path, answers=SEVERAL, multiple_choice_answer="x").answer == "x"


@pytest.mark.parametrize("column", ["answer", "answers"])
@pytest.mark.parametrize("cell", [SEVERAL, np.array(SEVERAL), np.array(SEVERAL * 9)])
def test_lists_in_cells_are_read_as_pandas_prints_them(tmp_path, column, cell):
    pd.DataFrame([{"question": "?", column: cell}]).to_csv(tmp_path / "a.csv")
    [dialog] = read(tmp_path / "a.csv", text_only=True).dialogs.values()
    assert dialog.turns[0].answers == tuple(cell)


@pytest.mark.parametrize("answer", ['["cat", "dog"]', "[1, 2, 30, 40]", "[unclear]"])
def test_an_answer_that_is_json_stays_text(tmp_path, answer):
    pd.DataFrame([{"question": "?", "answer": answer}]).to_csv(tmp_path / "a.csv")
    [dialog] = read(tmp_path / "a.csv", text_only=True).dialogs.values()
    assert dialog.turns == (Turn("?", answer),)


def said(*texts, keys=("role", "content"), speakers=("user", "assistant")):
    return [dict(zip(keys, (speakers[n % 2], t), strict=True)) for n, t in enumerate(texts)]


def llava(*texts):
    return said(*texts, keys=("from", "value"), speakers=("human", "gpt"))


ASKED = {"type": "text", "text": "Who?"}
CHATS = {
    "LLaMA-Factory": {"messages": said("<image>Who?", "Jo"), "images": ["img/a.png"]},
    "parts": {"messages": said([{"type": "image", "image": "img/a.png"}, ASKED], "Jo")},
    "TRL": {
        "messages": said([ASKED, {"type": "image", "text": None}], [ASKED | {"text": "Jo"}]),
        "images": [{"path": "img/a.png", "bytes": None}],
    },
    "OpenAI": {
        "messages": said([{"type": "image_url", "image_url": {"url": "img/a.png"}}, ASKED], "Jo")
    },
    "a list of one": {"conversations": llava("<image>\nWho?", "Jo"), "image": ["img/a.png"]},
    "a system turn": {
        "conversations": [{"from": "system", "value": "Be brief."}, *llava("Who?", "Jo")],
        "image": "img/a.png",
    },
}


@pytest.mark.parametrize("name", CHATS)
def test_chats_with_repeated_ids(tmp_path, name):
    reading = read(write_json(tmp_path / "chats.json", [CHATS[name] | {"id": "07"}] * 2))
    assert seen(reading) == [((tmp_path / "img/a.png").read_bytes(), (Turn("Who?", "Jo"),))] * 2
    system = "Be brief." if name == "a system turn" else ""
    assert [(d.id, d.system) for d in reading.dialogs.values()] == [
        ("07", system),
        ("07#2", system),
    ]


def test_a_picture_with_no_question_asks_for_a_description(tmp_path):
    data = (tmp_path / "img/b.png").read_bytes()
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    records = [
        {"image": "img/b.png", "conversations": llava("<image>", "A box.")},
        {"messages": said([{"type": "image_url", "image_url": url}], "A box.")},
    ]
    found = seen(read(write_lines(tmp_path / "own.jsonl", records)))
    assert found == [(data, (Turn("Describe the picture.", "A box."),))] * 2


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": ["img/a.png", "img/b.png"]}, "it has 2 pictures"),
        ({"image": "https://example.org/a.png"}, "web address"),
        ({"image": "x" * 5000}, "too long"),
        ({"image": "img/A.png"}, "could be 'a.PNG' or 'a.png'"),
        ({"messages": said([{"type": "video"}], "?")}, "a part of type 'video'"),
        ({"Answer": "other"}, "answer is given twice"),
    ],
)
def test_what_cannot_be_used_says_why(tmp_path, values, cause):
    noise(5).save(tmp_path / "img/a.PNG")
    [fault] = Jsonl(dialogs=write_json(tmp_path / "a.json", [ROWS[0] | values])).read("").faults
    assert cause in fault.text


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ("IMG_1.HEIC", "img_1.heic"),
        ("Pets/IMG_1.JPG", r"pets\IMG_1.jpg"),
        ("17.jpeg", 17),
        ("scan 1.2.png", "scan 1.2"),
        (unicodedata.normalize("NFD", "café.png"), "café.png"),
        ("Screenshot 9.41\u202fAM.png", "Screenshot 9.41 AM.png"),
        (" a\\b [1]*?#%20\n.png ", " a\\b [1]*?#%20\n.png "),
        (os.fsdecode(b"caf\xe9.png"), os.fsdecode(b"caf\xe9.png")),
        ("~draft.png", "~draft.png"),
        ("home/me.png", "~/me.png"),
        ("a b.png", "file://{}/a%20b.png"),
    ],
)
def test_a_picture_is_found_under_the_name_that_people_type(
    tmp_path, monkeypatch, prepared, tiny_vit, stored, typed
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / stored).parent.mkdir(exist_ok=True)
    shutil.copy(tmp_path / "img/b.png", tmp_path / stored)
    typed = typed.format(tmp_path) if isinstance(typed, str) else typed
    path = write_json(tmp_path / "own.json", [ROWS[0] | {"image": typed}])
    assert seen(read(path))[0][0] == (tmp_path / "img/b.png").read_bytes()
    assert len(prepared("jsonl", dialogs=path, features=[f"cls={tiny_vit}"])) == 1


def test_the_command_maps_columns_and_expands_the_home_folder(tmp_path, monkeypatch, tiny_vit):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(tiny_vit, tmp_path / "vit")
    names = {"image": "Scan", "question": "answer", "answer": "question", "kind": "type"}
    FRAME.rename(columns=names).to_csv(tmp_path / "labels.txt")
    columns = [f"{role}={name}" for role, name in names.items()]
    places = ["~/labels.txt", "--images=~", "--out=~/out [1]", "--features", "cls=~/vit"]
    assert main(["prepare", "table", *places, "--columns", *columns]) == 0
    assert [d.turns for d in ShardSet("~/out [1]")] == [turns for _, turns in expected(tmp_path)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_file_that_fits_no_layout_gets_one_message(tmp_path, prepared, name):
    frame, file = pd.DataFrame([{"pic": "img/a.png", "q": "?", "a": "no"}] * 3000), io.BytesIO()
    frame.to_json(file, orient="records", lines=name == "a.jsonl")
    data = {"a.csv": frame.to_csv(index=False).encode(), "a.parquet": frame.to_parquet()}
    (tmp_path / name).write_bytes(data.get(name, file.getvalue()))
    with pytest.raises(SeesayError, match=r"'pic', 'q', 'a'.*question and answer.*--columns") as e:
        prepared("jsonl", dialogs=tmp_path / name)
    assert "\n" not in str(e.value)
    columns = {"question": "q", "answer": "a"}
    with pytest.raises(SeesayError, match=r"not named among 'pic', 'q', 'a' \(--columns image="):
        prepared("jsonl", dialogs=tmp_path / name, columns=columns)
    with pytest.raises(SeesayError, match="has no 'sort', which --columns names as the kind"):
        read(tmp_path / name, columns=columns | {"kind": "sort"})


def test_many_faults_of_one_cause_are_one_line(tmp_path, prepared):
    rows = [ROWS[0] | {"image": f"{name}.png"} for name in map(hex, range(2000))]
    rows += [ROWS[0] | {"answer": ""}] * 2 + [ROWS[0]]
    with pytest.raises(SeesayError) as error:
        prepared("jsonl", dialogs=write_lines(tmp_path / "a.jsonl", rows))
    total, empty, missing, _ = str(error.value).splitlines()
    assert total == "2,002 records:"
    assert empty.endswith("line 2001: it has no answer (2 records like this: also line 2002)")
    assert missing.endswith("directory (2,000 records like this: also line 2, line 3, …)")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", CSV.encode("cp1252"), "line 4: byte 0xf9 is not UTF-8"),
        ("a.csv", b'question,answer\n"open,yes\n?,no\n', "line 2: unexpected end of data"),
        ("a.csv", b"question,answer\nred, or blue?,red\n", "line 2: it has 3 cells under 2"),
        ("a.csv", b"question,answer\n", "holds no dialogs"),
        ("a.xlsx", b"PK", "save its sheet as CSV"),
        ("a.parquet", FRAME.to_parquet()[:-9], r"a\.parquet: .*corrupted"),
        ("a.parquet", LFS_POINTER.encode(), "Git LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_table_names_the_place(tmp_path, prepared, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(SeesayError, match=cause):
        prepared("table", dialogs=tmp_path / name, text_only=True)


def test_vqa_rad_is_read_as_published(shared_data):
    folder = shared_data / "vqa-rad"
    dialogs = read(folder / "testset.json", images=str(folder / "images")).dialogs.values()
    kinds = [turn.kind for dialog in dialogs for turn in dialog.turns]
    assert (len(dialogs), kinds.count("CLOSED"), kinds.count("OPEN")) == (451, 272, 179)
