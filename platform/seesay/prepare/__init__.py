"""From a task's dialogs to shard sets: read, check, add features, write."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from seesay.dialog import Dialog
from seesay.errors import SeesayError, note
from seesay.files import digest_of
from seesay.shards import ShardWriter
from seesay.shards.format import (
    FINISHED,
    FORMAT,
    UNFINISHED,
    Manifest,
    read_manifest,
    write_manifest,
)
from seesay.shards.writer import SHARD_BYTES
from seesay.storage import Folder
from seesay.tasks import parse_task
from seesay.tasks.records import summary
from seesay.tasks.task import Reading, Task

if TYPE_CHECKING:
    from seesay.prepare.features import FeatureMaker
    from seesay.vision import Extractor

__all__ = ["prepare", "prepare_for"]

ELSEWHERE = "choose another output, or delete that one"


@dataclass
class _Split:
    folder: Folder
    manifest: Manifest  # with the shards that an earlier run finished
    reading: Reading


def prepare(
    task: Task | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    ray: bool | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> list[str]:
    """Write a shard set for each split of `task`, or finish it. Gives their URLs.

    Features are extracted on Ray if `ray` is true, or if it is None and the job is long.
    """
    task = task if isinstance(task, Task) else parse_task(task)
    folders = {split: Folder(f"{Folder(out).url}/{split}") for split in task.splits()}
    earlier = {split: _earlier_run(folder, task) for split, folder in folders.items()}
    finished = {split for split, folder in folders.items() if folder.size(FINISHED) is not None}
    urls = [folder.url for folder in folders.values()]
    # Generated data follows from its settings alone; files may have changed since.
    to_read = [split for split in folders if split not in finished or task.files()]
    if not to_read:
        return urls

    maker = None
    if chosen := task.chosen_features():
        from seesay.prepare.features import FeatureMaker  # text alone needs no torch

        maker = FeatureMaker(chosen, task, ray)
    splits = []
    for split, reading in zip(to_read, task.read_splits(to_read), strict=True):
        inputs, pictures = _digest_inputs(task, reading, maker)
        manifest = earlier[split] or Manifest(
            task=task.name, settings=task.settings(), inputs=inputs, pictures=pictures
        )
        if manifest.inputs != inputs or manifest.pictures not in ("", pictures):
            raise SeesayError(
                f"{folders[split].url} was prepared from other files: {ELSEWHERE} "
                "(pictures that have not changed are not extracted again)"
            )
        if split not in finished:
            splits.append(_Split(folders[split], manifest, reading))
        if not earlier[split] and (
            taken := [n for n in reading.extras if folders[split].size(n) is not None]
        ):
            raise SeesayError(f"{folders[split].url}/{taken[0]} would be replaced: {ELSEWHERE}")

    _settle_faults(splits, task, maker)
    for unfinished in splits:
        _write(unfinished, maker, shard_bytes)
    return urls


def prepare_for(task: Task, extractor: "Extractor", out: str) -> Reading:
    """One shard set in an empty folder, with exactly the features that a trained model reads."""
    from seesay.prepare.features import FeatureMaker

    maker = FeatureMaker(extractor, task, None) if extractor.specs else None
    split = _Split(Folder(out), Manifest(task=task.name), task.read(""))
    _settle_faults([split], task, maker)
    _write(split, maker, SHARD_BYTES)
    return split.reading


def _earlier_run(folder: Folder, task: Task) -> Manifest | None:
    manifest = read_manifest(folder, FINISHED) or read_manifest(folder, UNFINISHED)
    if manifest is None:
        if any(name.startswith("shard-") for name in folder.names()):
            raise SeesayError(f"{folder.url} holds shards with no manifest: {ELSEWHERE}")
        return None
    then = {"task": manifest.task} | manifest.settings
    for key, now in ({"task": task.name} | task.settings()).items():
        if then.get(key, now) != now:  # a setting that is newer than the shards is no change
            raise SeesayError(
                f"{folder.url} was prepared with {key} {then[key]}, not {now}: {ELSEWHERE}"
            )
    return manifest


def _digest_inputs(task: Task, reading: Reading, maker: "FeatureMaker | None") -> tuple[str, str]:
    """A manifest's `inputs` and `pictures`."""
    if not task.files():
        return "", ""
    inputs = hashlib.sha256(str(maker.input_sizes(reading) if maker else []).encode())
    for path in task.files():
        inputs.update(bytes.fromhex(digest_of(path)))
    pictures = " ".join(maker.picture_digests(reading) if maker else [])
    return inputs.hexdigest(), pictures and hashlib.sha256(pictures.encode()).hexdigest()


def _settle_faults(splits: list[_Split], task: Task, maker: "FeatureMaker | None") -> None:
    """Before anything is written, refuse all faulty records at once, or leave them out."""
    for reading in (split.reading for split in splits):
        for fault in maker.faults(reading) if maker and task.files() else []:
            del reading.dialogs[fault.place]
            reading.faults.append(fault)
    faults = [fault for split in splits for fault in split.reading.faults]
    none_left = not all(split.reading.dialogs for split in splits)
    if none_left and not faults:
        raise SeesayError(f"{task.files()[0]} holds no dialogs")
    if not faults:
        return
    lines = summary(faults)
    listing = lines[0] if len(lines) == 1 else "\n  ".join([f"{len(faults):,} records:", *lines])
    if none_left:
        raise SeesayError(listing)
    if not task.skip_bad:
        gap = " " if len(lines) == 1 else "\n"
        raise SeesayError(
            f"{listing}{gap}(nothing was written; --skip-bad leaves out what is faulty)"
        )
    note(f"left out {listing}")


def _write(split: _Split, maker: "FeatureMaker | None", shard_bytes: int) -> None:
    folder, manifest, reading = split.folder, split.manifest, split.reading
    identity = partial(maker.identity, reading) if maker else str
    dialogs = _grouped_by_picture(reading.dialogs.values(), identity)
    specs = maker.specs() if maker else {}
    if manifest.format < FORMAT:  # an earlier release began it, perhaps in another order
        manifest.format, manifest.shards = FORMAT, []
    if manifest.shards and (manifest.features, manifest.skipped) != (specs, len(reading.faults)):
        raise SeesayError(f"{folder.url} was begun with other models or pictures: {ELSEWHERE}")
    manifest.features, manifest.skipped = specs, len(reading.faults)
    if reading.extras:  # so that a run that is killed among them knows them for its own
        write_manifest(folder, UNFINISHED, manifest)
    for name, data in reading.extras.items():
        folder.write(name, data)
    done = manifest.dialogs
    with ExitStack() as stack:
        remaining: Iterable[Dialog] = dialogs[done:]
        if maker:
            remaining = stack.enter_context(closing(maker.attach(dialogs[done:], reading)))
        label = folder.url.rpartition("/")[2]
        bar = tqdm(
            remaining, label, len(dialogs), False, initial=done, unit=" dialogs", disable=None
        )
        ShardWriter(folder, manifest, shard_bytes).write(stack.enter_context(bar))


def _grouped_by_picture(dialogs: Iterable[Dialog], identity: Callable[[str], str]) -> list[Dialog]:
    """So that they can share its features. The order is otherwise kept."""
    groups = defaultdict(list)
    for number, dialog in enumerate(dialogs):
        groups[identity(dialog.image) if dialog.image else number].append(dialog)
    return [dialog for group in groups.values() for dialog in group]
