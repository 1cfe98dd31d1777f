"""A run touches only its own files, and stops or says so when its inputs are not what they were."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from seesay.dialog import Turn
from seesay.errors import SeesayError
from seesay.evaluation import evaluate
from seesay.models.folder import load_model, save_model
from seesay.monitoring import write_prometheus_config
from seesay.shards import ShardSet
from seesay.storage import Folder
from seesay.training import step
from seesay.training.job import read_job
from seesay.training.lease import Lease
from seesay.training.logger import Logger
from seesay.training.objectives import objective_for
from seesay.training.output import Output
from seesay_cli.main import main
from tests.data.helpers import noise, photo_dialogs
from tests.toy_corpus import ToyCorpus, tiny_raanet
from tests.training.runs import assert_same_run, checkpoints, interrupt, metrics, write_shards

# Names that seesay uses, names like them, and names in folders that it uses.
NAMES = """
    job.yaml metrics.jsonl metrics.jsonl.part prometheus.yml alerts.yml config.json README.md
    tensorboard tensorboard/events.out.tfevents.1 .ray/auth_token .running-notes .start/notes
    .partial-notes/new/a .partial-12345678/draft model/README.md model/config.json model.safetensors
    checkpoints/step-500/pytorch_model.bin checkpoints/step-by-step-notes/a checkpoints/step-1000.pt
    checkpoints/step-000000001/model.safetensors checkpoints/step-000000002-keep/config.json
    checkpoints/step-000000009/notes manifest.json manifest.json.part unfinished.json vision/notes
    shard-000000.tar shard-000000.index.npy train/dialogs.json train/graphs.json train/notes
    test/images/test-00000.png out.csv out.json out.html out.png
