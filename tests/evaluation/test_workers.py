"""`evaluate` on real Ray workers, against the same run in one process."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from seesay.cluster import connect
from seesay.dialog import Turn
from seesay.errors import SeesayError
from seesay.evaluation import evaluate
from seesay.models.folder import save_model
from tests.evaluation import scripted
from tests.evaluation.scripted import Scripted, by_length, erring, generated_albums
from tests.toy_corpus import WORDS, ToyCorpus, tiny_raanet

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setattr("seesay.evaluation.plan.PIECE_TURNS", 8)
        with connect():
            import ray

            ray.cloudpickle.register_pickle_by_value(scripted)
            yield ray


def test_a_model_folder_gives_the_same_figures_and_file(ray, seesay, shards, tmp_path, monkeypatch):
    corpus = ToyCorpus(11)
    model = tiny_raanet(corpus)
    choice = Turn("what ?", WORDS[3], tuple(WORDS), answer_index=3)
    dialogs = [replace(dialog, turns=(*dialog.turns, choice)) for dialog in corpus.dialogs]
    save_model(model, tmp_path / "model")
    data = Path(shards(model, dialogs, "visdial")).name
    monkeypatch.chdir(tmp_path)  # which is not where the workers are
    command = "evaluate", "model", data, "--swap-images", "--temperature=1", "--max-tokens=1"

    alone, _ = seesay(*command, "--submission=alone.json")
    spread, notes = seesay(*command, "--submission=spread.json", "--workers=2", "--batch-size=3")
    assert "on 2 CPU worker(s)" in notes
    assert spread == alone
    assert Path("spread.json").read_bytes() == Path("alone.json").read_bytes()


def test_each_dialog_counts_once_though_a_worker_dies(ray, shards, tmp_path):
    log, died = tmp_path / "asked", tmp_path / "died"

    def script(prompt):
        if prompt.dialog.id == "7" and not died.exists():
            died.touch()
            os._exit(1)
        with log.open("a") as file:
            file.write(f"{prompt.dialog.id} {os.getpid()}\n")
        return erring(prompt)

    dialogs, _ = generated_albums(4)
    url = shards(Scripted(), dialogs, "comet")

    def run(script, workers):
        files = {name: tmp_path / f"{name}{workers}.json" for name in ("dst", "responses")}
        model = Scripted(script, by_length, "joint")
        metrics = evaluate(model, url, workers=workers, candidates=10, bert_score=None, **files)
        return metrics, [path.read_bytes() for path in files.values()]

    assert run(script, 3) == run(erring, 1)
    asked = [line.split() for line in log.read_text().splitlines()]
    assert died.exists() and len({worker for _, worker in asked}) >= 3
    assert [name for name, _ in asked].count("11") == len(dialogs[11].turns)


def test_a_workers_refusal_reaches_the_user_as_it_is(ray, shards):
    model = Scripted(scorer=lambda prompt, option: float("nan"))
    url = shards(model, generated_albums(1)[0], "comet")
    with pytest.raises(SeesayError, match=r"^dialog 0, round 1: a score is NaN: [^\n]+$"):
        evaluate(model, url, workers=2, candidates=5)
