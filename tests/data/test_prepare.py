import subprocess
import sys
import time
from dataclasses import fields, replace
from pathlib import Path

import pytest
from PIL import Image

from seesay.errors import SeesayError
from seesay.prepare import prepare
from seesay.shards import ShardSet
from seesay.storage import Folder
from seesay.tasks import TASKS, parse_task
from seesay.tasks.mnist_dialog import MnistDialog
from seesay.tasks.own import Jsonl
from seesay.vision import Extractor, parallel, read_image
from seesay_cli.main import main
from tests.data.helpers import noise, numbers, photo_dialogs, record, same_features, write_lines

REAL_FILES = {
    "visdial --dialogs visdial/visdial_1.0_val.json": 173,
    "visdial --dialogs visdial/visdial_1.0_test.json": 50,
    "visdial --dialogs golden/visdial/dialogs.json --dense golden/visdial/dense.json": 40,
    "comet --dialogs comet/mem_dials_mini.json": 5,
    "comet --dialogs comet/mem_dials_test_rebuilt.json": 403,
    "comet --dialogs golden/comet/dialogs.json": 60,
    "jsonl visdial/val_dialogs_text.json": 2024,
    "jsonl images/matched/index.json": 3,
}


@pytest.fixture
def source(tmp_path, tiny_vit):
    features = (f"patches={tiny_vit}", f"cls={tiny_vit}")
    return Jsonl(dialogs=photo_dialogs(tmp_path, pictures=40, dialogs=80), features=features)


@pytest.fixture
def extracted(monkeypatch):
    """Every file that passes through a model in this process."""
    seen, call = [], Extractor.__call__

    def spy(self, images):
        seen.extend(image for image in images if isinstance(image, Path))
        return call(self, images)

    monkeypatch.setattr(Extractor, "__call__", spy)
    return seen


def assert_right_features(shards, folder):
    assert sorted(numbers(shards)) == list(range(80))
    extractor = Extractor(shards.features)
    for dialog in shards:
        [expected] = extractor([read_image(folder / dialog.image)])
        same_features(dialog.features, expected, atol=2e-3)


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("command", REAL_FILES)
def test_every_real_dialog_file_prepares(shared_data, tmp_path, monkeypatch, command):
    monkeypatch.chdir(shared_data)
    assert main(["prepare", *command.split(), "--text-only", "--out", str(tmp_path)]) == 0
    assert main(["inspect", str(tmp_path)]) == 0
    assert len(ShardSet(tmp_path)) == REAL_FILES[command]


