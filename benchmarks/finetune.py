"""Three epochs of LoRA on SmolVLM, from files to the last step. Each side is a cold process."""

import base64
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from benchmarks.harness import Options, Result
from benchmarks.serve import photo
from benchmarks.vlms import base_model, dialogs_for
from seesay.dialog import Dialog
from seesay.training.job import read_job

RECIPE = Path(__file__).parent.parent / "jobs/own-data-vlm.yaml"
PICTURES, EPOCHS = 64, 3
BATCH_SIZES = {"questions": 32, "dialogs": 4}  # about as many turns in each
TRL_STEPS = 4  # it would take half an hour, and caches nothing: the others take as long as these


class Run(NamedTuple):
    seconds: float
    peak_mib: int  # of main memory, over all its processes
    output: str


def run(options: Options) -> Iterator[Result]:
    for case, batch_size in BATCH_SIZES.items():
        if case.startswith(options.cases):
            with TemporaryDirectory() as scratch:
                yield from _race(case, batch_size, Path(scratch), options)


def _race(case: str, batch_size: int, folder: Path, options: Options) -> Iterator[Result]:
    base, pictures = base_model(options, folder), 4 if options.tiny else PICTURES
    _write_files(dialogs_for(base, options, pictures), case, folder)
    settings = [
        *(f"prepare.dialogs={folder}/train.jsonl", "prepare.holdout=0", "validation=null"),
        *(f"model.base={base}", f"precision={options.precision}", f"output={folder}/run"),
        *(f"epochs={EPOCHS}", f"batch_size={batch_size}"),
    ]
    ours = _timed(["seesay_cli", "train", str(RECIPE), *settings], folder)
    steps = len((folder / "run/metrics.jsonl").read_text().splitlines())
    job = read_job(RECIPE, settings)
    shared = [base, folder, job.precision, job.model.lora.rank, batch_size, EPOCHS]
    for peer, most_steps in ("transformers-cached", 0), ("trl", TRL_STEPS):
        theirs = _timed(
            ["benchmarks.finetune_peers", peer, *map(str, shared), str(most_steps)], folder
        )
        report = json.loads(theirs.output.splitlines()[-1])
        left_s = (report["steps"] - report["steps_run"]) * report["step_s"]
        memory = {"seesay_mib": ours.peak_mib, "peer_mib": theirs.peak_mib}
        details = memory | {"steps": steps, "peer_steps_run": report["steps_run"]}
        work = {"steps": (steps, report["steps"])}
        name = f"{case}, {pictures} pictures, {options.precision}"
        yield Result(name, peer, ours.seconds, theirs.seconds + left_s, details, work)


def _write_files(dialogs: Sequence[Dialog], case: str, folder: Path) -> None:
    records = []
    for number, dialog in enumerate(dialogs):
        (folder / (image := f"{number}.jpg")).write_bytes(base64.b64decode(photo(number)))
        turns = [{"question": turn.question, "answer": turn.answer} for turn in dialog.turns]
        groups = [turns] if case == "dialogs" else [[turn] for turn in turns]
        records += [json.dumps({"image": image, "turns": group}) + "\n" for group in groups]
    (folder / "train.jsonl").write_text("".join(records))


def _timed(module_and_arguments: list[str], folder: Path) -> Run:
    variables = os.environ | {"SEESAY_CACHE": str(folder / "cache")}  # so that it has to extract
    command, began, peak = [sys.executable, "-m", *module_and_arguments], time.perf_counter(), 0
    with (folder / "log").open("w+") as log:
        process = psutil.Popen(
            command, stdout=log, stderr=log, env=variables, cwd=RECIPE.parents[1]
        )
        while process.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                family = process, *process.children(recursive=True)
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
                process.wait(2)
        seconds, output = time.perf_counter() - began, Path(log.name).read_text()
    if process.returncode:
        raise RuntimeError(f"{module_and_arguments[0]} failed:\n{output[-2000:]}")
    return Run(seconds, peak // 2**20, output)
