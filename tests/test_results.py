"""The splits and baselines of docs/results.md."""

import json
import runpy

import pytest
import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration

from seesay.dialog import Dialog, Turn
from seesay.models.t5.pretrained import convert, download
from seesay.models.t5.vocabulary import Vocabulary
from seesay.prepare import prepare
from seesay.shards import ShardSet
from seesay.tasks.metrics import Predictions
from seesay_cli.main import main
from tests.manual import CHECKOUT


@pytest.fixture
def script(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(CHECKOUT / "jobs/results" / name), run_name="__main__")

    return run


def prepared(task, file):
    settings = {"task": task, "dialogs": str(file), "text_only": True}
    return ShardSet(prepare(settings, file.with_suffix(""))[0])


def test_visdials_ranked_dialogs_are_kept_out_of_training(script, shared_data, tmp_path):
    ranked, text = (
        shared_data / f"visdial/{name}.json" for name in ("visdial_1.0_val", "val_dialogs_text")
    )
    script("split.py", "visdial", "--text", text, "--ranked", ranked, "--out", tmp_path)
    train, val = (list(prepared("jsonl", tmp_path / f"{n}.jsonl")) for n in ("train", "val"))
    tested = [dialog["image_id"] for dialog in json.loads(ranked.read_bytes())["data"]["dialogs"]]
    ids = [*tested, *(int(dialog.id) for dialog in train + val)]
    assert len(set(ids)) == len(ids) == len(json.loads(text.read_bytes()))
    assert {len(set(turn.options)) for dialog in train + val for turn in dialog.turns} == {100}


def test_comet_is_split_by_dialog_and_has_a_majority(script, shared_data, tmp_path, capsys):
    whole = shared_data / "comet/mem_dials_test_rebuilt.json"
    script("split.py", "comet", "--dialogs", whole, "--out", tmp_path)
    train, val, test = (prepared("comet", tmp_path / f"{n}.json") for n in ("train", "val", "test"))
    ids = [dialog.id for part in (train, val, test) for dialog in part]
    assert len(set(ids)) == len(ids) == len(json.loads(whole.read_bytes())["dialogue_data"])

    script("majority.py", train.url, test.url, "--out", tmp_path / "calls.json")
    files = f"--dialogs={tmp_path}/test.json", f"--dst={tmp_path}/calls.json"
    assert main(["score", "comet", *files, "--json"]) == 0
    types = [turn.call.type for dialog in test for turn in dialog.turns if turn.call]
    accuracy = json.loads(capsys.readouterr().out)["act_rec"]
    assert accuracy == pytest.approx(types.count("SEARCH") / len(types))


@torch.no_grad()
def test_the_untuned_baseline_ranks_as_transformers_does(tiny_t5):
    untuned = runpy.run_path(str(CHECKOUT / "jobs/results/untuned.py"))
    options = "yes", "no", "red", "it is blue", "i can not tell"
    turns = Turn("is it a cat?", "yes", options), Turn("what colour?", "red", options)
    dialog = Dialog("1", turns, caption="a cat")
    source, tokenizer = download(tiny_t5)
    found = untuned["ranked"](convert(source).eval(), Vocabulary.adapt(tokenizer), dialog).ranks

    stock = T5ForConditionalGeneration.from_pretrained(tiny_t5)
    encode = AutoTokenizer.from_pretrained(tiny_t5)
    for n, prompt in enumerate(untuned["prompts"](dialog)):
        asked, *labels = (
            encode(text, return_tensors="pt").input_ids for text in (prompt, *options)
        )
        losses = torch.stack([stock(asked, labels=each).loss * each.numel() for each in labels])
        assert found[n] == (losses.argsort().argsort() + 1).tolist()


def test_the_gain_is_taken_turn_by_turn(tmp_path):
    with_gain = runpy.run_path(str(CHECKOUT / "jobs/results/untuned.py"))["with_gain"]
    turn = Turn("is it?", "yes", ("yes", "no"), answer_index=0)
    results = [(Dialog(str(n), (turn,)), Predictions({}, {0: [2, 1]})) for n in range(4)]
    tuned = [{"image_id": n, "round_id": 1, "ranks": [1, 2] if n else [2, 1]} for n in range(4)]
    (tmp_path / "tuned.json").write_text(json.dumps(tuned))
    figures = with_gain(results, tmp_path / "tuned.json")
    assert (figures["mrr"], figures["mrr gain"]) == (0.5, 0.375)
    assert figures["intervals"]["mrr gain"] == [0.125, 0.5]
