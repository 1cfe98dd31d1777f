import io
import json
import pickle
import tarfile
import tracemalloc
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from seesay.errors import SeesayError
from seesay.shards import ShardSet
from seesay.shards.order import Order, shuffled
from seesay.storage import Folder
from seesay_cli.main import main
from tests.data.helpers import (
    numbered_dialog,
    numbers,
    questions,
    same_features,
    write_dialogs,
    write_set,
)

counts, seeds = st.integers(1, 30), st.integers(-5, 2**40)
batch_sizes, rank_counts = st.integers(1, 12), st.integers(1, 7)
shard_sizes = st.sampled_from([1, 20_000, 10**9])  # a dialog each, a few each, all in one


def in_memory(count, shard_bytes):
    return write_set(f"memory://sets/{count}-{shard_bytes}", count, shard_bytes)


@pytest.fixture
def requests(monkeypatch):
    """Every span that is read."""
    spans, read = [], Folder.read_spans
    monkeypatch.setattr(Folder, "read_spans", lambda self, s: spans.extend(s) or read(self, s))
    return spans


def test_dialogs_come_back_as_written(tmp_path):
    shards = pickle.loads(pickle.dumps(write_set(tmp_path, 150)))
    assert len(shards.manifest.shards) > 10
    assert list(shards) == list(shards.texts()) == [numbered_dialog(n) for n in range(150)]
    for number, dialog in enumerate(shards):
        same_features(dialog.features, numbered_dialog(number).features, rtol=0)
    assert numbers(shards.read([149, 0, 7, 7])) == [149, 0, 7, 7]
    assert numbers(shards.sample(999)) == list(range(150))
    assert shards.sample(9) == ShardSet(tmp_path).sample(9)
    with pytest.raises(IndexError):
        shards.read([-1])


def test_the_stock_library_reads_the_shards_and_ids_keep_their_dots(tmp_path):
    write_set(tmp_path, 12)
    tars = sorted(map(str, tmp_path.glob("*.tar")))
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode())
    assert [sample["json"]["id"] for sample in samples] == [f"a.{n}" for n in range(12)]
    for number, sample in enumerate(samples):
        np.testing.assert_array_equal(sample["cls.npy"], numbered_dialog(number).features["cls"])
    with tarfile.open(tars[0]) as tar:
        for member in tar:
            data = tar.extractfile(member).read()
            if not member.name.endswith(".json"):
                assert np.load(io.BytesIO(data), allow_pickle=False).dtype == np.float16


@given(counts, shard_sizes, batch_sizes, rank_counts, st.integers(1, 4), seeds)
def test_each_dialog_comes_once_an_epoch(count, shard_bytes, batch_size, ranks, workers, seed):
    shards, alone = in_memory(count, shard_bytes), in_memory(count, 10**9)
    steps = shards.batches_per_epoch(batch_size)
    batches = [[] for _ in range(2 * steps)]
    for rank in range(ranks):
        for worker in range(workers):
            for step in range(worker, 2 * steps, workers):
                batches[step] += numbers(shards.batch(step, batch_size, seed, rank, ranks))
    assert batches == [numbers(b) for b in islice(alone.batches(batch_size, seed), 2 * steps)]
    for epoch in (batches[:steps], batches[steps:]):
        assert sorted(n for batch in epoch for n in batch) == list(range(count))
        assert all(len(batch) == batch_size for batch in epoch[:-1])


@given(counts, shard_sizes, batch_sizes, rank_counts, rank_counts, st.integers(0, 20), seeds)
def test_a_restart_on_other_ranks_goes_on_alike(count, size, batch_size, old, new, stop, seed):
    def stream(ranks, start, steps):
        shards = in_memory(count, size)
        slices = zip(
            *(shards.batches(batch_size, seed, start, r, ranks) for r in range(ranks)), strict=True
        )
        return [[n for part in parts for n in numbers(part)] for parts in islice(slices, steps)]

    assert stream(new, stop, 5) == stream(old, 0, stop + 5)[stop:]


