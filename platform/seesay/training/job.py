"""The job file: read, overridden and checked whole before anything starts."""

import difflib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from seesay.errors import SeesayError
from seesay.files import user_path
from seesay.models.folder import MODELS, model_name
from seesay.tasks import parse_task
from seesay.training.optimizer import OptimizerConfig

Url = Annotated[str, Field(min_length=1)]
Epochs = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# An override's value is YAML, but for these keys: a file's name may hold anything.
PATH_KEYS = ("output", "data", "start_from", "validation.data", "prepare.dialogs")
LENGTH_KEYS = {"steps": "epochs", "epochs": "steps"}  # to override one is to drop the other
MODEL_PATHS = ("t5", "glove", "bert", "base")  # settings that may name a file or folder
ALIGN_FOLDER = "align"


def _refuse_fp16(precision: Any) -> str:
    name = str(precision).lower()
    if name == "fp16":
        raise ValueError("fp16 overflows in Flan-T5, and the loss turns to NaN; use bf16 or fp32")
    return name


@dataclass(frozen=True, kw_only=True)
class Validation:
    data: Url | None = None  # a shard set; with `prepare`, by default the val split that it makes
    every: PositiveInt | Literal["epoch"] = 1000  # steps
    patience: PositiveInt | None = None  # stop after so many validations in a row with no gain
    metric: str = "loss"  # or one of the task's, as `seesay evaluate` names it
    dialogs: PositiveInt | None = None  # use only so many
    keep: Literal["best", "latest"] = "best"  # the latest that is not clearly worse than the best


@dataclass(frozen=True, kw_only=True)
class Length:
    steps: PositiveInt = 0  # 0 until `epochs` has been worked out
    epochs: Epochs | None = None


@dataclass(frozen=True, kw_only=True)
class Alignment(Length):
    """A first stage for cross-modulation, in which its blocks learn without T5."""

    batch_size: PositiveInt | None = None  # the job's
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)


@dataclass(frozen=True, kw_only=True)
class Job(Length):
    output: Url
    data: Url | None = None  # a shard set; with `prepare` it may be left to lie under `output`
    prepare: dict[str, Any] | None = None  # how to make `data`, if it is missing
    model: Any  # the `Config` of one of `MODELS`
    start_from: Url | None = None  # a model folder, whose weights and vocabulary are taken over
    align: Alignment | None = None
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    validation: Validation | None = None
    batch_size: PositiveInt  # dialogs in a step, over all workers
    per_picture: PositiveInt | None = None  # the most dialogs about one that stay together
    micro_batch_size: PositiveInt | None = None  # the most dialogs that a worker takes at once
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    workers: PositiveInt | None = None  # one for each GPU, or one if there is none
    device: Literal["auto", "cpu", "gpu"] = "auto"
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    offload_optimizer: bool = False
    checkpoint_activations: bool = False
    precision: Annotated[Literal["fp32", "bf16", "auto"], BeforeValidator(_refuse_fp16)] = "fp32"
    checkpoint_every: PositiveInt = 1000
    max_restarts: NonNegativeInt = 3  # in a row, with no new checkpoint between them
    metrics_host: str = "127.0.0.1"
    metrics_port: Annotated[int, Field(ge=0, lt=2**16)] = 0  # 0 takes any that is free

    @property
    def model_name(self) -> str:
        return model_name(self.model)

    @property
    def title(self) -> str:
        return "the blocks of crossmod" if getattr(self.model, "align", False) else self.model_name

    def settings(self) -> dict[str, Any]:
        """The job as a job file would give it, with every default."""
        model = {"name": self.model_name, **asdict(self.model)}
        settings = json.loads(json.dumps(asdict(self) | {"model": model}))  # tuples become lists
        for section in filter(None, (settings, settings["align"])):
            del section["epochs" if section["steps"] else "steps"]
        return settings

    def first_stage(self) -> "Job | None":
        """`align`, as a job of its own."""
        if self.align is None:
            return None
        stage: dict[str, Any] = vars(self.align).copy()
        stage["batch_size"] = self.align.batch_size or self.batch_size
        model, output = replace(self.model, align=True), f"{self.output}/{ALIGN_FOLDER}"
        return replace(self, **stage, model=model, output=output, align=None, validation=None)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.settings(), sort_keys=False)


