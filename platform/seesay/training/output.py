"""A run's output folder: its model and checkpoints, and what else in it is the run's to replace.

A checkpoint is a model folder with Adam's moments added. With the step, that is the whole state:
the learning rate, the batch and the random numbers all follow from the step.
"""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from seesay.errors import SeesayError
from seesay.models.files import MOMENTS_FILE, RECORD_FILE, ModelFiles, remove_scratch
from seesay.models.folder import write_model, write_tensors
from seesay.models.interface import DialogModel
from seesay.shards import ShardSet
from seesay.storage import Folder
from seesay.training.job import Job
from seesay.training.lease import Lease
from seesay.training.optimizer import OptimizerConfig

VERSION = 2
KEPT_CHECKPOINTS = 2  # and the best that each of them names
# The settings that decide the result. A run may go on with any others changed.
DECIDING = (
    *("model", "start_from", "align", "optimizer", "steps"),
    *("batch_size", "per_picture", "seed", "precision"),
)
# Version 1 had these by default. Its runs go on with them, though their jobs now have none.
FIRST_CAPS = {
    "model.caption_words": 40,
    "model.question_words": 20,
    "model.answer_words": 20,
    "model.max_sentence_tokens": 256,
}

CHECKPOINT = re.compile(r"step-[0-9]{9}")
START_FOLDER = ".start"  # how the first model reaches the workers
METRICS_FILE = "metrics.jsonl"
FIRST_RECORD = {"step", "loss", "gradient_norm", "tokens", "learning_rate", "step_s"}


class Best(NamedTuple):
    """The model to keep, by the validations so far."""

    step: int
    value: float  # the best of any step
    waited: int = 0  # validations since


class Saved(NamedTuple):
    url: str
    step: int
    best: Best | None = None


