import base64
import json

import numpy as np
from PIL import Image

from seesay.dialog import Dialog, FeatureSpec, Turn
from seesay.shards import ShardSet, ShardWriter
from seesay.shards.format import Manifest
from seesay.storage import Folder

SPECS = {
    "cls": FeatureSpec(6, None, {"name": "x"}),
    "regions": FeatureSpec(512, None, {"name": "y"}),
}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def numbered_dialog(number):
    rng = np.random.default_rng(number)
    features = {
        "cls": rng.normal(size=(1, 6)).astype(np.float16),
        "regions": rng.normal(size=(2 + number % 3, 512)).astype(np.float16),
    }
    turns = tuple(Turn(f"q{number}.{n} ü?", f"a{n}") for n in range(1 + number % 4))
    return Dialog(f"a.{number}", turns, f"{number}.jpg", features=features)


def questions(counts):
    """So many about each picture."""
    turn = Turn("what?", "red", kind="open", answers=("red", "red", "pink"))
    pictures = [numbered_dialog(n) for n, count in enumerate(counts) for _ in range(count)]
    return [
        Dialog(f"a.{n}", (turn,), picture.image, features=picture.features, system="Be brief.")
        for n, picture in enumerate(pictures)
    ]


def write_dialogs(url, dialogs, shard_bytes=20_000):
    ShardWriter(Folder(url), Manifest(task="jsonl", features=SPECS), shard_bytes).write(dialogs)
    return ShardSet(url)


def write_set(url, count, shard_bytes=20_000):
    return write_dialogs(url, map(numbered_dialog, range(count)), shard_bytes)


def numbers(dialogs):
    return [int(dialog.id.removeprefix("a.")) for dialog in dialogs]


def same_features(one, other, **tolerance):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(one[name], other[name], **tolerance)


def noise(seed, size=(48, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)


def record(name, image="0.png", **changes):
    turns = [{"question": "What is it?", "answer": "a café"}]
    return {"id": name, "image": image, "turns": turns} | changes


def write_lines(path, records):
    lines = [r if isinstance(r, str) else json.dumps(r, ensure_ascii=False) for r in records]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return str(path)


def write_json(path, value):
    path.write_text(json.dumps(value))
    return str(path)


def photo_dialogs(folder, pictures, dialogs):
    """A file of dialogs that take turns with the pictures."""
    for number in range(pictures):
        noise(number).save(folder / f"{number}.png")
    records = [record(f"a.{n}", f"{n % pictures}.png") for n in range(dialogs)]
    return write_lines(folder / "dialogs.jsonl", records)


def tsv_line(image_id, rows, corners=None):
    """Bottom-up attention's features of a picture of 640×480."""
    parts = np.zeros((len(rows), 4)) if corners is None else corners, rows
    cells = [base64.b64encode(np.asarray(part, "<f4").tobytes()).decode() for part in parts]
    return "\t".join([str(image_id), "640", "480", str(len(rows)), *cells])