def test_the_order_changes_with_seed_and_epoch_but_never_between_releases():
    shards = in_memory(8, 1)
    orders = [numbers(shards.batch(epoch, 8, seed)) for seed in (0, 1) for epoch in (0, 1)]
    assert len({tuple(order) for order in orders}) == 4
    assert orders[0] == [3, 7, 4, 0, 2, 6, 5, 1]


def test_real_loader_workers_split_the_stream(tmp_path):
    shards = write_set(tmp_path, 23, shard_bytes=10**9)
    loader = torch.utils.data.DataLoader(
        range(10),
        batch_size=None,
        num_workers=2,
        multiprocessing_context="fork",
        collate_fn=lambda step: numbers(shards.batch(step, 5, seed=3, rank=1, ranks=2)),
    )
    assert list(loader) == [numbers(b) for b in islice(shards.batches(5, 3, 0, 1, 2), 10)]


def test_a_restarted_rank_reads_only_its_own_bytes(tmp_path, requests):
    shards = write_set(tmp_path, 100)
    dialogs = next(shards.batches(8, seed=0, start=13 * 10**8, rank=2, ranks=4))
    assert 1 <= len(requests) <= len(dialogs) == 2
    assert sum(span.stop - span.start for span in requests) < 2 * 7000


def test_unwanted_features_are_not_read(tmp_path, requests):
    write_set(tmp_path, 4)
    dialogs = list(ShardSet(tmp_path, features=["cls"]))
    assert [list(dialog.features) for dialog in dialogs] == [["cls"]] * 4
    assert sum(span.stop - span.start for span in requests) < 4 * 2048
    with pytest.raises(SeesayError, match=r"no grid features \(it has cls, regions\)"):
        ShardSet(tmp_path, features=["grid"])


def test_memory_stays_flat_at_ten_times_the_shards(tmp_path):
    def peak_bytes(count):
        shards = write_set(tmp_path / str(count), count, shard_bytes=2_000_000)
        tracemalloc.start()
        for _ in islice(shards.batches(128, seed=0), shards.batches_per_epoch(128)):
            pass
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert peak_bytes(3000) < 1.25 * peak_bytes(300)


@pytest.mark.parametrize(
    ("name", "damage", "fault"),
    [
        ("shard-000001.tar", lambda data: data[:-3000], "is truncated"),
        ("shard-000001.tar", lambda data: data[:520] + b"#" + data[521:], "is damaged at byte 512"),
        ("shard-000001.tar", None, "is missing"),
        ("shard-000001.index.npy", lambda data: data[:-1] + b"#", "is missing or damaged"),
    ],
)
def test_damage_is_an_error_that_names_the_file(tmp_path, capsys, name, damage, fault):
    write_set(tmp_path, 12)
    path = tmp_path / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(SeesayError, match=f"{name} {fault}"):
        list(ShardSet(tmp_path))
    assert main(["inspect", str(tmp_path)]) == 1
    assert name in capsys.readouterr().err


def test_a_shard_cut_short_while_streaming_is_noticed(tmp_path):
    shards = write_set(tmp_path, 3, shard_bytes=10**9)
    shards.read([0])
    (tmp_path / "shard-000000.tar").write_bytes(b"")
    with pytest.raises(SeesayError, match=r"shard-000000\.tar"):
        shards.read([2])


def test_what_is_no_shard_set_says_why(tmp_path):
    with pytest.raises(SeesayError, match="holds no shards"):
        ShardSet(tmp_path / "absent")
    write_set(tmp_path / "train", 1), write_set(tmp_path / "val", 1)
    with pytest.raises(SeesayError, match=r"\{train,val\}"):
        ShardSet(tmp_path)
    with pytest.raises(SeesayError, match="not known"):
        ShardSet("nowhere://x")
    with pytest.raises(SeesayError, match="is empty"):
        ShardSet("")


def test_later_manifests_open_unless_their_format_is_new(tmp_path):
    write_set(tmp_path, 2)
    path = tmp_path / "manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"licence": "CC0"}))
    assert len(ShardSet(tmp_path)) == 2
    path.write_text(json.dumps({"format": 3}))
    with pytest.raises(SeesayError, match="upgrade seesay"):
        ShardSet(tmp_path)


