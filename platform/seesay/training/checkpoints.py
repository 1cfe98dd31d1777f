"""What in an output folder is a run's own, and may be removed or replaced."""

import json
import re
from contextlib import suppress
from pathlib import Path

from fsspec import AbstractFileSystem, url_to_fs
from fsspec.implementations.local import LocalFileSystem

from seesay.errors import SeesayError
from seesay.models.storage import RECORD_FILE, ModelFiles, remove_scratch

CHECKPOINT = re.compile(r"step-(\d{9})")
START_FOLDER = ".start"  # how the first model reaches the workers
METRICS_FILE = "metrics.jsonl"
FIRST_RECORD = {"step", "loss", "gradient_norm", "tokens", "learning_rate", "step_s"}


def checkpoint_url(output: str, step: int) -> str:
    return f"{output}/checkpoints/step-{step:09d}"


def own_checkpoints(output: str) -> dict[int, ModelFiles]:
    """By step, oldest first. Some may be half written."""
    return {step: files for step, files in _named(output).items() if _is_own(step, files)}


def claim(output: str) -> None:
    """Before any work: refuse what is in a run's way, and clear what a killed one has left."""
    fs, path = url_to_fs(output, use_listings_cache=False)
    for name in "checkpoints", "tensorboard":
        if fs.isfile(f"{path}/{name}"):
            raise _taken(f"{output}/{name}")
    if _is_foreign_log(fs, f"{path}/{METRICS_FILE}"):
        raise _taken(f"{output}/{METRICS_FILE}")
    named = _named(output)
    latest = max((step for step, files in named.items() if _is_own(step, files)), default=0)
    for step, files in named.items():
        if step > latest and files.names():
            raise _taken(str(files.url))
    for name in "model", START_FOLDER:
        ModelFiles(f"{output}/{name}").check_writable()
    if isinstance(fs, LocalFileSystem):
        remove_scratch(Path(path))
        remove_scratch(Path(path, "checkpoints"))


def _named(output: str) -> dict[int, ModelFiles]:
    fs, path = url_to_fs(output, use_listings_cache=False)
    try:
        names = [entry.rpartition("/")[2] for entry in fs.ls(f"{path}/checkpoints", detail=False)]
    except FileNotFoundError:
        return {}
    steps = sorted(int(match[1]) for name in names if (match := CHECKPOINT.fullmatch(name)))
    return {step: ModelFiles(checkpoint_url(output, step)) for step in steps}


def _is_own(step: int, files: ModelFiles) -> bool:
    return files.is_ours() and files.read_json(RECORD_FILE).get("step", step) == step


def _is_foreign_log(fs: AbstractFileSystem, path: str) -> bool:
    if not fs.isfile(path):
        return bool(fs.exists(path))
    first = fs.head(path, 2**16).partition(b"\n")[0] if fs.size(path) else b""
    with suppress(ValueError, TypeError):
        return not FIRST_RECORD.issubset(json.loads(first))
    return bool(fs.size(path))


def _taken(url: str) -> SeesayError:
    return SeesayError(f"{url} is not from a seesay run, and is in its way: choose another output")
