import json
import shutil

import pytest

from seesay.errors import SeesayError
from tests.data.helpers import LFS_POINTER, noise, write_json


def visdial(dialogs, split="train"):
    data = {"questions": ["is it red", "why?"], "answers": ["yes", "no", "yes"], "dialogs": dialogs}
    return {"version": "0.9", "split": split, "data": data}


def dialog(image_id, **changes):
    entry = {"question": 0, "answer": 2, "answer_options": [0, 1, 2], "gt_index": 2} | changes
    return {"image_id": image_id, "caption": "a bus", "dialog": [entry]}


def test_real_val_dialogs_match_their_files(shared_data, prepared):
    path = shared_data / "visdial/visdial_1.0_val.json"
    dense_path = shared_data / "visdial/visdial_1.0_val_dense_annotations.json"
    dialogs = list(prepared("visdial", dialogs=path, dense=dense_path, text_only=True))
    data = json.loads(path.read_text())["data"]
    questions, answers = ([t.strip() for t in data[name]] for name in ("questions", "answers"))
    for ours, theirs in zip(dialogs, data["dialogs"], strict=True):
        assert (ours.id, ours.caption) == (str(theirs["image_id"]), theirs["caption"].strip())
        for turn, entry in zip(ours.turns, theirs["dialog"], strict=True):
            assert turn.question == questions[entry["question"]] + "?"
            assert turn.options == tuple(answers[n] for n in entry["answer_options"])
            assert (turn.answer, turn.answer_index) == (answers[entry["answer"]], entry["gt_index"])
    assert {
        (int(d.id), number): list(turn.relevance)
        for d in dialogs
        for number, turn in enumerate(d.turns, 1)
        if turn.relevance
    } == {
        (entry["image_id"], entry["round_id"]): entry["gt_relevance"]
        for entry in json.loads(dense_path.read_text())
    }


def test_real_test_dialogs_are_short_and_hide_their_last_answer(shared_data, prepared):
    path = shared_data / "visdial/visdial_1.0_test.json"
    dialogs = list(prepared("visdial", dialogs=path, text_only=True))
    assert len(dialogs) == 50 and len({len(d.turns) for d in dialogs}) > 5
    for *earlier, last in (d.turns for d in dialogs):
        assert (last.answer, len(last.options)) == (None, 100)
        assert all(turn.answer and not turn.options for turn in earlier)


def test_photos_are_found_under_each_splits_names(tmp_path, prepared, tiny_vit):
    names = ["a/train2014/COCO_train2014_", "b/COCO_val2014_", "b/", "b/VisualDialog_val2018_"]
    for seed, (name, number) in enumerate(zip(names, [1, 2, 3, 1], strict=True)):
        path = tmp_path / f"{name}{number:012d}.JPG"
        path.parent.mkdir(parents=True, exist_ok=True)
        noise(seed).save(path)
    settings = {
        "images": [str(tmp_path / "a"), str(tmp_path / "b")],
        "features": [f"cls={tiny_vit}"],
    }
    train = write_json(tmp_path / "train.json", visdial([dialog(1), dialog(2), dialog(3)]))
    val = write_json(tmp_path / "val.json", visdial([dialog(1)], "val2018"))
    dialogs = [d for file in (train, val) for d in prepared("visdial", dialogs=file, **settings)]
    assert len({d.features["cls"].tobytes() for d in dialogs}) == 4

    shutil.rmtree(tmp_path / "a/train2014")
    with pytest.raises(SeesayError, match=r"dialog 1: id 1: .*COCO_train2014_000000000001\.jpg"):
        prepared("visdial", dialogs=train, **settings)
    with pytest.raises(SeesayError, match="give --images, or --text-only"):
        prepared("visdial", dialogs=train)


def test_a_repeated_option_keeps_its_index_and_train_its_spelling(tmp_path, prepared):
    path = write_json(tmp_path / "train.json", visdial([dialog(5)]))
    dense = write_json(
        tmp_path / "d.json", [{"image_id": 5, "round_id": 1, "relevance": [1, 0, 0.5]}]
    )
    [[turn]] = (d.turns for d in prepared("visdial", dialogs=path, dense=dense, text_only=True))
    assert (turn.answer_index, turn.relevance) == (2, (1, 0, 0.5))
    other = write_json(tmp_path / "val.json", visdial([dialog(6)]))
    with pytest.raises(SeesayError, match="another split's"):
        prepared("visdial", dialogs=other, dense=dense, text_only=True)


def test_every_broken_dialog_is_listed(tmp_path, prepared):
    broken = [dialog(1, answer=3), dialog(2, gt_index=1), dialog(3, question=-1), dialog(0), {}]
    path = write_json(tmp_path / "train.json", visdial([dialog(0), *broken]))
    with pytest.raises(SeesayError) as error:
        prepared("visdial", dialogs=path, text_only=True)
    for fault in [
        "dialog 2: image_id 1, round 1: an index points past",
        "dialog 3: image_id 2, round 1: the option at gt_index 1 is not the answer",
        "dialog 4: Expected `int` >= 0",
        "dialog 5: duplicate id '0'",
        "dialog 6: Object missing required field `image_id`",
    ]:
        assert f"train.json, {fault}" in str(error.value)


@pytest.mark.parametrize("task", ["visdial", "comet", "jsonl"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LFS_POINTER, "git lfs pull"),
        ("\n", "is empty"),
        ('[{"a": ', " is n"),
        (None, "No such file"),
    ],
)
def test_a_file_that_is_not_the_data(tmp_path, prepared, task, text, cause):
    if text:
        (tmp_path / "data.json").write_text(text)
    with pytest.raises(SeesayError, match=rf"data\.json.*{cause}"):
        prepared(task, dialogs=tmp_path / "data.json", text_only=True)
