import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from seesay.dialog import Prompt
from seesay.errors import SeesayError
from seesay.inference.ranking import rank
from seesay.models.folder import check_features, load_model, save_model
from tests.models.helpers import loss_of
from tests.models.small_crossmod import album_dialogs
from tests.toy_corpus import ToyCorpus, tiny_raanet

CORPUS = ToyCorpus()


@pytest.fixture
def folder(tmp_path):
    save_model(tiny_raanet(CORPUS), tmp_path / "run" / "model")
    return tmp_path / "run" / "model"


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_a_saved_model_comes_back_and_replaces_an_older_one(tmp_path, scheme):
    url = f"{scheme}{tmp_path}/my [best] model"
    save_model(tiny_raanet(CORPUS, width=8), url)
    model = tiny_raanet(CORPUS, round_embedding=True)
    save_model(model, url)
    loaded = load_model(url, "cpu")
    assert not loaded.training and loaded.config == model.config
    assert loss_of(loaded, CORPUS.dialogs) == loss_of(model, CORPUS.dialogs)
    check_features(loaded, CORPUS.features)


@pytest.mark.parametrize(
    ("version", "scores"),
    [(2, [0.087836, 0.220674]), (3, [-5.404436, -10.533237]), (4, [-5.404436, -10.533237])],
)
def test_folders_of_earlier_releases_score_as_they_did(version, scores):
    samples = Path(__file__).parent / f"format-{version}"  # never write them again
    raanet, crossmod = (load_model(samples / name, "cpu") for name in ("raanet", "crossmod"))
    (found,) = rank(raanet, [Prompt(CORPUS.dialogs[1], 2)], [["red", "it is blue"]])
    assert found == pytest.approx(scores, abs=1e-5)
    (found,) = rank(crossmod, [Prompt(album_dialogs()[0], 1, True)], [["shared", "not found"]])
    assert found == pytest.approx([-8.837603, -15.546753], abs=1e-4)


def test_weights_are_as_readable_as_any_other_file(folder):
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1


def test_loading_draws_no_random_weights(folder):
    before = torch.get_rng_state()
    load_model(folder)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_failed_save_leaves_the_old_model_and_no_litter(folder):
    def full_disk(_):
        raise OSError("no space left")

    model = tiny_raanet(CORPUS, width=8)
    model.save_assets = full_disk
    with pytest.raises(OSError, match="no space"):
        save_model(model, folder)
    assert load_model(folder).config.width == 16
    assert list(folder.parent.iterdir()) == [folder]


def test_other_files_are_never_replaced(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(SeesayError, match="other files"):
        save_model(tiny_raanet(CORPUS), tmp_path)
    assert (tmp_path / "thesis.tex").exists()


def zero_the_second_half(file):
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def replace_a_word(file):
    file.write_text(file.read_text().replace('"red"', '"rod"'))


def rewrite(**changes):
    return lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda file: file.unlink(), "no model folder"),
        ("config.json", lambda file: file.write_text("{"), "config.json is damaged"),
        ("config.json", lambda file: file.write_text("[]"), "not describe a seesay model"),
        ("config.json", rewrite(version=99), "upgrade seesay"),
        ("config.json", rewrite(model="future"), "upgrade seesay"),
        ("config.json", rewrite(config={"width": 32}), "damaged"),
        ("model.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-9]), "damaged"),
        ("model.safetensors", zero_the_second_half, "model.safetensors does not match"),
        ("vocabulary.json", replace_a_word, "vocabulary.json does not match"),
        ("model.safetensors", lambda file: file.unlink(), "model.safetensors"),
        ("vocabulary.json", lambda file: file.unlink(), "vocabulary.json"),
    ],
)
def test_a_bad_folder_gives_one_line(folder, name, damage, message):
    damage(folder / name)
    with pytest.raises(SeesayError, match=message) as raised:
        load_model(folder)
    assert str(folder) in str(raised.value) and "\n" not in str(raised.value)


def test_a_runs_output_points_to_its_model(folder):
    with pytest.raises(SeesayError, match="run/model"):
        load_model(folder.parent)


def test_other_features_are_refused(folder):
    model, grid = load_model(folder), CORPUS.features["grid"]
    check_features(model, CORPUS.features | {"unused": grid})
    with pytest.raises(SeesayError, match="'patches'"):
        check_features(model, {"grid": grid})
    with pytest.raises(SeesayError, match="model is other, not toy"):
        check_features(
            model, CORPUS.features | {"grid": replace(grid, extractor={"model": "other"})}
        )
