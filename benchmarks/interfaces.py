"""Times what users call, on small and large inputs: `python -m benchmarks.interfaces`.

The models are pretrained ViT and Flan-T5 with new blocks, so an answer is cut at five tokens.
"""

import argparse
import base64
import io
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from subprocess import DEVNULL, run
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np
from PIL import Image

import seesay
from seesay.assistant import Assistant
from seesay.dialog import Dialog
from seesay.models.crossmod import CrossModConfig
from seesay.models.crossmod.model import assemble
from seesay.models.folder import save_model
from seesay.models.t5.pretrained import convert, download
from seesay.models.t5.vocabulary import Vocabulary
from seesay.tasks.comet.formats import format_album, parse_album
from seesay.tasks.comet.generated import make_album
from seesay.tasks.visdial import VisDial
from seesay.vision.choice import Choice, open_models
from seesay.vision.processor import VisualInput
from seesay_serving.server import serving

Body = dict[str, Any]  # a request, with its picture as bytes and its features as an array
Row = tuple[str, str, float]  # the work, the interface, and its seconds

TOKENS, RUNS, LONG_S, PHOTOS = 5, 3, 2, 32
THUMBNAIL, PHOTO = (160, 120), (6000, 4000)
MODELS = {
    "small": CrossModConfig(t5="google/flan-t5-small", queries=8, width=256, heads=4, groups=1),
    "base": CrossModConfig(),
}


def jpeg(size: tuple[int, int]) -> bytes:
    """Shapes with grain on them, which take about as many bytes as a camera's picture."""
    random = np.random.default_rng(0)
    shapes = Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8)).resize(size)
    picture = Image.blend(shapes, Image.effect_noise(size, 24).convert("RGB"), 0.15)
    picture.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def picture_cases(dialogs: list[Dialog]) -> dict[str, Callable[[], Body]]:
    turns = [turn for dialog in dialogs for turn in dialog.turns]
    said = [{"question": turn.question, "answer": turn.answer} for turn in turns]
    options = list(dict.fromkeys(option for turn in turns for option in turn.options))
    thumbnail, photo, serial = jpeg(THUMBNAIL), jpeg(PHOTO), count()
    plain = {"image": thumbnail, "question": turns[49].question, "caption": dialogs[4].caption}

    def new(picture: bytes) -> Body:
        return plain | {"image": picture + b"%d" % next(serial)}  # another file to the cache

    return {
        "answer, turn 1": lambda: plain,
        "answer, turn 50": lambda: plain | {"history": said[:49]},
        "answer, a new thumbnail": partial(new, thumbnail),
        "answer, a new 24 MP photo": partial(new, photo),
        "answer, the same 24 MP photo": lambda: plain | {"image": photo},
        "answer with attention": lambda: plain | {"attention": True},
        "rank 2 options": lambda: plain | {"options": options[:2]},
        "rank 1,000 options": lambda: plain | {"options": options[:1000]},
    }


def album_cases() -> dict[str, Callable[[], Body]]:
    def body(size: int) -> Body:
        graph = format_album(make_album("album", size, True, Random(0)))
        rows = np.random.default_rng(0).normal(size=(size, 768)).astype("<f4")
        return {"graph": graph, "features": rows, "question": "Show me photos with Amy."}

    return {f"answer, {size:,} memories": body(size).copy for size in (10, 1000)}


def in_python(model: Assistant, body: Body) -> object:
    about = body.get("image") or VisualInput(
        (), {"cls": body["features"]}, parse_album(body["graph"])
    )
    history = [(turn["question"], turn["answer"]) for turn in body.get("history", ())]
    given = {"history": history, "caption": body.get("caption", "")}
    if "options" in body:
        return model.rank(about, body["question"], body["options"], **given)
    if "attention" in body:
        return model.explain(about, body["question"], **given)
    return model.answer(about, body["question"], **given, max_tokens=TOKENS)


