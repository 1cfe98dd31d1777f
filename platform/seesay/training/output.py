"""A run's output folder: the model, checkpoints and metrics.

A checkpoint is a model folder with Adam's moments added. With the step, that is the whole state:
the learning rate, the batch and the random numbers all follow from the step.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import fsspec
import yaml
from torch import Tensor

from seesay.errors import SeesayError
from seesay.models.folder import CONFIG_FILE, write_model, write_tensors, writing
from seesay.models.protocol import DialogModel
from seesay.training.job import Job

VERSION = 1
RECORD_FILE = "training.json"
MOMENTS_FILE = "optimizer.safetensors"
KEPT_CHECKPOINTS = 2
FREE_KEYS = ("output", "data", "prepare", "workers", "zero", "checkpoint_every")  # of the result


class Saved(NamedTuple):
    url: str
    step: int


class Output:
    def __init__(self, job: Job, data_fingerprint: str) -> None:
        self.job = job
        self.fs, self.path = fsspec.url_to_fs(job.output, use_listings_cache=False)
        self.model_url = f"{job.output}/model"
        self._metrics = f"{self.path}/metrics.jsonl"
        deciding = {key: value for key, value in job.settings().items() if key not in FREE_KEYS}
        self._settings = json.loads(json.dumps(_dotted(deciding | {"data": data_fingerprint})))

    def finished(self) -> bool:
        has_model = self.fs.exists(f"{self.path}/model/{CONFIG_FILE}")
        return has_model and self._fitting("model").step == self.job.steps

    def last_checkpoint(self) -> Saved | None:
        names = self._checkpoints()
        return self._fitting(names[-1]) if names else None

    def begin(self, step: int) -> None:
        """Record the job, and forget the metrics of the steps after `step`, which run again."""
        self.fs.makedirs(self.path, exist_ok=True)
        self._prune()
        settings = json.loads(json.dumps(self.job.settings()))
        self.fs.write_text(f"{self.path}/job.yaml", yaml.safe_dump(settings, sort_keys=False))
        before = self.fs.cat_file(self._metrics) if self.fs.exists(self._metrics) else b""
        self.fs.pipe_file(f"{self._metrics}.part", b"".join(before.splitlines(True)[:step]))
        self.fs.mv(f"{self._metrics}.part", self._metrics)

    def log(self, records: Sequence[Mapping[str, float]]) -> None:
        with self.fs.open(self._metrics, "ab") as file:
            file.write("".join(f"{json.dumps(record)}\n" for record in records).encode())

    def save_model(self, model: DialogModel, weights: Mapping[str, Tensor]) -> None:
        self._save(self.model_url, self.job.steps, model, weights)

    def save_checkpoint(
        self, step: int, model: DialogModel, weights: Mapping[str, Tensor], moments: dict[str, Any]
    ) -> None:
        self._save(f"{self.job.output}/checkpoints/step-{step:09d}", step, model, weights, moments)
        self._prune()

    def _save(
        self,
        url: str,
        step: int,
        model: DialogModel,
        weights: Mapping[str, Tensor],
        moments: dict[str, Tensor] | None = None,
    ) -> None:
        with writing(url) as folder:
            write_model(model, weights, folder)
            if moments:
                write_tensors(moments, folder / MOMENTS_FILE)
            record = {"version": VERSION, "step": step, "settings": self._settings}
            (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")

    def _prune(self) -> None:
        """Remove old checkpoints, and those that a killed run left half written."""
        kept = self._checkpoints()[-KEPT_CHECKPOINTS:]
        for name in self._list_checkpoints():
            if name not in kept:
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

    def _fitting(self, name: str) -> Saved:
        """What is saved under `name`, unless another job saved it."""
        url = f"{self.job.output}/{name}"
        try:
            record = json.loads(self.fs.cat_file(f"{self.path}/{name}/{RECORD_FILE}"))
            if record["version"] > VERSION:
                raise SeesayError(f"{url}: a newer seesay wrote this; upgrade seesay to go on")
            saved, step = record["settings"], record["step"]
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            raise SeesayError(
                f"{url} has no readable {RECORD_FILE}: choose another output, or remove it"
            ) from error
        saved["steps"] = max(saved["steps"], self.job.steps)  # a run may be made longer
        for key, old in saved.items():
            if (new := self._settings.get(key)) != old:
                change = "other data" if key == "data" else f"{key}={old}, not {new}"
                raise SeesayError(
                    f"{url} was trained with {change}: change that back, or choose another output"
                )
        return Saved(url, step)


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= {f"{key}.{k}": v for k, v in value.items()} if type(value) is dict else {key: value}
    return flat
