"""A model folder's files on any file system: written whole, checked, and told from a user's own."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seesay.errors import SeesayError
from seesay.storage import Folder

FORMAT = "seesay-model"
CONFIG_FILE = "config.json"  # written last, with the others' checksums: it marks a folder complete
WEIGHTS_FILE = "model.safetensors"
RECORD_FILE = "training.json"  # written first and removed last: it marks half a folder as ours
MOMENTS_FILE = "optimizer.safetensors"
# What seesay wrote, where no config.json lists it: before format 4, or in half a folder.
USUAL_FILES = re.compile(
    r"(config|training|base|t5|bert|tokenizer|vocabulary)\.json|(model|optimizer)\.safetensors"
    r"|vision/[0-9a-f]{40,64}/[^/]+\.(json|jinja|safetensors)"
)
SCRATCH = re.compile(r"\.partial-([0-9a-f]{8}-)?[a-z0-9_]{8}")


class ModelFiles(Folder):
    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such object."""
        with suppress(ValueError):
            if isinstance(value := json.loads(self.read(name) or b""), dict):
                return value
        return {}

    def listed(self) -> dict[str, Any]:
        return self.read_json(CONFIG_FILE).get("files", {})

    def is_ours(self) -> bool:
        described = self.read_json(CONFIG_FILE).get("format") == FORMAT
        return described or {"version", "step", "settings"} <= self.read_json(RECORD_FILE).keys()

    def is_complete(self) -> bool:
        return self.is_file(CONFIG_FILE)

    def own_names(self) -> list[str]:
        if not self.is_ours():
            return []
        if listed := self.listed():
            return [name for name in self.files() if name in listed or name == CONFIG_FILE]
        return list(filter(USUAL_FILES.fullmatch, self.files()))

    def damage(self, names: Iterable[str] | None = None) -> str | None:
        """The first of its files, or of `names`, that is not as it was written."""
        if not self.read_json(CONFIG_FILE):
            return f"{CONFIG_FILE} cannot be read"
        listed = self.listed()
        for name in listed if names is None else names:
            if not self.is_file(name):
                return f"{name} is missing"
            if self.checksum(name) != listed[name]:
                return f"{name} does not match its checksum"
        return None

    def check_writable(self) -> None:
        if self.files() and not self.is_ours():
            raise SeesayError(f"{self.url} holds other files than a model: choose another folder")

    def remove_model(self) -> None:
        """Only what seesay wrote. At no moment does the rest look complete."""
        self._remove(self.own_names())

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """An empty local folder whose files then replace the model's. Any others stay."""
        self.check_writable()
        with self._scratch() if self.is_local else TemporaryDirectory() as scratch:
            (folder := Path(scratch, "new")).mkdir()
            yield folder
            new, old = _seal(folder), self.own_names()
            if taken := (set(self.files()) - set(old)).intersection(new):
                raise SeesayError(f"{self.url}/{min(taken)} is not the model's own: move it")
            if self.is_local and not self.exists():
                folder.rename(Path(self.path).resolve())
                return
            self._remove([name for name in old if name == CONFIG_FILE or name not in new])
            for name in sorted(new, key=_order):
                self.move_in(name, folder / name)

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """As a local folder."""
        if self.is_local:
            yield Path(self.path)
            return
        with TemporaryDirectory() as scratch:
            for name in self.own_names():
                self.download(name, Path(scratch, name))
            yield Path(scratch)

    def _scratch(self) -> TemporaryDirectory[str]:
        """Beside the folder, so that a rename moves it there."""
        target = Path(self.path).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".partial-{zlib.crc32(os.fsencode(target.name)):08x}-"
        remove_scratch(target.parent, prefix)
        return TemporaryDirectory(prefix=prefix, dir=target.parent)

    def _remove(self, names: list[str]) -> None:
        for name in sorted(names, key=_order, reverse=True):
            self.remove(name)
        if self.is_local:
            for folder in sorted({p for name in names for p in Path(name).parents}, reverse=True):
                with suppress(OSError):  # it holds more
                    Path(self.path, folder).rmdir()


def remove_scratch(parent: Path, prefix: str = "") -> None:
    """What a process that was killed while writing has left."""
    for folder in parent.glob(f"{prefix}*"):
        named = SCRATCH.fullmatch(folder.name) and folder.is_dir()
        if named and {entry.name for entry in folder.iterdir()} <= {"new"}:
            shutil.rmtree(folder)


def _order(name: str) -> tuple[bool, bool]:
    return name == CONFIG_FILE, name != RECORD_FILE


def _seal(folder: Path) -> list[str]:
    """List the files in config.json. Gives all names."""
    files = ModelFiles(folder)
    names = files.files()
    listed = {name: files.checksum(name) for name in names if name != CONFIG_FILE}
    config = files.read_json(CONFIG_FILE) | {"files": listed}
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    return names
