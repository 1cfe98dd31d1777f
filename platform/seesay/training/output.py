"""A run's output folder: the model and its checkpoints.

A checkpoint is a model folder with Adam's moments added. With the step, that is the whole state:
the learning rate, the batch and the random numbers all follow from the step.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from seesay.errors import SeesayError
from seesay.models.folder import CONFIG_FILE, write_model, write_tensors, writing
from seesay.models.protocol import DialogModel
from seesay.shards import ShardSet
from seesay.training.job import Job
from seesay.training.lease import Lease
from seesay.training.optimizer import OptimizerConfig

VERSION = 1
RECORD_FILE = "training.json"
MOMENTS_FILE = "optimizer.safetensors"
START_FOLDER = ".start"  # how the first model reaches the workers
KEPT_CHECKPOINTS = 2  # and the best
# The settings that decide the result. A run may go on with any others changed.
DECIDING = ("model", "start_from", "align", "optimizer", "steps", "batch_size", "seed", "precision")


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
        self._settings = _deciding(job) | {"data": ShardSet(str(job.data)).fingerprint}
        if validation := job.validation:
            self._settings |= {
                "validation.metric": validation.metric,
                "validation.dialogs": validation.dialogs,
                "validation.data": ShardSet(str(validation.data)).fingerprint,
                "validation.keep": None if validation.keep == "best" else validation.keep,
            }

    def finished(self) -> bool:
        has_model = self.fs.exists(f"{self.path}/model/{CONFIG_FILE}")
        return has_model and self._fitting("model")["settings"]["steps"] == self.job.steps

    def last_checkpoint(self) -> Saved | None:
        if not (names := self._checkpoints()):
            return None
        record = self._fitting(names[-1])
        best = Best(**record["best"]) if record.get("best") else None
        return Saved(f"{self.job.output}/{names[-1]}", record["step"], best)

    def checkpoint_url(self, step: int) -> str:
        return f"{self.job.output}/{_name(step)}"

    def save_job(self) -> None:
        self.fs.write_text(f"{self.path}/job.yaml", self.job.to_yaml())

    def save(
        self,
        saved: Saved,
        model: DialogModel,
        weights: Mapping[str, Tensor],
        moments: Mapping[str, Tensor] | None = None,
    ) -> None:
        with writing(saved.url) as folder:
            write_model(model, weights, folder)
            if moments:
                write_tensors(moments, folder / MOMENTS_FILE)
            record = {"version": VERSION, "step": saved.step, "settings": self._settings}
            record |= {"best": saved.best._asdict()} if saved.best else {}
            (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
            self.lease.check()

    def prune(self, best: Best | None) -> None:
        """Remove old checkpoints, and those that a killed run left half written."""
        kept = self._checkpoints()[-KEPT_CHECKPOINTS:] + ([_name(best.step)] if best else [])
        for name in self._list_checkpoints():
            if name not in kept:
                self.remove(f"{name}/{CONFIG_FILE}")  # so that half a folder never looks whole
                self.remove(name)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm(f"{self.path}/{name}", recursive=True)

    def _list_checkpoints(self) -> list[str]:
        folder = f"{self.path}/checkpoints"
        paths = self.fs.ls(folder, detail=False) if self.fs.exists(folder) else []
        names = sorted(path.rstrip("/").rpartition("/")[2] for path in paths)
        return [f"checkpoints/{name}" for name in names if name.startswith(("step-", ".partial-"))]

    def _checkpoints(self) -> list[str]:
        """The complete ones, oldest first."""
        names = self._list_checkpoints()
        return [name for name in names if self.fs.exists(f"{self.path}/{name}/{CONFIG_FILE}")]

    def _fitting(self, name: str) -> dict[str, Any]:
        """The record of what is saved under `name`, unless another job saved it."""
        url = f"{self.job.output}/{name}"
        # What an older release had no setting for, it did as that setting's default does.
        plain = replace(
            self.job,
            model=type(self.job.model)(),
            optimizer=OptimizerConfig(),
            start_from=None,
            align=None,
        )
        try:
            record = json.loads(self.fs.cat_file(f"{self.path}/{name}/{RECORD_FILE}"))
            if record["version"] > VERSION:
                raise SeesayError(f"{url}: a newer seesay wrote this; upgrade seesay to go on")
            saved = _deciding(plain) | record["settings"]
            saved["steps"] = max(saved["steps"], self.job.steps)  # a run may be made longer
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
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


def _name(step: int) -> str:
    return f"checkpoints/step-{step:09d}"


def _deciding(job: Job) -> dict[str, Any]:
    """With dotted keys."""
    settings = job.settings()
    flat: dict[str, Any] = {}
    for key in DECIDING:
        value = settings[key]
        flat |= {f"{key}.{k}": v for k, v in value.items()} if type(value) is dict else {key: value}
    return flat
