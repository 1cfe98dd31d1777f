"""The model folder: config.json, safetensors weights, and a tokenizer or vocabulary."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from fsspec import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seesay.dialog import FeatureSpec
from seesay.errors import SeesayError
from seesay.models.crossmod import CrossMod
from seesay.models.protocol import DialogModel
from seesay.models.raanet import RaaNet

MODELS: dict[str, type[DialogModel]] = {"crossmod": CrossMod, "raanet": RaaNet}

FORMAT = "seesay-model"
VERSION = 3  # earlier ones lack some settings, whose defaults do what they did
CONFIG_FILE = "config.json"  # written last: a folder that has it is complete
WEIGHTS_FILE = "model.safetensors"


def save_model(model: DialogModel, url: str | Path) -> None:
    with writing(url) as folder:
        write_model(model, model.state_dict(), folder)


def load_model(url: str | Path, device: torch.device | str | None = None) -> DialogModel:
    """The model at `url` in eval mode, on `device`: by default the GPU, if there is one."""
    with opened_model(url, device) as (model, _):
        return model


@contextmanager
def opened_model(
    url: str | Path, device: torch.device | str | None
) -> Iterator[tuple[DialogModel, Path]]:
    """The model, and for the time being its files as a local folder."""
    record = read_config(url)
    kind = MODELS[record["model"]]
    with reading(url) as folder:
        try:
            features = {
                name: FeatureSpec(**{**spec, "grid": spec["grid"] and tuple(spec["grid"])})
                for name, spec in record["features"].items()
            }
            with _NoRandomInit():
                model = kind.restore(kind.Config(**record["config"]), features, folder)
            model.load_state_dict(load_file(folder / WEIGHTS_FILE))
        except Exception as error:  # the tokenizers library raises nothing narrower
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            raise SeesayError(f"{url}: the model folder is damaged ({cause})") from error
        yield model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval(), folder


def read_config(url: str | Path) -> dict[str, Any]:
    """The folder's config.json, once it is clear that this release can load the model."""
    fs, path = url_to_fs(str(url))
    if not fs.isfile(f"{path}/{CONFIG_FILE}"):
        if fs.isfile(f"{path}/model/{CONFIG_FILE}"):
            raise SeesayError(f"{url} is a run's output: its model folder is {url}/model")
        raise SeesayError(f"{url}: no model folder here (found no {CONFIG_FILE})")
    try:
        record = json.loads(fs.cat_file(f"{path}/{CONFIG_FILE}"))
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
        "model": next(name for name, kind in MODELS.items() if isinstance(model, kind)),
        "config": asdict(model.config),
        "features": {name: asdict(spec) for name, spec in model.features.items()},
    }
    model.save_assets(folder)
    write_tensors(weights, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps(record, indent=2) + "\n")


def write_tensors(tensors: Mapping[str, Tensor], file: Path) -> None:
    file.touch()
    usual_mode = file.stat().st_mode
    # Copies, because safetensors refuses views of one buffer, such as cuDNN's LSTM weights.
    save_file({name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}, file)
    file.chmod(usual_mode)  # safetensors lets only the owner read it, and a server may be another


@contextmanager
def writing(url: str | Path) -> Iterator[Path]:
    """An empty local folder that becomes the model folder at `url`, whole or not at all."""
    fs, path = url_to_fs(str(url))
    replacing = fs.exists(f"{path}/{CONFIG_FILE}")
    if replacing:
        read_config(url)  # replace only a model of ours
    if isinstance(fs, LocalFileSystem):
        target = Path(path).resolve()
        if not replacing and target.exists() and any(target.iterdir()):
            raise SeesayError(f"{url} holds other files than a model: choose another folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
            folder = Path(scratch, "new")
            folder.mkdir()
            yield folder
            if target.exists():
                target.rename(Path(scratch, "old"))
            folder.rename(target)
        return
    # An object store cannot rename a folder, so there the config file marks it complete.
    with TemporaryDirectory() as scratch:
        yield Path(scratch)
        if replacing:
            fs.rm_file(f"{path}/{CONFIG_FILE}")
        names = [file.relative_to(scratch) for file in Path(scratch).rglob("*") if file.is_file()]
        for name in sorted(names, key=lambda name: str(name) == CONFIG_FILE):
            fs.makedirs(fs._parent(f"{path}/{name}"), exist_ok=True)
            fs.put_file(f"{scratch}/{name}", f"{path}/{name}")


@contextmanager
def reading(url: str | Path) -> Iterator[Path]:
    """The folder at `url` as a local one."""
    fs, path = url_to_fs(str(url))
    if isinstance(fs, LocalFileSystem):
        yield Path(path)
        return
    with TemporaryDirectory() as scratch:
        for file in fs.find(path):
            local = Path(scratch, Path(file).relative_to(path))
            local.parent.mkdir(parents=True, exist_ok=True)
            fs.get_file(file, str(local))
        yield Path(scratch)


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