def read_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    """The job in a YAML file, after overrides such as `optimizer.learning_rate=1e-4`."""
    try:
        settings = _parse(user_path(path).read_bytes())
        if not isinstance(settings, dict):
            raise SeesayError("a job file holds `key: value` lines")
        _override_all(settings, overrides)
        return _build_job(settings)
    except OSError as error:
        raise SeesayError(f"{path}: {error.strerror}") from error
    except SeesayError as error:
        raise SeesayError(f"{path}: {error}") from error


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:  # YAML readers keep the last one in silence
                raise SeesayError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise SeesayError(f"{line}not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise SeesayError(f"not valid YAML in UTF-8: {str(error).splitlines()[0]}") from error


def _override_all(settings: dict[str, Any], overrides: Sequence[str]) -> None:
    """A `prepare` section with `dialogs: null` waits for them, and until then `data` counts."""
    keys = [override.partition("=")[0] for override in overrides]
    if {"steps", "epochs"} <= set(keys):
        raise SeesayError("give steps or epochs, not both")
    if _waits_for_dialogs(settings) and "prepare.dialogs" in keys:
        settings.pop("data", None)
        if isinstance(settings.get("validation"), dict):
            settings["validation"].pop("data", None)
    for override in overrides:
        _override(settings, override)
    if _waits_for_dialogs(settings):
        if given := [key for key in keys if key.startswith("prepare.")]:
            raise SeesayError(f"{given[0]} needs prepare.dialogs=FILE")
        settings["prepare"] = None


def _waits_for_dialogs(settings: dict[str, Any]) -> bool:
    return isinstance(prepare := settings.get("prepare"), dict) and not prepare.get("dialogs", True)


def _override(settings: dict[str, Any], override: str) -> None:
    key, equals, value = override.partition("=")
    if not (key and equals):
        raise SeesayError(f"the override {override!r} is not key=value")
    *sections, last = key.split(".")
    for section in sections:
        settings[section] = settings.get(section) or {}
        settings = settings[section]
        if not isinstance(settings, dict):
            raise SeesayError(f"the override {override!r}: {section} has no keys")
    if last in LENGTH_KEYS:
        settings.pop(LENGTH_KEYS[last], None)
    listed = value.startswith("[") and value.endswith("]")
    as_typed = key in PATH_KEYS or (key == "prepare.images" and not listed)
    try:
        settings[last] = value if as_typed and value != "null" else _parse(value)
    except SeesayError as error:
        raise SeesayError(f"the override {override!r}: {error}") from error


def _build_job(settings: dict[str, Any]) -> Job:
    model = settings.get("model")
    name = model.pop("name", None) if isinstance(model, dict) else None
    kind = MODELS.get(str(name).lower())
    known = [*_keys(Job), "dropout", *(_keys(kind.Config, "model.") if kind else [])]
    if kind:
        _refuse_another_models(model, str(name).lower())
    _refuse_unknown(settings, known)
    if kind is None:
        raise SeesayError(f"model.name must be one of {', '.join(MODELS)}, not {name!r}")
    if "dropout" in settings:
        settings["model"]["dropout"] = settings.pop("dropout")
    job = _validate(Job, settings)
    for prefix, length in {"": job, "align.": job.align}.items():
        if length and length.steps and length.epochs:
            raise SeesayError(f"give {prefix}steps or {prefix}epochs, not both")
        if length and not (length.steps or length.epochs):
            raise SeesayError(f"{prefix}steps is missing: give it, or {prefix}epochs")
    if job.prepare is not None:
        parse_task(job.prepare)
    elif job.data is None:
        raise SeesayError("data is missing: name a shard set, or add a prepare section")
    elif job.validation and job.validation.data is None:
        raise SeesayError("validation.data is missing: name a shard set")
    if job.offload_optimizer and job.zero == 0:
        raise SeesayError("offload_optimizer needs zero to be 1, 2 or 3")
    if job.validation and (job.validation.keep, job.validation.metric) == ("latest", "loss"):
        raise SeesayError("validation.keep=latest needs a metric other than loss: set it to best")
    paths = {key: job.model[key] for key in MODEL_PATHS if isinstance(job.model.get(key), str)}
    model = job.model | {key: os.path.expanduser(path) for key, path in paths.items()}
    job = replace(job, model=_validate(kind.Config, model, "model"))
    if job.prepare and (features := job.model.features_to_prepare):
        job = replace(job, prepare={"features": features} | job.prepare)
    if job.align and job.model_name != "crossmod":
        raise SeesayError(f"align is a stage of crossmod, and this job trains {job.model_name}")
    try:
        job.first_stage()
    except ValueError as error:
        raise SeesayError(f"{error}: set align=null") from error
    return job


def _refuse_another_models(settings: Any, name: str) -> None:
    for key in settings:
        owners = [owner for owner, kind in MODELS.items() if key in _keys(kind.Config)]
        if owners and name not in owners:
            raise SeesayError(
                f"model.{key} is a setting of {owners[0]}, and this job trains {name}"
            )


def _keys(kind: Any, prefix: str = "") -> Iterator[str]:
    for item in fields(kind):
        yield prefix + item.name
        for section in filter(is_dataclass, (item.type, *get_args(item.type))):
            yield from _keys(section, f"{prefix}{item.name}.")


def _refuse_unknown(settings: dict[str, Any], known: Sequence[str], prefix: str = "") -> None:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key not in known or "." in str(name):
            elsewhere = sorted((k for k in known if k.rpartition(".")[2] == name), key=len)
            near = elsewhere or difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"; did you mean {near[0]}?" if near else ""
            if key in known:
                hint = "; in a file, nest the parts of a dotted key"
            raise SeesayError(f"unknown key {key}{hint}")
        if isinstance(value, dict) and any(k.startswith(f"{key}.") for k in known):
            _refuse_unknown(value, known, f"{key}.")


def _validate[T](kind: type[T], settings: Any, *section: str) -> T:
    try:
        return TypeAdapter(kind).validate_python(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, (*section, *fault["loc"])))
        key = key.removesuffix(".constrained-int")  # pydantic's name for one side of a union
        if fault["type"] == "missing":
            raise SeesayError(f"{key} is missing") from error
        if fault["type"] == "value_error":
            raise SeesayError(f"{key}: {fault['ctx']['error']}") from error
        raise SeesayError(f"{key} is {fault['input']!r}: {fault['msg'].lower()}") from error