def test_each_distinct_picture_is_extracted_once(tmp_path, source, extracted):
    [url] = prepare(source, tmp_path / "out", shard_bytes=10_000)
    assert len(extracted) == 40
    assert_right_features(ShardSet(url), tmp_path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_faulty_records_and_pictures_are_listed_together(tmp_path, source):
    (tmp_path / "1.png").write_bytes((tmp_path / "1.png").read_bytes()[:100])
    Image.new("1", (9500, 9500)).save(tmp_path / "2.png")
    images = ["0.png", "1.png", "2.png", "gone.png", None]
    write_lines(tmp_path / "dialogs.jsonl", ["{oops", *(record(str(i), i) for i in images)])
    with pytest.raises(SeesayError) as error:
        prepare(source, tmp_path / "out")
    causes = ["not JSON", "an image is not named", "truncated", "pixels", "No such file"]
    lines = str(error.value).splitlines()[1:-1]
    for line, number, cause in zip(lines, [1, 6, 3, 4, 5], causes, strict=True):
        assert f"line {number}: " in line and cause in line
    assert not (tmp_path / "out").exists()
    [url] = prepare(replace(source, skip_bad=True), tmp_path / "out")
    assert [dialog.image for dialog in ShardSet(url)] == ["0.png"]


def test_the_same_command_is_a_no_op_and_any_other_is_refused(tmp_path, source, extracted):
    out = tmp_path / "out"
    prepare(source, out)
    before = stamps(out)
    prepare(source, out)
    with pytest.raises(SeesayError, match="prepared with features"):
        prepare(replace(source, text_only=True), out)
    with pytest.raises(SeesayError, match="with task jsonl, not visdial"):
        prepare({"task": "visdial", "dialogs": source.dialogs}, out)
    photo = (tmp_path / "3.png").read_bytes()
    noise(3, (90, 90)).save(tmp_path / "3.png")
    with pytest.raises(SeesayError, match="from other files"):
        prepare(source, out)
    (tmp_path / "3.png").write_bytes(photo)
    text = tmp_path / "dialogs.jsonl"
    text.write_bytes(text.read_bytes().replace(b"What", b"Whom"))
    with pytest.raises(SeesayError, match="from other files"):
        prepare(source, out)
    assert stamps(out) == before and len(extracted) == 40


def test_a_picture_replaced_by_one_of_the_same_size_gets_its_own_features(tmp_path, source):
    noise(1).save(tmp_path / "3.png", compress_level=0)
    prepare(source, tmp_path / "out")
    size = (tmp_path / "3.png").stat().st_size
    noise(99).save(tmp_path / "3.png", compress_level=0)
    assert (tmp_path / "3.png").stat().st_size == size
    with pytest.raises(SeesayError, match="from other files"):
        prepare(source, tmp_path / "out")
    assert_right_features(ShardSet(*prepare(source, tmp_path / "new")), tmp_path)


def test_after_an_edit_only_new_pictures_are_extracted(tmp_path, source, extracted):
    prepare(source, tmp_path / "first")
    text = tmp_path / "dialogs.jsonl"
    text.write_bytes(text.read_bytes().replace(b"What", b"Whom").replace(b'"5.png', b'"moved.png'))
    (tmp_path / "5.png").rename(tmp_path / "moved.png")
    noise(99).save(tmp_path / "7.png")
    extracted.clear()
    [url] = prepare(source, tmp_path / "second")
    assert extracted == [tmp_path / "7.png"]
    assert_right_features(ShardSet(url), tmp_path)
    prepare(replace(source, features=(f"{source.features[0]},layer=1",)), tmp_path / "third")
    assert len(extracted) == 41


def test_a_damaged_or_unwritable_cache_only_costs_time(
    tmp_path, source, extracted, feature_cache, monkeypatch
):
    prepare(source, tmp_path / "first")
    entries = sorted(next(feature_cache.iterdir()).iterdir())
    data = entries[0].read_bytes()
    entries[0].write_bytes(data[:190] + bytes([data[190] ^ 1]) + data[191:])
    entries[1].write_bytes(b"")
    extracted.clear()
    assert_right_features(ShardSet(*prepare(source, tmp_path / "second")), tmp_path)
    assert len(extracted) == 2
    monkeypatch.setenv("SEESAY_CACHE", str(tmp_path / "0.png"))
    assert_right_features(ShardSet(*prepare(source, tmp_path / "third")), tmp_path)


def test_the_cache_stays_within_its_limit(tmp_path, source, feature_cache, monkeypatch):
    monkeypatch.setenv("SEESAY_CACHE_GIB", str(5000 / 2**30))
    (mine := feature_cache / "notes.npz").parent.mkdir()
    mine.write_bytes(bytes(9000))
    prepare(source, tmp_path / "out")
    assert 0 < sum(path.stat().st_size for path in feature_cache.glob("*/*")) <= 5000
    assert mine.exists()


def test_copies_of_a_picture_are_extracted_and_stored_once(tmp_path, source, extracted):
    for number in range(4, 40):
        noise(number % 4).save(tmp_path / f"{number}.png")
    shards = ShardSet(*prepare(source, tmp_path / "out"))
    assert len(extracted) == len(set(shards.pictures)) == 4
    assert_right_features(shards, tmp_path)


def test_a_holdout_takes_whole_pictures_whatever_their_names_labels_and_order(tmp_path, source):
    def held_out(folder):
        train, val = map(ShardSet, prepare(replace(source, holdout=0.25), tmp_path / folder))
        assert sorted(numbers([*train, *val])) == list(range(80))
        return {dialog.image for dialog in val}

    for number in range(20, 40):
        noise(number - 20).save(tmp_path / f"{number}.png")
    names = held_out("first")
    assert len(names) == 10 and all(f"{(int(n[:-4]) + 20) % 40}.png" in names for n in names)
    text = tmp_path / "dialogs.jsonl"
    write_lines(text, text.read_text().replace("What", "Whom").splitlines()[::-1])
    assert held_out("second") == names


def test_one_picture_cannot_be_held_out(tmp_path, source):
    photo_dialogs(tmp_path, pictures=1, dialogs=5)
    with pytest.raises(SeesayError, match="only one picture"):
        prepare(replace(source, holdout=0.5), tmp_path / "out")


def test_finished_generated_data_is_not_generated_again(tmp_path, monkeypatch):
    source = MnistDialog(train=3, text_only=True)
    urls = prepare(source, tmp_path)
    monkeypatch.setattr(MnistDialog, "read", None)
    assert prepare(source, tmp_path) == urls
    with pytest.raises(SeesayError, match="prepared with grid 4, not 2"):
        prepare(replace(source, grid=2), tmp_path)


def test_foreign_shards_are_not_overwritten(tmp_path, source):
    (tmp_path / "shard-000000.tar").write_text("mine")
    with pytest.raises(SeesayError, match="shards with no manifest"):
        prepare(source, tmp_path)


@pytest.mark.parametrize("writes", [0, 1, 2, 3, 4, 10, 31])
def test_a_run_stopped_between_any_writes_is_finished_later(
    tmp_path, source, extracted, monkeypatch, writes
):
    monkeypatch.setenv("SEESAY_CACHE_GIB", "0")
    out, write, allowed = tmp_path / "out", Folder.write, iter(range(writes))

    def write_or_stop(*arguments):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "write", write_or_stop)
        prepare(source, out, shard_bytes=16 * 1024)  # 10 shards of 8 dialogs, 3 writes each
    with pytest.raises(SeesayError, match="unfinished" if writes else "no shards"):
        ShardSet(out)
    extracted.clear()
    prepare(source, out, shard_bytes=16 * 1024)
    assert len(extracted) == 40 - 4 * (max(writes - 1, 0) // 3)
    assert_right_features(ShardSet(out), tmp_path)


@pytest.mark.system
def test_a_killed_process_leaves_what_the_same_command_finishes(tmp_path):
    source = {"task": "mnist-dialog", "train": 2000, "val": 0, "test": 0, "text_only": True}
    script = f"from seesay.prepare import prepare; prepare({source}, '{{}}', shard_bytes=50_000)"
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    command = [sys.executable, "-c", script.replace("{}", str(killed))]
    with subprocess.Popen(command) as process:
        while not (killed / "train/shard-000005.tar").exists():
            assert process.poll() is None
            time.sleep(0.001)
        process.kill()
    with pytest.raises(SeesayError, match="unfinished"):
        ShardSet(killed / "train")
    subprocess.run(command, check=True)
    prepare(source, whole, shard_bytes=50_000)
    assert ShardSet(killed / "train").fingerprint == ShardSet(whole / "train").fingerprint
    assert {p.name for p in stamps(killed)} == {p.name for p in stamps(whole)}


@pytest.mark.system
@pytest.mark.parametrize(("ray", "here"), [(True, 0), (None, 16)])
def test_ray_gives_the_same_features_in_order(tmp_path, source, extracted, monkeypatch, ray, here):
    monkeypatch.setattr(parallel, "WORTH_RAY_S", 0)
    monkeypatch.setattr(parallel, "_ray_can_help", lambda: True)
    [url] = prepare(source, tmp_path / "out", ray=ray)
    assert len(extracted) == here
    assert_right_features(ShardSet(url), tmp_path)


def test_workers_take_every_gpu_or_else_every_core():
    assert parallel.worker_shares({"CPU": 64, "GPU": 3}) == [{"num_gpus": 1, "num_cpus": 0}] * 3
    assert parallel.worker_shares({"CPU": 5}) == [{"num_cpus": 1}] * 5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"task": "mnist"}, "not one of visdial, comet"),
        ({"task": "mnist-dialog", "gird": 2}, "has no 'gird'"),
        ({"task": "mnist-dialog", "grid": "two"}, r"Expected `int`.*grid"),
        ({"task": "mnist-dialog", "grid": 5}, "give 2, 3 or 4"),
        ({"task": "mnist-dialog", "train": 0}, "one above"),
        ({"task": "comet-generated", "dialogs_per_album": 0}, "1 or more"),
        ({"task": "table", "dialogs": "a", "holdout": 10}, "a share below 1"),
        ({"task": "table", "dialogs": "a", "columns": {"photo": "b"}}, "'photo' is not one of"),
        ({"task": "jsonl"}, "missing required field `dialogs`"),
    ],
)
def test_wrong_settings_are_named(settings, cause):
    with pytest.raises(SeesayError, match=cause):
        parse_task(settings)


@pytest.mark.parametrize("task", TASKS)
def test_the_command_line_offers_every_setting_of_every_task(task, capsys):
    with pytest.raises(SystemExit):
        main(["prepare", task, "--help"])
    text, source = capsys.readouterr().out, TASKS[task]
    assert source.name == task
    for name in {field.name for field in fields(source)} - set(source.paths[:1]):
        assert f"--{name.replace('_', '-')}" in text
