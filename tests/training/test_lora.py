"""Fine-tuning pretrained models, with adapters or whole, and what can be done with the result."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

import seesay
from seesay.assistant import Assistant
from seesay.errors import SeesayError
from seesay.models.folder import load_model
from seesay.training.data import resolved
from seesay.training.job import read_job
from seesay_cli.main import main
from tests.training.runs import assert_same_run, metrics, plain_run, weights
from tests.vlm.oracle import Oracle, picture, say

RECIPE = Path(__file__).parents[2] / "jobs/own-data-vlm.yaml"
COLOURS = ["red", "green", "blue", "two"]
system = pytest.mark.system


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    rows = ["image,question,answer"]
    for n, colour in enumerate(COLOURS):
        picture(n).save(folder / f"{n}.png")
        rows += f"{n}.png,what color?,{colour}", f"{n}.png,is it red?,{'no' if n else 'yes'}"
    (folder / "questions.csv").write_text("\n".join(rows))
    return folder / "questions.csv"


@pytest.fixture
def tune(ranks, questions, tiny_vlms, tmp_path):
    def tune(*overrides, family="smolvlm", name="run", **fate):
        data = f"prepare.dialogs={questions}", "prepare.holdout=0", "validation=null"
        small = (
            "precision=fp32",
            "steps=6",
            "batch_size=3",
            "optimizer.warmup_steps=1",
            "checkpoint_every=2",
        )
        given = *data, *small, f"model.base={tiny_vlms(family)}", f"output={tmp_path / name}"
        ranks.train(job := read_job(RECIPE, [*given, "per_picture=null", *overrides]), **fate)
        return tmp_path / name, resolved(job)

    return tune


@pytest.mark.parametrize(
    "settings",
    [
        "workers=1 zero=0",
        "workers=2 zero=3 checkpoint_activations=true",
        pytest.param("workers=2 zero=1", marks=system),
        pytest.param("workers=2 zero=2 micro_batch_size=1", marks=system),
        pytest.param("workers=2 zero=3 model.lora=null", marks=system),
    ],
)
def test_every_stage_learns_as_a_plain_loop_and_saves_only_what_it_trains(tune, settings):
    output, job = tune(*settings.split(), "optimizer.epsilon=1e-5", stops=[3])
    losses, expected = plain_run(job)
    assert metrics(output) == pytest.approx(losses, abs=1e-4)
    trained = {
        name: value for name, value in expected.items() if "lora_" in name or not job.model.lora
    }
    torch.testing.assert_close(weights(output), trained, atol=1e-4, rtol=0)
    assert (
        load_file(output / "checkpoints/step-000000004/model.safetensors").keys() == trained.keys()
    )


@pytest.mark.parametrize("zero", [0, *(pytest.param(n, marks=system) for n in (1, 2, 3))])
def test_it_resumes_exactly_in_bf16_with_dropout(tune, zero):
    settings = "workers=2", f"zero={zero}", "precision=bf16", "dropout=0.1"
    calm, job = tune(*settings, name="calm")
    assert_same_run(tune(*settings, stops=[2], crashes=[5])[0], calm)
    assert metrics(calm)[0] == pytest.approx(plain_run(job)[0][0], rel=0.02)


@pytest.mark.parametrize(
    ("family", "lora"), [("smolvlm", "{rank: 4}"), ("internvl", "{alpha: 8}"), ("internvl", "null")]
)
def test_an_export_answers_as_the_model_does(tune, tiny_vlms, family, lora, tmp_path, capsys):
    model = tune(f"model.lora={lora}", "optimizer.learning_rate=0.01", family=family)[0] / "model"
    ours, chat = seesay.load(model, precision="fp32"), [say("user", "what color?", picture(0))]
    scores = ours.rank(picture(0), "what color?", COLOURS)
    assert scores != pytest.approx(Oracle(tiny_vlms(family)).scores(chat, COLOURS), abs=0.1)

    assert main(["export", str(model), "--out", str(tmp_path / "whole")]) == 0
    exported = [Oracle(tmp_path / "whole", return_attention_mask=True)]  # with its saved tiling
    assert main(["export", str(model), "--out", str(tmp_path / "whole")]) == 1
    assert "is not empty" in capsys.readouterr().err
    status = main(["export", str(model), "--out", str(tmp_path / "adapter"), "--adapter"])
    assert status == (lora == "null")
    if not status:
        base = AutoModelForImageTextToText.from_pretrained(tiny_vlms(family))
        exported.append(
            Oracle(tmp_path / "adapter", PeftModel.from_pretrained(base, tmp_path / "adapter"))
        )
    for oracle in exported:
        assert oracle.scores(chat, COLOURS) == pytest.approx(scores, abs=1e-4)
        assert oracle.answer(chat, 8) == ours.answer(picture(0), "what color?", max_tokens=8)


def test_the_recipe_learns_from_the_pictures(tune, questions, capsys):
    output, _ = tune(
        "steps=60",
        "batch_size=8",
        "per_picture=2",
        "optimizer.learning_rate=0.01",
        "checkpoint_every=99",
    )
    assert (
        main(
            [
                "evaluate",
                str(output / "model"),
                str(questions),
                "--json",
                "--swap-images",
                "--max-tokens=8",
            ]
        )
        == 0
    )
    swapped = json.loads(capsys.readouterr().out)
    assert swapped["accuracy"] + swapped["accuracy_gain"] == 1 and swapped["accuracy"] < 0.5


def test_a_changed_base_is_refused_and_a_bundle_needs_none(tune, tiny_vlms, tmp_path):
    base = shutil.copytree(tiny_vlms("smolvlm"), tmp_path / "base")
    model = tune(f"model.base={base}", "steps=1")[0] / "model"
    scores = seesay.load(model).rank(picture(0), "what color?", COLOURS)
    assert main(["bundle", str(model), "--out", str(tmp_path / "bundle")]) == 0
    shutil.copy(tiny_vlms("internvl") / "model.safetensors", base)
    with pytest.raises(SeesayError, match="its weights have changed"):
        seesay.load(model)
    shutil.rmtree(base)
    assert seesay.load(tmp_path / "bundle").rank(picture(0), "what color?", COLOURS) == scores


@pytest.mark.parametrize("zero", [0, pytest.param(3, marks=system)])
def test_cross_modulation_trains_adapters_on_flan_t5(ranks, job_file, tiny_t5, tmp_path, zero):
    blocks = "feature: grid, queries: 2, width: 16, heads: 2, feed_forward: 16, groups: 1"
    model = f"model={{name: crossmod, t5: {tiny_t5}, lora: {{rank: 2}}, {blocks}}}"
    settings = model, "optimizer.rate_factors={}", f"zero={zero}", f"output={tmp_path}"
    ranks.train(job := read_job(job_file, settings), stops=[4])
    losses, expected = plain_run(job)
    assert metrics(tmp_path) == pytest.approx(losses, abs=1e-4)
    of_t5 = [name for name in weights(tmp_path) if name.startswith("t5.")]
    assert of_t5 and all("lora_" in name for name in of_t5)
    torch.testing.assert_close(
        load_model(tmp_path / "model", "cpu").state_dict(), expected, atol=1e-4, rtol=0
    )
    features = {
        "grid": torch.ones(
            *seesay.load(tmp_path / "model").processor.blank().features["grid"].shape
        )
    }
    merged, unmerged = (
        seesay.load(tmp_path / "model", precision="fp32"),
        Assistant(load_model(tmp_path / "model")),
    )
    assert merged.rank(features, "what?", COLOURS) == pytest.approx(
        unmerged.rank(features, "what?", COLOURS), abs=1e-4
    )
