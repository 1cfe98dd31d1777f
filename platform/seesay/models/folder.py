"""The model folder: config.json, safetensors weights, and a tokenizer or vocabulary."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seesay.dialog import FeatureSpec
from seesay.errors import SeesayError
from seesay.families import check_tiles, family_of
from seesay.hub import BASE_FILE, BUNDLE_FOLDER, Pinned, is_hub_name, loading
from seesay.lazy import LazyClasses
from seesay.models.files import (
    CONFIG_FILE,
    FORMAT,
    MOMENTS_FILE,
    RECORD_FILE,
    WEIGHTS_FILE,
    ModelFiles,
)
from seesay.models.interface import DialogModel, ModelConfig
from seesay.models.lora import Lora

MODELS: Mapping[str, type[DialogModel]] = LazyClasses(
    {
        "crossmod": "seesay.models.crossmod:FlanT5",
        "raanet": "seesay.models.raanet:RaaNet",
        "vlm": "seesay.models.vlm:Vlm",
    }
)

VERSION = 4  # earlier ones lack checksums, and some settings, whose defaults do what they did


def model_name(config: ModelConfig) -> str:
    return next(name for name, kind in MODELS.items() if type(config) is kind.Config)


def save_model(model: DialogModel, url: str | Path) -> None:
    with ModelFiles(url).writing() as folder:
        write_model(model, model.state_dict(), folder)


def load_model(url: str | Path, device: torch.device | str | None = None) -> DialogModel:
    """The model at `url` in eval mode, on `device`: by default the GPU, if there is one."""
    with opened_model(url, device) as (model, _):
        return model


@contextmanager
def opened_model(
    url: str | Path, device: torch.device | str | None
) -> Iterator[tuple[DialogModel, Path | None]]:
    """The model, and for the time being its files as a local folder, if it is one of seesay's."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if pretrained := _pretrained(url):
        from seesay.models.vlm import Vlm, VlmConfig

        base, tiles = pretrained
        yield Vlm(VlmConfig(base=base.name, tiles=tiles, lora=None), base).to(device).eval(), None
        return
    record = read_config(url)
    with ModelFiles(url).reading() as folder:
        check_intact(url, folder)
        try:
            model = _restore(record, folder)
        except Exception as error:  # the tokenizers library raises nothing narrower
            if isinstance(error, SeesayError) and (folder / BASE_FILE).exists():  # about its base
                raise
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            raise SeesayError(f"{url}: the model folder is damaged ({cause})") from error
        yield model.to(device).eval(), folder


def _restore(record: dict[str, Any], folder: Path) -> DialogModel:
    kind, settings = MODELS[record["model"]], record["config"]
    features = {
        name: FeatureSpec(**{**spec, "grid": spec["grid"] and tuple(spec["grid"])})
        for name, spec in record["features"].items()
    }
    lora = {"lora": Lora(**settings["lora"])} if settings.get("lora") else {}
    with _NoRandomInit():
        model = kind.restore(kind.Config(**settings | lora), features, folder)
    borrowed = {name: value for name, value in model.state_dict().items() if name in model.borrowed}
    model.load_state_dict(borrowed | load_file(folder / WEIGHTS_FILE))
    model.longest_answer = record.get("longest_answer", 0)
    return model


def with_tiles(url: str | Path, tiles: int | None) -> str | Path:
    """A pretrained model's name or folder, with the tiles that it is to cut a picture into."""
    return url if tiles is None else f"{url},tiles={tiles}"


def pinned_url(url: str | Path) -> str:
    """What gives the same model later, and in another working directory."""
    if pretrained := _pretrained(url):
        return str(with_tiles(str(pretrained[0]), pretrained[1]))
    return ModelFiles(url).absolute_url


def check_loadable(url: str | Path) -> None:
    if not _pretrained(url):
        read_config(url)


