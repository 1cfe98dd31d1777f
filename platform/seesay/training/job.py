"""The job file: read, overridden and checked whole before anything starts."""

import difflib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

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
from seesay.models.folder import MODELS
from seesay.tasks import parse_source
from seesay.training.optimizer import OptimizerConfig

T = TypeVar("T")
Url = Annotated[str, Field(min_length=1)]
URL_KEYS = ("output", "data", "start_from", "validation.data")


def _refuse_fp16(precision: Any) -> str:
    name = str(precision).lower()
    if name == "fp16":
        raise ValueError("fp16 overflows in Flan-T5, and the loss turns to NaN; use bf16 or fp32")
    return name


@dataclass(frozen=True, kw_only=True)
class Validation:
    data: Url | None = None  # a shard set; with `prepare`, by default the val split that it makes
    every: PositiveInt = 1000  # steps
    patience: PositiveInt | None = None  # stop after so many validations in a row with no gain
    metric: str = "loss"  # or one of the task's, as `seesay evaluate` names it
    dialogs: PositiveInt | None = None  # use only so many


@dataclass(frozen=True, kw_only=True)
class Job:
    output: Url
    data: Url | None = None  # a shard set; with `prepare` it may be left to lie under `output`
    prepare: dict[str, Any] | None = None  # how to make `data`, if it is missing
    model: Any  # the `Config` of one of `MODELS`
    start_from: Url | None = None  # a model folder, whose weights and vocabulary are taken over
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    validation: Validation | None = None
    steps: PositiveInt
    batch_size: PositiveInt  # dialogs in a step, over all workers
    micro_batch_size: PositiveInt | None = None  # the most dialogs that a worker takes at once
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    workers: PositiveInt | None = None  # one for each GPU, or one if there is none
    device: Literal["auto", "cpu", "gpu"] = "auto"
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    offload_optimizer: bool = False
    checkpoint_activations: bool = False
    precision: Annotated[Literal["fp32", "bf16"], BeforeValidator(_refuse_fp16)] = "fp32"
    checkpoint_every: PositiveInt = 1000
    max_restarts: NonNegativeInt = 3  # in a row, with no new checkpoint between them
    metrics_host: str = "127.0.0.1"
    metrics_port: Annotated[int, Field(ge=0, lt=2**16)] = 0  # 0 takes any that is free

    @property
    def model_name(self) -> str:
        return next(name for name, kind in MODELS.items() if isinstance(self.model, kind.Config))

    def settings(self) -> dict[str, Any]:
        """The job as a job file would give it, with every default."""
        model = {"name": self.model_name, **asdict(self.model)}
        return json.loads(json.dumps(asdict(self) | {"model": model}))  # tuples become lists

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.settings(), sort_keys=False)


def read_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    """The job in a YAML file, after overrides such as `optimizer.learning_rate=1e-4`."""
    try:
        settings = _parse(Path(path).read_bytes())
        if not isinstance(settings, dict):
            raise SeesayError("a job file holds `key: value` lines")
        for override in overrides:
            _override(settings, override)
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
    try:
        settings[last] = value if key in URL_KEYS and value != "null" else _parse(value)
    except SeesayError as error:
        raise SeesayError(f"the override {override!r}: {error}") from error


def _build_job(settings: dict[str, Any]) -> Job:
    model = settings.get("model")
    name = model.pop("name", None) if isinstance(model, dict) else None
    kind = MODELS.get(str(name).lower())
    known = [*_keys(Job), "dropout", *(_keys(kind.Config, "model.") if kind else [])]
    _refuse_unknown(settings, known)
    if kind is None:
        raise SeesayError(f"model.name must be {' or '.join(MODELS)}, not {name!r}")
    if "dropout" in settings:
        settings["model"]["dropout"] = settings.pop("dropout")
    job = _validate(Job, settings)
    if job.prepare is not None:
        parse_source(job.prepare)
    elif job.data is None:
        raise SeesayError("data is missing: name a shard set, or add a prepare section")
    elif job.validation and job.validation.data is None:
        raise SeesayError("validation.data is missing: name a shard set")
    if job.offload_optimizer and job.zero == 0:
        raise SeesayError("offload_optimizer needs zero to be 1, 2 or 3")
    return replace(job, model=_validate(kind.Config, job.model, "model"))


def _keys(kind: Any, prefix: str = "") -> Iterator[str]:
    for item in fields(kind):
        yield prefix + item.name
        for section in filter(is_dataclass, (item.type, *get_args(item.type))):
            yield from _keys(section, f"{prefix}{item.name}.")


def _refuse_unknown(settings: dict[str, Any], known: Sequence[str], prefix: str = "") -> None:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key not in known or "." in str(name):
            elsewhere = [k for k in known if k.rpartition(".")[2] == name]
            near = elsewhere or difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"; did you mean {near[0]}?" if near else ""
            if key in known:
                hint = "; in a file, nest the parts of a dotted key"
            raise SeesayError(f"unknown key {key}{hint}")
        if isinstance(value, dict) and any(k.startswith(f"{key}.") for k in known):
            _refuse_unknown(value, known, f"{key}.")


def _validate(kind: type[T], settings: Any, *section: str) -> T:
    try:
        return TypeAdapter(kind).validate_python(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, (*section, *fault["loc"])))
        if fault["type"] == "missing":
            raise SeesayError(f"{key} is missing") from error
        if fault["type"] == "value_error":
            raise SeesayError(f"{key}: {fault['ctx']['error']}") from error
        raise SeesayError(f"{key} is {fault['input']!r}: {fault['msg'].lower()}") from error
