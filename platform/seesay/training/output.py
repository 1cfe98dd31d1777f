"""A run's output folder: the model and its checkpoints.

A checkpoint is a model folder with Adam's moments added. With the step, that is the whole state:
the learning rate, the batch and the random numbers all follow from the step.
"""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from seesay.errors import SeesayError
from seesay.models.folder import write_model, write_tensors
from seesay.models.protocol import DialogModel
from seesay.models.storage import MOMENTS_FILE, RECORD_FILE, ModelFiles
from seesay.shards import ShardSet
from seesay.signed import write_signed
from seesay.training.checkpoints import START_FOLDER, checkpoint_url, own_checkpoints
from seesay.training.job import Job
from seesay.training.lease import Lease
from seesay.training.optimizer import OptimizerConfig

VERSION = 2
KEPT_CHECKPOINTS = 2  # and the best that each of them names
# The settings that decide the result. A run may go on with any others changed.
DECIDING = ("model", "start_from", "align", "optimizer", "steps", "batch_size", "seed", "precision")
# Version 1 had these by default. Its runs go on with them, though their jobs now have none.
FIRST_CAPS = {
    "model.caption_words": 40,
    "model.question_words": 20,
    "model.answer_words": 20,
    "model.max_sentence_tokens": 256,
}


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
        self.job, self.lease, self.fs = job, lease, lease.fs
        self.path = lease.folder + job.output.removeprefix(lease.url)  # a stage's lies below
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
        return checkpoint_url(self.job.output, step)

    def check_unchanged(self, key: str, shards: ShardSet) -> None:
        """`key` is data or validation.data, which new workers open anew."""
        if shards.fingerprint != self._settings[key]:
            raise SeesayError(f"{shards.url} holds other dialogs than when the run began")

    def write_text(self, name: str, text: str) -> str:
        """Gives its URL."""
        return f"{self.job.output}/{write_signed(self.fs, self.path, name, text, 'seesay train')}"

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
            with suppress(SeesayError):  # another job's stays
                self._fitting(files)
                files.remove()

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
