"""What `seesay demo` does: the main job, through the functions behind the other commands."""

import base64
import json
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import seesay
from seesay.cluster import connect
from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.evaluation import evaluate
from seesay.files import check_output
from seesay.models.folder import load_model
from seesay.prepare import prepare
from seesay.shards import ShardSet
from seesay.tasks.mnist_dialog import MnistDialog
from seesay.tasks.mnist_dialog.scene import cell_features
from seesay.training.driver import train
from seesay.training.job import read_job
from seesay_serving.server import serving

JOBS = Path(__file__).with_name("demo_jobs")
MODELS = ("crossmod", "raanet")
ENGINE = "on Ray Train and DeepSpeed"


class Size(NamedTuple):
    data: MnistDialog
    overrides: tuple[str, ...] = ()
    crossmod: tuple[str, ...] = ()  # for that job alone


DATA = MnistDialog(grid=2, train=12_000, val=0, test=100, features=cell_features(2)[:1])
FULL = Size(DATA)
QUICK = Size(
    replace(DATA, train=200, test=8, dialogs_per_image=1),
    ("steps=12", "optimizer.warmup_steps=2"),
    ("align.steps=12", "align.optimizer.warmup_steps=2"),
)


def run_demo(out: Path, quick: bool) -> None:
    with _claimed(out, quick):
        _run(out, quick)


def _run(out: Path, quick: bool) -> None:
    size = QUICK if quick else FULL
    data, folders = out / "data", {name: out / name / "model" for name in MODELS}
    report: dict[str, Any] = {"quick": quick, "grid": size.data.grid, "seconds": {}}

    @contextmanager
    def stage(name: str, title: str) -> Iterator[None]:
        print(f"\n[{len(report['seconds']) + 1}/5] {title}", flush=True)
        started = time.monotonic()
        yield
        report["seconds"][name] = round(time.monotonic() - started, 1)

    def run_job(name: str, *overrides: str) -> str:
        places = f"output={out / name}", f"data={data / 'train'}"
        return train(read_job(JOBS / f"{name}.yaml", [*places, *overrides, *size.overrides]))

    with stage("prepare", "Generating MNIST Dialog, and extracting its features into shards"):
        print("The published grid is 4×4. This one is 2×2, which is quicker to learn.")
        prepare(size.data, data, ray=False)

    with connect():
        with stage("train_crossmod", f"Training cross-modulation, then Flan-T5-small, {ENGINE}"):
            run_job("crossmod", *size.crossmod)
        with stage("train_raanet", f"Training RAA-Net {ENGINE}"):
            run_job("raanet")

        with stage("evaluate", "Evaluating on held-out dialogs"):
            print(f"{'':10}{'right images':>14}{'swapped images':>16}")
            for name, folder in folders.items():
                report[name] = _accuracies(folder, data / "test")
                right, swapped = report[name]["accuracy"], report[name]["accuracy_swapped"]
                print(f"{name:10}{right:14.1%}{swapped:16.1%}", flush=True)

        (dialog,) = ShardSet(data / "test").read([0])
        image = data / "test" / "images" / dialog.images[0]
        with stage("serve", "Serving the cross-modulation model with Ray Serve"):
            served, report["serving"] = _ask_over_http(folders["crossmod"], dialog, image)

    raanet = seesay.load(folders["raanet"])
    _show(dialog, image, served, [raanet.answer(image, *asked) for asked in _questions(dialog)])
    (out / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    if quick:
        print("\nA quick run is too short to learn. For that, run the demo without --quick.")
    print(f"\nThe figures are in {out / 'report.json'}. Next, ask a question of your own:\n")
    print(f"    {shlex.join([_command(), 'ask', str(folders['raanet']), str(image)])}\n")


@contextmanager
def _claimed(out: Path, quick: bool) -> Iterator[None]:
    """A full run removes the files that a quick one has listed as its own, and no others."""
    marker, folders = out / ".quick", [out / name for name in ("data", *MODELS)]
    check_output(out / "report.json", (), re.compile(rb'\{\n  "quick": '))

    def files() -> set[str]:
        paths = [out / "report.json", *(path for folder in folders for path in folder.rglob("*"))]
        return {str(path.relative_to(out)) for path in paths if path.exists()}

    before = files()
    listed = before.intersection(marker.read_text().splitlines() if marker.exists() else ())
    if quick and (made := [f for f in folders if f.exists()]) and not marker.exists():
        raise SeesayError(f"{made[0]} is not from a quick demo: choose another folder with --out")
    if not quick:
        for path in (out / name for name in sorted(listed, reverse=True)):
            with suppress(OSError):  # a folder that holds more stays
                path.rmdir() if path.is_dir() else path.unlink()
        marker.unlink(missing_ok=True)
        yield
        return
    out.mkdir(parents=True, exist_ok=True)
    marker.touch()
    try:
        yield
    finally:
        marker.write_text("\n".join(sorted(listed | (files() - before))))


def _accuracies(folder: Path, data: Path) -> dict[str, Any]:
    model = load_model(folder)
    swapped = evaluate(model, str(data), swap_images=True)
    return evaluate(model, str(data)) | {"accuracy_swapped": swapped["accuracy"]}


def _questions(dialog: Dialog) -> list[tuple[str, list[tuple[str, str]]]]:
    """Each question, with the true history before it."""
    said = [(turn.question, turn.answer or "") for turn in dialog.turns]
    return [(question, said[:n]) for n, (question, _) in enumerate(said)]


def _ask_over_http(folder: Path, dialog: Dialog, image: Path) -> tuple[list[str], dict[str, float]]:
    """All of a dialog's questions at once. Gives the answers, and the server's metrics."""
    picture = base64.b64encode(image.read_bytes()).decode()
    bodies = [
        {
            "image": picture,
            "question": question,
            "history": [{"question": asked, "answer": answer} for asked, answer in history],
        }
        for question, history in _questions(dialog)
    ]
    with serving(folder, port=0) as server, ThreadPoolExecutor(len(bodies)) as pool:
        with server.client() as client:
            replies = list(pool.map(lambda body: client.post("/v1/answer", json=body), bodies))
        answers = [reply.raise_for_status().json()["answer"] for reply in replies]
        print(f"Sent {len(bodies)} questions at once to {server.url}/v1/answer. Prometheus reads:")
        samples = server.read_metrics(requests=len(bodies))
    metrics = {name: n for name, n in sorted(samples.items()) if n and "_bucket" not in name}
    for name, value in metrics.items():
        print(f"    {name} {value:g}")
    return answers, metrics


def _show(dialog: Dialog, image: Path, crossmod: list[str], raanet: list[str]) -> None:
    print(f"\nA held-out dialog about {image}:\n")
    rows: list[tuple[str, ...]] = [("question", "true", *MODELS)]
    for turn, *answers in zip(dialog.turns, crossmod, raanet, strict=True):
        rows.append((turn.question, turn.answer or "", *(answer[:20] for answer in answers)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("    " + "  ".join(map(str.ljust, row, widths)).rstrip())


def _command() -> str:
    """`seesay`, or its path where `make demo` has left it in an environment that is not active."""
    program = Path(sys.executable).with_name("seesay")
    on_path = shutil.which("seesay") == str(program)
    return "seesay" if on_path or not program.exists() else os.path.relpath(program)
