"""From a source of dialogs to shard sets: read, check, add features, write."""

import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.files import digest_of
from seesay.shards import ShardWriter
from seesay.shards.manifest import (
    FINISHED,
    FORMAT,
    UNFINISHED,
    Manifest,
    read_manifest,
    write_manifest,
)
from seesay.shards.store import Store
from seesay.shards.writer import SHARD_BYTES
from seesay.tasks import parse_source
from seesay.tasks.faults import summary
from seesay.tasks.source import Reading, Source

if TYPE_CHECKING:
    from seesay.prepare.features import FeatureMaker
    from seesay.vision import Extractor

__all__ = ["parse_source", "prepare", "prepare_for"]

ELSEWHERE = "choose another output, or delete that one"


@dataclass
class _Split:
    store: Store
    manifest: Manifest  # with the shards that an earlier run finished
    reading: Reading


def prepare(
    source: Source | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    ray: bool | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> list[str]:
    """Write a shard set for each split of `source`, or finish it. Gives their URLs.

    Features are extracted on Ray if `ray` is true, or if it is None and the job is long.
    """
    source = source if isinstance(source, Source) else parse_source(source)
    stores = {split: Store(f"{Store(out).url}/{split}") for split in source.splits()}
    earlier = {split: _earlier_run(store, source) for split, store in stores.items()}
    finished = {split for split, store in stores.items() if store.size(FINISHED) is not None}
    urls = [store.url for store in stores.values()]
    # Generated data follows from its settings alone; files may have changed since.
    to_read = [split for split in stores if split not in finished or source.files()]
    if not to_read:
        return urls

    maker = None
    if chosen := source.chosen_features():
        from seesay.prepare.features import FeatureMaker  # text alone needs no torch

        maker = FeatureMaker(chosen, ray, drawn=not source.files())
    splits = []
    for split, reading in zip(to_read, source.read_splits(to_read), strict=True):
        inputs, pictures = _digest_inputs(source, reading, maker)
        manifest = earlier[split] or Manifest(
            task=source.task, settings=source.settings(), inputs=inputs, pictures=pictures
        )
        if manifest.inputs != inputs or manifest.pictures not in ("", pictures):
            raise SeesayError(
                f"{stores[split].url} was prepared from other files: {ELSEWHERE} "
                "(pictures that have not changed are not extracted again)"
            )
        if split not in finished:
            splits.append(_Split(stores[split], manifest, reading))
        if not earlier[split] and (
            taken := [n for n in reading.extras if stores[split].size(n) is not None]
        ):
            raise SeesayError(f"{stores[split].url}/{taken[0]} would be replaced: {ELSEWHERE}")

    _settle_faults(splits, source, maker)
    for unfinished in splits:
        _write(unfinished, maker, shard_bytes)
    return urls


def prepare_for(source: Source, extractor: "Extractor", out: str) -> Reading:
    """One shard set in an empty folder, with exactly the features that a trained model reads."""
    from seesay.prepare.features import FeatureMaker

    maker = FeatureMaker(extractor, ray=None, drawn=False) if extractor.specs else None
    split = _Split(Store(out), Manifest(task=source.task), source.read(""))
    _settle_faults([split], source, maker)
    _write(split, maker, SHARD_BYTES)
    return split.reading


def _earlier_run(store: Store, source: Source) -> Manifest | None:
    manifest = read_manifest(store, FINISHED) or read_manifest(store, UNFINISHED)
    if manifest is None:
        if any(name.startswith("shard-") for name in store.names()):
            raise SeesayError(f"{store.url} holds shards with no manifest: {ELSEWHERE}")
        return None
    then = {"task": manifest.task} | manifest.settings
    for key, now in ({"task": source.task} | source.settings()).items():
        if then.get(key, now) != now:  # a setting that is newer than the shards is no change
            raise SeesayError(
                f"{store.url} was prepared with {key} {then[key]}, not {now}: {ELSEWHERE}"
            )
    return manifest


def _digest_inputs(
    source: Source, reading: Reading, maker: "FeatureMaker | None"
) -> tuple[str, str]:
    """A manifest's `inputs` and `pictures`."""
    if not source.files():
        return "", ""
    inputs = hashlib.sha256(str(maker.input_sizes(reading) if maker else []).encode())
    for path in source.files():
        inputs.update(bytes.fromhex(digest_of(path)))
    pictures = " ".join(maker.picture_digests(reading) if maker else [])
    return inputs.hexdigest(), pictures and hashlib.sha256(pictures.encode()).hexdigest()


def _settle_faults(splits: list[_Split], source: Source, maker: "FeatureMaker | None") -> None:
    """Before anything is written, refuse all faulty records at once, or leave them out."""
    for reading in (split.reading for split in splits):
        for fault in maker.faults(reading) if maker and source.files() else []:
            del reading.dialogs[fault.place]
            reading.faults.append(fault)
    faults = [fault for split in splits for fault in split.reading.faults]
    none_left = not all(split.reading.dialogs for split in splits)
    if none_left and not faults:
        raise SeesayError(f"{source.files()[0]} holds no dialogs")
    if not faults:
        return
    lines = summary(faults)
    listing = lines[0] if len(lines) == 1 else "\n  ".join([f"{len(faults):,} records:", *lines])
    if none_left:
        raise SeesayError(listing)
    if not source.skip_bad:
        gap = " " if len(lines) == 1 else "\n"
        raise SeesayError(
            f"{listing}{gap}(nothing was written; --skip-bad leaves out what is faulty)"
        )
    print(f"seesay: left out {listing}", file=sys.stderr)


def _write(split: _Split, maker: "FeatureMaker | None", shard_bytes: int) -> None:
    store, manifest, reading = split.store, split.manifest, split.reading
    identity = partial(maker.identity, reading) if maker else str
    dialogs = _grouped_by_picture(reading.dialogs.values(), identity)
    specs = maker.specs(albums=dialogs[0].album is not None) if maker else {}
    if manifest.format < FORMAT:  # an earlier release began it, perhaps in another order
        manifest.format, manifest.shards = FORMAT, []
    if manifest.shards and (manifest.features, manifest.skipped) != (specs, len(reading.faults)):
        raise SeesayError(f"{store.url} was begun with other models or pictures: {ELSEWHERE}")
    manifest.features, manifest.skipped = specs, len(reading.faults)
    if reading.extras:  # so that a run that is killed among them knows them for its own
        write_manifest(store, UNFINISHED, manifest)
    for name, data in reading.extras.items():
        store.write(name, data)
    done = manifest.dialogs
    with ExitStack() as stack:
        remaining: Iterable[Dialog] = dialogs[done:]
        if maker:
            remaining = stack.enter_context(closing(maker.attach(dialogs[done:], reading)))
        label = store.url.rpartition("/")[2]
        bar = tqdm(
            remaining, label, len(dialogs), False, initial=done, unit=" dialogs", disable=None
        )
        ShardWriter(store, manifest, shard_bytes).write(stack.enter_context(bar))


def _grouped_by_picture(dialogs: Iterable[Dialog], identity: Callable[[str], str]) -> list[Dialog]:
    """So that they can share its features. The order is otherwise kept."""
    groups = defaultdict(list)
    for number, dialog in enumerate(dialogs):
        groups[identity(dialog.image) if dialog.image else number].append(dialog)
    return [dialog for group in groups.values() for dialog in group]