""".split()  # noqa: SIM905
CONTENTS = b"mine", b'{"step": 1, "format": 1}\n', b'[{"image_id": 1, "round_id": 1, "ranks": [1]}]'


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, tiny_vit):
    folder = tmp_path_factory.mktemp("inputs")
    file = photo_dialogs(folder, pictures=2, dialogs=2)
    assert (
        main(["prepare", "jsonl", file, f"--out={folder}/own", f"--features=cls={tiny_vit}"]) == 0
    )
    model = tiny_raanet(ShardSet(folder / "own"), local_features="cls", global_features=None)
    save_model(model, folder / "model")
    save_model(tiny_raanet(corpus := ToyCorpus(2, options=True)), folder / "ranker")
    write_shards(folder / "visdial", corpus, "visdial")
    return folder


@pytest.fixture
def commands(ranks, job_file, inputs):
    """Each writes into a folder, twice where that replaces what it wrote."""

    def cli(line):
        return lambda out: main(line.format(i=inputs, o=out).split())

    def train(out):
        for steps in 3, 5:
            ranks.train(
                read_job(job_file, [f"output={out}", f"steps={steps}", "checkpoint_every=1"])
            )

    sizes = "--train 1 --val 0 --test 1 --text-only --out {o}"
    return {
        "train": train,
        "prepare": cli("prepare jsonl {i}/dialogs.jsonl --text-only --out {o}"),
        "albums": cli(f"prepare comet-generated --memories 10 {sizes}"),
        "digits": cli(f"prepare mnist-dialog {sizes}"),
        "bundle": cli("bundle {i}/model --out {o}"),
        "submission": cli("evaluate {i}/ranker {i}/visdial --submission {o}/out.json"),
        "predictions": cli("evaluate {i}/model {i}/own --predictions {o}/out.csv"),
        "report": cli("evaluate {i}/model {i}/own --report {o}/out.html"),
        "folder": cli("ask {i}/model {i} what? --out {o}/out.csv"),
        "explain": cli("ask {i}/model {i}/0.png what? --explain {o}/out.png"),
        "serve": lambda out: write_prometheus_config(out, "seesay", ["127.0.0.1:1"]),
    }


def plant(folder, names, content):
    """Those of `names` that are still free."""
    planted = []
    for path in (folder / name for name in names):
        if not path.exists() and not any(parent.is_file() for parent in path.parents):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            planted.append(path)
    return planted


@pytest.mark.parametrize(
    "command",
    "train prepare albums digits bundle submission predictions report folder explain serve".split(),  # noqa: SIM905
)
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(NAMES), max_size=12), st.sampled_from(CONTENTS), st.booleans())
@example(NAMES, CONTENTS[0], False)
@example(NAMES, CONTENTS[2], True)
def test_no_command_changes_a_file_that_it_did_not_write(commands, command, names, content, again):
    with tempfile.TemporaryDirectory() as scratch:
        if again:
            assert not isinstance(status := commands[command](Path(scratch)), int) or status == 0
        planted = plant(Path(scratch), names, content)
        try:  # noqa: SIM105
            commands[command](Path(scratch))
        except SeesayError:
            pass
        assert [
            path for path in planted if not path.is_file() or path.read_bytes() != content
        ] == []


def test_a_run_goes_on_among_other_files_and_leaves_them(run, tmp_path):
    calm, output = run("steps=13", name="calm"), run()
    copy = shutil.copytree(
        output / "checkpoints/step-000000006", output / "checkpoints/step-000000006-keep"
    )
    names = ["model/README.md", "checkpoints/step-1000.pt", "checkpoints/step-000000003/notes"]
    planted = plant(output, names, b"mine")
    with (output / "job.yaml").open("a") as file:
        file.write("# my notes\n")
    run("steps=13")
    assert metrics(output, "step") == metrics(calm, "step")
    assert (
        all(path.exists() for path in planted) and load_model(copy) and load_model(output / "model")
    )
    assert [path.name for path in (output / "checkpoints/step-000000003").iterdir()] == ["notes"]
    assert "my notes" in (output / "job.yaml").read_text()
    assert read_job(output / "job.seesay.yaml").steps == 13


@pytest.mark.parametrize("name", ["metrics.jsonl", "model/a", "checkpoints/step-000000003/a"])
def test_what_is_in_the_way_is_refused_before_any_work(run, tmp_path, name):
    planted = plant(tmp_path / "run", [name], b'{"step": 1, "loss": 2}\n')
    with pytest.raises(SeesayError, match="choose another"):
        run("prepare={task: mnist-dialog, train: 1}", "data=null")
    assert [path for path in (tmp_path / "run").rglob("*") if path.is_file()] == planted


def test_what_a_killed_export_left_is_cleared(run):
    output = run()
    plant(
        output, [".partial-0badc0de-abcd_123/new/model.safetensors", ".partial-abcd_123/new/a"], b""
    )
    assert not list(run().glob(".partial-*"))


def test_a_bundle_replaces_only_its_own_and_leaves_the_optimizer_out(run, inputs, tmp_path, capsys):
    checkpoint, out = run() / "checkpoints/step-000000006", tmp_path / "bundle"
    for target in out, out, checkpoint / "inner", checkpoint:
        assert main(["bundle", str(checkpoint), "--out", str(target)]) == 0
    assert [p.parent for p in tmp_path.glob("**/*6/**/optimizer.*")] == [checkpoint]
    assert not (out / "optimizer.safetensors").exists() and load_model(out)
    assert main(["bundle", str(inputs / "model"), "--out", str(out)]) == 1
    assert "holds another model" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".pdf"])
def test_a_figure_replaces_a_figure_and_no_photo(inputs, tmp_path, suffix):
    asking = ["ask", str(inputs / "model"), str(inputs / "0.png"), "what?", "--explain"]
    noise(0).save(photo := tmp_path / f"photo{suffix}")
    files = photo, tmp_path / f"figure{suffix}", tmp_path / f"figure{suffix}"
    assert [main([*asking, str(file)]) for file in files] == [1, 0, 0]


def damage(file):
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "optimizer.safetensors", "training.json", "config.json"]
)
def test_a_damaged_checkpoint_is_named_and_passed_over(run, capsys, name):
    calm, output = run(name="calm"), run()
    interrupt(output, 9)
    damage(output / "checkpoints/step-000000006" / name)
    assert_same_run(run(), calm)
    error = capsys.readouterr().err
    assert error.count(f"step-000000006 is damaged, and is passed over: {name}") == 1
    assert "resuming after step 3" in error


def test_a_run_does_not_start_over_when_every_checkpoint_is_damaged(run):
    interrupt(output := run(), 9)
    for file in output.glob("checkpoints/*/model.safetensors"):
        damage(file)
    with pytest.raises(SeesayError, match=r"every checkpoint .* is damaged"):
        run()


def test_a_lost_best_checkpoint_is_found_before_training(run, tmp_path):
    corpus, unlearnable = ToyCorpus(count=2), (Turn("what ?", "words never taught to any model"),)
    corpus.dialogs = [replace(dialog, turns=unlearnable) for dialog in corpus.dialogs]
    validation = f"validation={{data: {write_shards(tmp_path / 'odd', corpus)}, every: 1}}"
    output = run(validation, "steps=12")
    best = json.loads((output / "model/training.json").read_text())["step"]
    assert best == checkpoints(output)[0] < 9
    shutil.rmtree(output / f"checkpoints/step-{best:09d}")
    with pytest.raises(SeesayError, match="best model, and is lost"):
        run(validation, "steps=15")
    assert len(metrics(output)) == 12


def test_data_that_is_swapped_in_mid_run_stops_it(run, job_file, tmp_path):
    data = shutil.copytree(read_job(job_file).data, tmp_path / "data")

    def swap():
        shutil.rmtree(data)
        write_shards(data, ToyCorpus(9))

    with pytest.raises(SeesayError, match="other dialogs than when the run began"):
        run(f"data={data}", crashes=[5], before_restart=swap)
    assert not (tmp_path / "run/model").exists()


def test_validation_on_the_training_data_is_refused_or_counted(run, tmp_path, capsys):
    corpus = ToyCorpus(14)
    renamed = [replace(dialog, id=f"other {dialog.id}") for dialog in corpus.dialogs]
    corpus.dialogs = renamed[4:7]
    with pytest.raises(SeesayError, match=r"all dialogs of .*copy are in the training data"):
        run(f"validation.data={write_shards(tmp_path / 'copy', corpus)}")
    corpus.dialogs = [*renamed[9:], replace(renamed[1], features=renamed[2].features)]
    run(f"validation.data={write_shards(tmp_path / 'some', corpus)}")
    assert "2 of the 6 validation dialogs are also trained on" in capsys.readouterr().err


def test_records_survive_a_store_that_cannot_append(job_file):
    def open_(self, path, mode="rb", **options):
        return opened(self, path, mode.replace("a", "w"), **options)  # as gcsfs does

    job, opened = read_job(job_file, ["output=memory://runs/appending"]), MemoryFileSystem._open
    with patch.object(MemoryFileSystem, "_open", open_), (lease := Lease(job.output)).held():
        for first, last in (0, 3), (2, 5):
            with (logger := Logger(Output(job, lease))).after(first):
                for number in range(first + 1, last + 1):
                    logger.add({"step": number})
                    logger.flush()
    lines = Folder(job.output).read("metrics.jsonl").splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_checkpointed_layers_replay_their_dropout_on_a_gpu(device, monkeypatch):
    """On a CPU this follows PyTorch's rule for a GPU: no tensor among the arguments, no replay."""

    def as_on_a_gpu(function, *arguments, **options):
        replays = any(isinstance(argument, torch.Tensor) for argument in arguments)
        return checkpoint(function, *arguments, preserve_rng_state=replays, **options)

    def gradients(checkpointed):
        model = tiny_raanet(corpus := ToyCorpus(), dropout=0.3).to(device).train()
        if checkpointed:
            step.checkpoint_activations(model)
        torch.manual_seed(1)
        objective = objective_for(model)
        objective(objective.collate(corpus.dialogs).to(device)).backward()
        return [parameter.grad for parameter in model.parameters()]

    checkpoint = step.checkpoint
    monkeypatch.setattr(step, "checkpoint", as_on_a_gpu)
    torch.testing.assert_close(gradients(True), gradients(False))


def test_official_files_replace_only_their_own_kind(inputs, tmp_path):
    (file := tmp_path / "dense.json").write_text('[{"image_id":1,"round_id":1,"gt_relevance":[1]}]')
    with pytest.raises(SeesayError, match="holds something else"):
        evaluate(inputs / "ranker", inputs / "visdial", submission=file)