def over_http(client: httpx.Client, body: Body) -> object:
    if "image" in body:
        body = body | {"image": base64.b64encode(body["image"]).decode()}
    else:
        body = body | {"features": {"cls": base64.b64encode(body["features"].tobytes()).decode()}}
    route, more = ("rank", {}) if "options" in body else ("answer", {"max_tokens": TOKENS})
    return client.post(f"/v1/{route}", json=body | more).raise_for_status()


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def warm_seconds(ask: Callable[[Body], object], body: Callable[[], Body]) -> float:
    """The median after a warm-up. Work that takes long needs neither."""
    if (first := seconds(partial(ask, body()))) > LONG_S:
        return first
    return statistics.median(seconds(partial(ask, body())) for _ in range(RUNS))


def time_calls(folder: Path, cases: dict[str, Callable[[], Body]]) -> Iterator[Row]:
    model = seesay.load(folder)
    for name, body in cases.items():
        yield name, "Python", warm_seconds(partial(in_python, model), body)
    began = time.perf_counter()
    with serving(folder, port=0) as server, server.client() as client:
        yield "start a server", "HTTP", time.perf_counter() - began
        for name, body in cases.items():
            yield name, "HTTP", warm_seconds(partial(over_http, client), body)


def time_model(config: CrossModConfig, dialogs: list[Dialog], scratch: Path) -> Iterator[Row]:
    folder = write_model(config, scratch / "model")
    yield from time_calls(folder, picture_cases(dialogs))
    (photo := scratch / "photo.jpg").write_bytes(jpeg(PHOTO))
    ask = "ask", folder, photo, "what is it?", "--max-tokens", TOKENS
    yield command("ask, a 24 MP photo", *ask)
    yield command("bundle", "bundle", folder, "--out", scratch / "bundle")
    albums = replace(config, feature="cls", protocol="joint")
    yield from time_calls(write_model(albums, scratch / "albums"), album_cases())


def time_data_commands(dialogs: list[Dialog], scratch: Path) -> Iterator[Row]:
    def prepare(name: str, size: int, *flags: str) -> Row:
        turns = [{"question": t.question, "answer": t.answer} for t in dialogs[0].turns]
        lines = (json.dumps({"image": f"{n}.jpg", "turns": turns}) for n in range(size))
        (file := scratch / "dialogs.jsonl").write_text("\n".join(lines))
        return command(f"prepare {name}", "prepare", "jsonl", file, "--out", scratch / name, *flags)

    yield command("--help", "--help")
    for size in 10, 100_000:
        yield prepare(name := f"{size:,} dialogs of text", size, "--text-only")
        yield command(f"inspect {name}", "inspect", scratch / name)
    for name, pixels in ("thumbnails", THUMBNAIL), ("24 MP photos", PHOTO):
        picture = jpeg(pixels)
        for n in range(PHOTOS):
            (scratch / f"{n}.jpg").write_bytes(picture + b"%d" % n)  # copies are extracted once
        yield prepare(f"{PHOTOS} {name}", PHOTOS)


def command(name: str, *words: object) -> Row:
    line = [sys.executable, "-m", "seesay_cli", *map(str, words)]
    return name, "command", seconds(partial(run, line, check=True, stdout=DEVNULL))


def write_model(config: CrossModConfig, folder: Path) -> Path:
    specs = open_models([Choice.parse(config.feature)]).specs
    source, tokenizer = download(config.t5)
    save_model(assemble(config, specs, convert(source), Vocabulary.adapt(tokenizer)), folder)
    return folder


def main() -> None:
    parts = {"data": time_data_commands} | {n: partial(time_model, c) for n, c in MODELS.items()}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces")
    parser.add_argument("--dialogs", required=True, metavar="FILE", help="VisDial's val split")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    dialogs = list(VisDial(dialogs=args.dialogs).read("").dialogs.values())[-5:]
    for part in args.parts:
        with TemporaryDirectory() as scratch:
            os.environ["SEESAY_CACHE"] = scratch  # so that no earlier run's features count
            for name, interface, taken_s in parts[part](dialogs, Path(scratch)):
                print(f"{part:6}{interface:8}{name:36}{taken_s:8.3f} s", flush=True)


if __name__ == "__main__":
    main()