def test_format_1_stays_readable():
    shards = ShardSet(Path(__file__).parent / "format-1")
    assert list(shards) == [numbered_dialog(0), numbered_dialog(1)]
    assert shards.read([1])[0].features["regions"].shape == (3, 512)


def test_format_2_stays_readable():
    dialogs = list(ShardSet(Path(__file__).parent / "format-2"))
    assert dialogs == questions([2, 1])
    for dialog, picture in zip(dialogs, [0, 0, 1], strict=True):
        same_features(dialog.features, numbered_dialog(picture).features, rtol=0)


def test_a_pictures_features_are_stored_and_read_once(tmp_path, requests):
    shards = write_dialogs(tmp_path, questions([30, 1, 9]), shard_bytes=1)
    assert [shard.dialogs for shard in shards.manifest.shards] == [30, 1, 9]
    assert shards.pictures.tolist() == [0] * 30 + [30] + [31] * 9
    tars = sorted(map(str, tmp_path.glob("*.tar")))
    samples = webdataset.WebDataset(tars, shardshuffle=False).decode()
    assert [n for n, sample in enumerate(samples) if "regions.npy" in sample] == [0, 30, 31]
    first, other, last = shards.read([29, 35, 3])
    assert first.features["regions"] is last.features["regions"]
    same_features(other.features, numbered_dialog(2).features, rtol=0)
    assert sum(span.stop - span.start > 2000 for span in requests) == 2


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(1, 40), seeds)
def test_bundles_leave_each_question_once_in_an_epoch(sizes, batch_size, seed):
    order = Order(np.repeat(np.arange(len(sizes)), sizes), 1, batch_size, seed)
    batches = [order.slices(number, 1)[0] for number in range(order.batches_per_epoch)]
    assert sorted(np.concatenate(batches)) == list(range(sum(sizes)))


def test_a_batch_of_questions_shares_pictures_and_still_mixes_them():
    pictures = np.repeat(np.arange(300), np.random.default_rng(0).integers(1, 60, 300))
    order = Order(pictures, 1, 32, seed=0)
    counts = [len(set(pictures[order.slices(n, 1)[0]])) for n in range(order.batches_per_epoch - 1)]
    assert min(counts) >= 6 and 8 <= np.mean(counts) <= 10
    first, second = (set(order.slices(n, 1)[0]) for n in (0, order.batches_per_epoch))
    assert len(first & second) < 8


@pytest.mark.parametrize(("pictures", "turns"), [(np.arange(99), 1), (np.arange(99) // 3, 10)])
def test_whole_dialogs_and_unshared_pictures_are_shuffled_one_by_one(pictures, turns):
    assert set(Order(pictures, turns, 32, seed=5).slices(1, 1)[0]) == set(shuffled(99, 5, 0)[32:64])


def test_the_fingerprint_follows_the_content_alone(tmp_path):
    here, there, longer = (write_set(tmp_path / str(i), n) for i, n in enumerate([5, 5, 6]))
    assert here.fingerprint == there.fingerprint != longer.fingerprint


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_inspect_shortens_a_long_sample(tmp_path, capsys, options):
    dialog = numbered_dialog(0)
    write_dialogs(tmp_path, [replace(dialog, caption="x" * 10**6, turns=dialog.turns * 5000)])
    assert main(["inspect", str(tmp_path), *options]) == 0
    printed = capsys.readouterr().out
    assert "(1,000,000 characters)" in printed and len(printed) < 40_000


def test_inspect_counts_and_shows_a_sample(tmp_path, capsys):
    write_set(tmp_path, 8)
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["dialogs"], report["turns"], report["images"]) == (8, 20, 8)
    assert report["lengths"]["turns"] == {"min": 1, "median": 2.5, "mean": 2.5, "p99": 4, "max": 4}
    assert main(["inspect", str(tmp_path)]) == 0
    assert "q0.0 ü?  ->  a0" in capsys.readouterr().out