def _pretrained(url: str | Path) -> tuple[Pinned, int] | None:
    """If `url` is a name on the hub or a folder of transformers': that model, and its tiles."""
    name, tiles, *_ = *re.split(r",tiles=(-?\d{1,9})$", str(url)), None
    files = ModelFiles(name := str(name))
    if not (is_hub_name(name) or (files.is_local and "model_type" in files.read_json(CONFIG_FILE))):
        if tiles:
            raise SeesayError(f"{name} is no pretrained model, and only those take tiles")
        return None
    try:
        with loading(name):
            base = Pinned.of(name)
            check_tiles(int(tiles or 1))
    except SeesayError as error:
        if is_hub_name(name):
            raise SeesayError(f"{name}: no model folder here, and {error}") from error
        raise
    family_of(base)
    return base, int(tiles or 1)


def check_intact(url: str | Path, folder: Path) -> None:
    """The files that answering reads, in the local copy of `url`."""
    files = ModelFiles(folder)
    optional: tuple[str, ...] = RECORD_FILE, MOMENTS_FILE
    if not (folder / BUNDLE_FOLDER).exists():  # without its bundle, a model turns to the hub
        optional += (f"{BUNDLE_FOLDER}/",)
    if damage := files.damage(name for name in files.listed() if not name.startswith(optional)):
        raise SeesayError(f"{url}: the model folder is damaged ({damage})")


def read_config(url: str | Path) -> dict[str, Any]:
    """The folder's config.json, once it is clear that this release can load the model."""
    files = ModelFiles(url)
    if (text := files.read(CONFIG_FILE)) is None:
        if files.is_file(f"model/{CONFIG_FILE}"):
            raise SeesayError(f"{url} is a run's output: its model folder is {url}/model")
        raise SeesayError(f"{url}: no model folder here (found no {CONFIG_FILE})")
    try:
        record = json.loads(text)
    except ValueError as error:
        raise SeesayError(f"{url}/{CONFIG_FILE} is damaged: {error}") from error
    match record:
        case {"format": "seesay-model", "version": int(version), "model": str(name)}:
            if version > VERSION or name not in MODELS:
                raise SeesayError(
                    f"{url}: a newer seesay wrote this model ({name}, format version {version}); "
                    "upgrade seesay to load it"
                )
            return record
    raise SeesayError(f"{url}/{CONFIG_FILE} does not describe a seesay model")


def check_features(model: DialogModel, features: Mapping[str, FeatureSpec]) -> None:
    """Refuse features other than those that the model was trained on."""
    for name, spec in model.features.items():
        if name not in features:
            raise SeesayError(
                f"the model reads the features {name!r}, but the data has {sorted(features)}"
            )
        wanted, found = _settings(spec), _settings(features[name])
        if differences := [
            f"{key} is {found.get(key)}, not {wanted.get(key)}"
            for key in wanted | found
            if wanted.get(key) != found.get(key)
        ]:
            raise SeesayError(
                f"the data's features {name!r} are not the model's ({'; '.join(differences)}): "
                "prepare the data with the settings that the model was trained on"
            )


def write_model(model: DialogModel, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Fill a local folder. Weights come apart, since a model under ZeRO does not hold its own."""
    record = {
        "format": FORMAT,
        "version": VERSION,
        "model": model_name(model.config),
        "config": asdict(model.config),
        "longest_answer": model.longest_answer,
        "features": {name: asdict(spec) for name, spec in model.features.items()},
    }
    model.save_assets(folder)
    own = {name: value for name, value in weights.items() if name not in model.borrowed}
    write_tensors(own, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps(record, indent=2) + "\n")


def write_tensors(tensors: Mapping[str, Tensor], file: Path) -> None:
    file.touch()
    usual_mode = file.stat().st_mode
    # Copies, because safetensors refuses views of one buffer, such as cuDNN's LSTM weights.
    save_file({name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}, file)
    file.chmod(usual_mode)  # safetensors lets only the owner read it, and a server may be another


def _settings(spec: FeatureSpec) -> dict[str, Any]:
    settings = {**spec.extractor, "width": spec.width, "grid": spec.grid}
    return json.loads(json.dumps(settings))  # so that a tuple equals the list read back


class _NoRandomInit(TorchFunctionMode):
    """Leaves new weights unset. Unlike the meta device, it lets computed buffers be computed."""

    SKIPPED = frozenset({"uniform_", "normal_", "kaiming_uniform_"})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", None) in self.SKIPPED:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))
