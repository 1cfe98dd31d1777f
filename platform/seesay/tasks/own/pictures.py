"""Finds the picture that a record names or holds."""

import base64
import hashlib
import posixpath
import shutil
import tempfile
import unicodedata
import weakref
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from seesay.files import PICTURE_SUFFIXES, printable, user_path


class Pictures:
    """Where no file has the very name, names match as they would on a Mac or on Windows."""

    def __init__(self, folder: Path, needed: bool) -> None:
        self.folder, self.needed = folder, needed
        self._paths: dict[str, Path] = {}  # by name
        self._names: dict[str, str] = {}  # by what was typed
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def path(self, name: str) -> Path:
        """The file or, if there is none, where it was expected."""
        return self._paths[name]

    def find(self, name: str) -> Path:
        """For a name that shards have kept."""
        return self.path(str(self.name(name)))

    def name(self, value: Any) -> str | None:
        """Of a path, a data: URL, bytes, or an object with one of these as `datasets` has them."""
        if isinstance(value, dict):
            label = value.get("path")
            if isinstance(data := value.get("bytes"), bytes):
                return self._unpack(data, posixpath.basename(str(label or "")))
            value = label or value.get("url")
        if isinstance(value, bytes):
            return self._unpack(value, "")
        if isinstance(value, list | dict):
            raise ValueError("the image is neither a path nor a picture")
        if not (typed := "" if value is None else str(value)).strip():
            return None
        if typed.startswith("data:"):
            return self._unpack(base64.b64decode(typed.partition(",")[2]), "")
        if typed not in self._names:
            try:
                self._names[typed] = self._find(typed)
            except OSError as error:
                raise ValueError(f"the image {typed[:60]!r}: {error.strerror}") from error
        return self._names[typed]

    def _find(self, typed: str) -> str:
        name = unquote(typed[7:]) if typed.startswith("file://") else typed
        with suppress(FileNotFoundError, NotADirectoryError):
            (self.folder / name).stat()  # `is_file` would hide why it cannot be reached
        if not (path := self.folder / name).is_file():
            if self.needed and name.strip().lower().startswith(("http://", "https://")):
                raise ValueError("the image is a web address: download it, and name the file")
            name = name.strip().replace("\\", "/")
            path = self._loosely(self.folder / user_path(name))
        name = printable(posixpath.normpath(name))
        self._paths.setdefault(name, path)
        return name

    def _loosely(self, path: Path) -> Path:
        """In any letter case and Unicode form, and with or without the suffix."""
        if path.exists() or path.parent == path:
            return path
        parent = self._loosely(path.parent)
        if (parent / path.name).exists():
            return parent / path.name
        found = self._listing(parent).get(_folded(path.name), [])
        if len(found) > 1:
            raise ValueError(f"the image {path.name!r} could be {found[0]!r} or {found[1]!r}")
        return parent / found[0] if found else path

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            for path in sorted(folder.iterdir()) if folder.is_dir() else ():
                listing[_folded(path.name)].append(path.name)
                if path.suffix.lower() in PICTURE_SUFFIXES:
                    listing[_folded(path.stem)].append(path.name)
        return self._listings[folder]

    def _unpack(self, data: bytes, label: str) -> str:
        """Into a file, so that a table of photos need not fit in memory."""
        digest = hashlib.sha256(data).hexdigest()
        name, path = f"{label}#{digest[:16]}", self._scratch / digest
        if not path.exists():
            path.write_bytes(data)
        self._paths[name] = path
        return name

    @cached_property
    def _scratch(self) -> Path:
        folder = tempfile.mkdtemp(prefix="seesay-pictures-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def _folded(name: str) -> str:
    """Also takes the narrow space in a Mac's screenshot names for the one that people type."""
    return unicodedata.normalize("NFKC", name).casefold()