class Output:
    def __init__(self, job: Job, lease: Lease) -> None:
        self.job, self.lease, self.folder = job, lease, Folder(job.output)
        self.model_url = f"{job.output}/model"
        self.start = Saved(f"{job.output}/{START_FOLDER}", 0)
        self._intact: dict[str, bool] = {}
        self._settings = _deciding(job) | {"data": ShardSet(str(job.data)).fingerprint}
        if validation := job.validation:
            self._settings |= {
                "validation.metric": validation.metric,
                "validation.dialogs": validation.dialogs,
                "validation.data": ShardSet(str(validation.data)).fingerprint,
                "validation.keep": None if validation.keep == "best" else validation.keep,
            }

    def finished(self) -> bool:
        model = ModelFiles(self.model_url)
        return model.is_complete() and self._fitting(model)["settings"]["steps"] == self.job.steps

    def latest(self) -> Saved:
        """What workers start from."""
        return self.last_checkpoint() or self.start

    def last_checkpoint(self) -> Saved | None:
        """The newest that is intact."""
        complete = [
            files for files in own_checkpoints(self.job.output).values() if files.is_complete()
        ]
        if not complete:
            return None
        if (files := next(filter(self._is_intact, reversed(complete)), None)) is None:
            raise SeesayError(
                f"every checkpoint in {self.job.output} is damaged: restore one, or choose "
                "another output"
            )
        record = self._fitting(files)
        best = Best(**record["best"]) if record.get("best") else None
        if best and not self._is_intact(ModelFiles(url := self.checkpoint_url(best.step))):
            raise SeesayError(
                f"{url} was the run's best model, and is lost: restore it, or train into another "
                f"output with start_from={files.url}"
            )
        return Saved(str(files.url), record["step"], best)

    def checkpoint_url(self, step: int) -> str:
        return f"{self.job.output}/checkpoints/step-{step:09d}"

    def check_unchanged(self, key: str, shards: ShardSet) -> None:
        """`key` is data or validation.data, which new workers open anew."""
        if shards.fingerprint != self._settings[key]:
            raise SeesayError(f"{shards.url} holds other dialogs than when the run began")

    def write_text(self, name: str, text: str) -> str:
        """Gives its URL."""
        return f"{self.job.output}/{self.folder.write_signed(name, text, 'seesay train')}"

    def save(
        self,
        saved: Saved,
        model: DialogModel,
        weights: Mapping[str, Tensor],
        moments: Mapping[str, Tensor] | None = None,
    ) -> None:
        with ModelFiles(saved.url).writing() as folder:
            write_model(model, weights, folder)
            if moments:
                write_tensors(moments, folder / MOMENTS_FILE)
            record = {"version": VERSION, "step": saved.step, "settings": self._settings}
            record |= {"best": saved.best._asdict()} if saved.best else {}
            (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
            self.lease.check()

    def prune(self, step: int) -> None:
        """Remove the checkpoints that `step` has outdated, and those left half written."""
        checkpoints = own_checkpoints(self.job.output)
        whole = [n for n, files in checkpoints.items() if files.is_complete()]
        kept = [n for n in whole if n <= step][-KEPT_CHECKPOINTS:]
        bests = (checkpoints[n].read_json(RECORD_FILE).get("best") for n in kept)
        kept += [best["step"] for best in list(bests) if best] + [n for n in whole if n > step]
        self._remove([files for n, files in checkpoints.items() if n not in kept])

    def remove_models(self) -> None:
        """Of a first stage, once the job is done. Its records stay."""
        self._remove([*own_checkpoints(self.job.output).values(), ModelFiles(self.model_url)])

    def _remove(self, folders: list[ModelFiles]) -> None:
        for files in folders:
            try:
                self._fitting(files)
            except SeesayError:  # another job's stays
                continue
            files.remove_model()

    def _is_intact(self, files: ModelFiles) -> bool:
        """Each is read once: a checkpoint takes gigabytes."""
        if (key := f"{files.url} {files.listed()}") not in self._intact:
            damage = files.damage()
            if damage and files.is_complete():
                print(f"{files.url} is damaged, and is passed over: {damage}", file=sys.stderr)
            self._intact[key] = not damage
        return self._intact[key]

    def _fitting(self, files: ModelFiles) -> dict[str, Any]:
        """The record of what is saved there, unless another job saved it."""
        url, record = files.url, files.read_json(RECORD_FILE)
        # What an older release had no setting for, it did as that setting's default does.
        plain = replace(
            self.job,
            model=type(self.job.model)(),
            optimizer=OptimizerConfig(),
            start_from=None,
            align=None,
            per_picture=None,
        )
        try:
            if record["version"] > VERSION:
                raise SeesayError(f"{url}: a newer seesay wrote this; upgrade seesay to go on")
            saved = _deciding(plain) | record["settings"]
            saved["steps"] = max(saved["steps"], self.job.steps)  # a run may be made longer
            for key, cap in FIRST_CAPS.items() if record["version"] == 1 else ():
                if (saved.get(key), self._settings.get(key)) == (cap, None):
                    saved[key] = None
        except (LookupError, TypeError) as error:
            raise SeesayError(
                f"{url} has no readable {RECORD_FILE}: choose another output, or remove it"
            ) from error
        for key in saved | self._settings:
            if (old := saved.get(key)) != (new := self._settings.get(key)):
                change = f"other {key}" if key.endswith("data") else f"{key}={old}, not {new}"
                raise SeesayError(
                    f"{url} was trained with {change}: change that back, or choose another output"
                )
        return record


def _deciding(job: Job) -> dict[str, Any]:
    """With dotted keys."""
    settings = job.settings()
    flat: dict[str, Any] = {}
    for key in DECIDING:
        value = settings[key]
        flat |= {f"{key}.{k}": v for k, v in value.items()} if type(value) is dict else {key: value}
    return flat


def own_checkpoints(output: str) -> dict[int, ModelFiles]:
    """By step, oldest first. Some may be half written."""
    return {step: files for step, files in _named(output).items() if _is_own(step, files)}


def claim(output: str) -> None:
    """Before any work: refuse what is in a run's way, and clear what a killed one has left."""
    folder = Folder(output)
    for name in "checkpoints", "tensorboard":
        if folder.is_file(name):
            raise _taken(f"{output}/{name}")
    if _has_foreign_log(folder):
        raise _taken(f"{output}/{METRICS_FILE}")
    named = _named(output)
    latest = max((step for step, files in named.items() if _is_own(step, files)), default=0)
    for step, files in named.items():
        if step > latest and files.files():
            raise _taken(str(files.url))
    for name in "model", START_FOLDER:
        ModelFiles(f"{output}/{name}").check_writable()
    if folder.is_local:
        remove_scratch(Path(folder.path))
        remove_scratch(Path(folder.path, "checkpoints"))


def _named(output: str) -> dict[int, ModelFiles]:
    names = filter(CHECKPOINT.fullmatch, Folder(f"{output}/checkpoints").names())
    return {int(n.removeprefix("step-")): ModelFiles(f"{output}/checkpoints/{n}") for n in names}


def _is_own(step: int, files: ModelFiles) -> bool:
    return files.is_ours() and files.read_json(RECORD_FILE).get("step", step) == step


def _has_foreign_log(folder: Folder) -> bool:
    if not (folder.is_file(METRICS_FILE) and folder.size(METRICS_FILE)):
        return folder.exists(METRICS_FILE) and not folder.is_file(METRICS_FILE)
    with suppress(ValueError, TypeError):
        first = (folder.read(METRICS_FILE, 2**16) or b"").partition(b"\n")[0]
        return not FIRST_RECORD.issubset(json.loads(first))
    return True


def _taken(url: str) -> SeesayError:
    return SeesayError(f"{url} is not from a seesay run, and is in its way: choose another output")
