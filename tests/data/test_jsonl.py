import json

import pytest

from seesay.dialog import Dialog, Turn
from seesay.errors import SeesayError
from tests.data.helpers import record, write_json, write_lines

RECORDS = [
    record("a.1", "pets/cat.jpg", caption="two\u2028lines </s>"),
    record("7", turns=[{"question": "How much?", "answer": "2.50", "options": ["1", "2.50"]}]),
]
CLEAN = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in RECORDS)
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "blank lines": f"\n \n{CLEAN}\n".replace("}\n{", "}\n\n{").encode(),
    "no last newline": CLEAN.strip().encode(),
    "joined files": b"".join(line.encode("utf-8-sig") + b"\n" for line in CLEAN.split("\n")[:2]),
    "a list": json.dumps(RECORDS, indent=2).encode(),
    "capital keys": CLEAN.replace('"caption"', '"Caption"')
    .replace('"answer"', '"ANSWER"')
    .encode(),
    "numbers": CLEAN.replace('"2.50"', "2.50").replace('"7"', "7").replace('"1"', "1").encode(),
    "windows paths": CLEAN.replace("pets/", r".\\pets\\").encode(),
    "spaces": CLEAN.replace("How much?", " How much? ").encode(),
    "other keys": CLEAN.replace('{"id"', '{"source": {"by": null}, "id"').encode(),
}


def test_the_designed_layout(tmp_path, prepared):
    path = write_lines(tmp_path / "own.jsonl", RECORDS)
    assert list(prepared("jsonl", dialogs=path, text_only=True)) == [
        Dialog("a.1", (Turn("What is it?", "a café"),), "pets/cat.jpg", "two\u2028lines </s>"),
        Dialog("7", (Turn("How much?", "2.50", ("1", "2.50"), answer_index=1),), "0.png"),
    ]


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them_give_the_same_shards(tmp_path, prepared, way):
    (tmp_path / "saved").write_bytes(SAVED[way])
    clean = prepared("jsonl", dialogs=write_lines(tmp_path / "clean", RECORDS), text_only=True)
    saved = prepared("jsonl", dialogs=tmp_path / "saved", text_only=True)
    assert saved.fingerprint == clean.fingerprint


def llava(*messages):
    return {
        "id": 3,
        "image": "a.jpg",
        "conversations": [{"from": f, "value": v} for f, v in messages],
    }


@pytest.mark.parametrize("write", [write_json, write_lines])
def test_llava_conversations(tmp_path, prepared, write):
    talk = llava(
        ("human", "<image>\nWho?"), ("gpt", "Jo"), ("human", "Age?\n<image>"), ("gpt", "4")
    )
    [dialog] = prepared("jsonl", dialogs=write(tmp_path / "llava.json", [talk]), text_only=True)
    assert dialog == Dialog("3", (Turn("Who?", "Jo"), Turn("Age?", "4")), "a.jpg")


def test_real_visdial_as_text(shared_data, prepared):
    path = shared_data / "visdial/val_dialogs_text.json"
    shards = prepared("jsonl", dialogs=path, text_only=True)
    for ours, theirs in zip(shards, json.loads(path.read_text()), strict=True):
        lines = [ours.caption] + [f"{turn.question} {turn.answer}" for turn in ours.turns]
        assert [line.split() for line in lines] == [line.split() for line in theirs["dialog"]]


BROKEN = {
    '{"id": "cut", "turns": [': "not JSON at column 25",
    json.dumps(record("ok")): "duplicate id 'ok', first at",
    json.dumps(record("a", turns=[])): "the dialog has no turns",
    json.dumps(record("b", turns=[{"question": "?", "anwser": "x"}])): "turn 1 has no answer",
    json.dumps(record("c", turns=[{"question": " ", "answer": "x"}])): "an empty question",
    json.dumps(
        record("d", turns=[{"question": "?", "answer": "x", "options": ["y"]}])
    ): "not among",
    json.dumps(record("e", captoin="x")): "unknown key 'captoin': is it 'caption'?",
    json.dumps(record("f", caption="\ud83d")): "surrogates not allowed",
    json.dumps(record("g", turns=[{"question": "?", "answer": {}}])): "is an object, not text",
    json.dumps(llava(("human", "?"), ("human", "?"))): "message 2 is from 'human', not 'gpt'",
    json.dumps(llava(("human", "?"))): "the last question has no answer",
    "[" * 100_000: "nested too deeply",
    "42": "must be an object",
}


def test_all_broken_records_are_listed_and_dropped_only_on_request(tmp_path, prepared, capsys):
    path = tmp_path / "own.jsonl"
    write_lines(path, [record("ok"), "", *BROKEN])
    path.write_bytes(
        path.read_bytes() + json.dumps(record("h"), ensure_ascii=False).encode("cp1252")
    )
    causes = [*BROKEN.values(), "0xe9 is not UTF-8"]
    with pytest.raises(SeesayError, match="--skip-bad") as error:
        prepared("jsonl", dialogs=path, text_only=True)
    lines = str(error.value).splitlines()[1:-1]
    for number, (line, cause) in enumerate(zip(lines, causes, strict=True), 3):
        assert f"own.jsonl, line {number}: " in line and cause in line
    assert list(tmp_path.iterdir()) == [path]

    shards = prepared("jsonl", dialogs=path, text_only=True, skip_bad=True)
    assert ([dialog.id for dialog in shards], shards.manifest.skipped) == (["ok"], len(causes))
    assert capsys.readouterr().err.splitlines()[1:] == lines
