"""From a source of dialogs to shard sets."""

import io
import os
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from seesay.errors import SeesayError
from seesay.shards import ShardWriter
from seesay.shards.manifest import FINISHED, UNFINISHED, Manifest, read_manifest
from seesay.shards.store import Store
from seesay.tasks import Source, parse_source

__all__ = ["parse_source", "prepare"]


def prepare(source: Source | Mapping[str, Any], out: str | os.PathLike[str]) -> list[str]:
    """Write a shard set for each split of `source`, or finish it. Gives their URLs."""
    if not isinstance(source, Source):
        source = parse_source(source)
    root = Store(out).url
    stores = {split: Store(f"{root}/{split}") for split in source.splits()}
    extractor = None
    for split, store in stores.items():
        found = read_manifest(store, FINISHED)
        manifest = found or read_manifest(store, UNFINISHED)
        if manifest and manifest.settings != source.settings():
            raise SeesayError(f"{store.url} was prepared with other settings")
        if found:
            continue
        from dataclasses import replace

        from seesay.vision.choice import Choice, open_models

        if extractor is None:
            specs, extractor = open_models([Choice.parse(f) for f in source.chosen_features()])
        reading = source.read(split)
        for name in reading.examples:
            png = io.BytesIO()
            reading.picture(name).save(png, "PNG")
            store.write(f"images/{name}", png.getvalue())
        manifest = manifest or Manifest(
            task=source.task, settings=source.settings(), features=specs
        )

        def stream(dialogs=reading.dialogs[manifest.dialogs :], reading=reading, run=extractor):
            step = run.batch_size * source.dialogs_per_image
            for start in range(0, len(dialogs), step):
                chunk = dialogs[start : start + step]
                names = list(dict.fromkeys(d.image for d in chunk))
                rows = dict(zip(names, run([reading.picture(n) for n in names]), strict=True))
                yield from (replace(d, features=rows[d.image]) for d in chunk)

        total = len(reading.dialogs)
        ShardWriter(store, manifest).write(
            tqdm(stream(), split, total, initial=manifest.dialogs, unit=" dialogs", disable=None)
        )
    return [store.url for store in stores.values()]
