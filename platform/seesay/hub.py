"""Pretrained models on the Hugging Face hub or in a folder, pinned so that they cannot change."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from seesay.errors import SeesayError

BASE_FILE = "base.json"  # in a model folder: the pretrained model that has the rest of its weights
BUNDLE_FOLDER = "vision"
BUNDLED_FILES = ["*.json", "*.jinja", "*.safetensors"]


def is_hub_name(text: str) -> bool:
    """OWNER/NAME[@REVISION], unless it starts with a folder that exists."""
    named = re.fullmatch(r"(\w[\w.-]{0,95})/\w[\w.-]{0,95}(@[\w.-]+)?", text, re.ASCII)
    return bool(named and not Path(named[1]).exists())


@dataclass(frozen=True, kw_only=True)
class Pinned:
    name: str  # on the hub, or a folder
    revision: str  # the hub's commit, or a digest of the folder's weights

    @staticmethod
    def of(reference: str) -> "Pinned":
        """From a folder, NAME or NAME@REVISION."""
        if (folder := Path(reference).expanduser()).is_dir():
            return Pinned(name=str(folder.resolve()), revision=_digest_of_weights(folder))
        name, _, revision = reference.partition("@")
        return Pinned(name=name, revision=_download(name, revision, "config.json").parent.name)

    @staticmethod
    def load(model_folder: Path) -> "Pinned":
        return Pinned(**json.loads((model_folder / BASE_FILE).read_bytes()))

    def save(self, model_folder: Path) -> None:
        record = {"name": self.name, "revision": self.revision}
        (model_folder / BASE_FILE).write_text(json.dumps(record, indent=2) + "\n")

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def __str__(self) -> str:
        return self.name if self.is_folder else f"{self.name}@{self.revision}"

    def read_json(self, file: str) -> dict[str, Any]:
        path = (
            Path(self.name, file) if self.is_folder else _download(self.name, self.revision, file)
        )
        return json.loads(path.read_bytes())

    def located(self, model_folder: Path | None) -> Self:
        """The copy that a model folder bundles, if it has one."""
        if model_folder and (copy := model_folder / BUNDLE_FOLDER / self.revision).is_dir():
            return replace(self, name=str(copy))
        if self.is_folder and _digest_of_weights(Path(self.name)) != self.revision:
            raise ValueError("its weights have changed since it was first used")
        return self

    def bundle(self, model_folder: Path) -> None:
        """Copy it into a model folder, for machines with no model hub."""
        from huggingface_hub import snapshot_download

        with loading(self.name):
            if self.located(model_folder) != self:
                return
            source = self.name
            if not self.is_folder:
                source = snapshot_download(
                    source, revision=self.revision, allow_patterns=BUNDLED_FILES
                )
        (copy := model_folder / BUNDLE_FOLDER / self.revision).mkdir(parents=True)
        for file in (file for pattern in BUNDLED_FILES for file in Path(source).glob(pattern)):
            shutil.copyfile(file, copy / file.name)

    def from_pretrained(self, auto_class: str, **settings: Any) -> Any:
        import transformers

        # The heads and layers that we leave out would each be reported.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        kind = getattr(transformers, auto_class)
        return kind.from_pretrained(
            self.name, revision=self.revision, trust_remote_code=False, **settings
        )


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Report in one line whatever stops a model from loading."""
    try:
        yield
    except SeesayError:
        raise
    except Exception as error:  # the hub, timm and transformers share no base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SeesayError(f"the pretrained model {name} cannot be loaded: {cause}") from error


def _digest_of_weights(folder: Path) -> str:
    if not (weights := sorted(folder.glob("*.safetensors"))):
        raise ValueError("the folder has no .safetensors weights")
    digest = hashlib.sha256()
    for path in weights:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _download(name: str, revision: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file, revision=revision or None))
