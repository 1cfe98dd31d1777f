"""What a model is evaluated on: a shard set, or a user's file made into one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from PIL.Image import Image

from seesay.errors import SeesayError
from seesay.files import user_path
from seesay.models.folder import opened_model
from seesay.models.interface import DialogModel
from seesay.prepare import prepare_for
from seesay.shards import ShardSet
from seesay.tasks.own import FILE_TYPES, Jsonl
from seesay.tasks.own.pictures import Pictures
from seesay.vision import Extractor


class Questions(NamedTuple):
    url: str
    shards: ShardSet  # which messages call by the name that the user gave
    picture: Callable[[str], Path | Image] | None  # by name, if it is known where they lie
    positions: Mapping[str, int]  # by id, each dialog's in the user's file


@contextmanager
def opened(
    url: str,
    model: DialogModel | str | Path,
    images: str | Path | None,
    columns: Mapping[str, str] | None,
    skip_bad: bool,
) -> Iterator[Questions]:
    path = user_path(url)
    if not (path.is_file() or (path.suffix.lower() in FILE_TYPES and not path.is_dir())):
        if columns:
            raise SeesayError(f"--columns goes with a file of questions, and {url} is none")
        picture = Pictures(user_path(images), needed=False).find if images else None
        yield Questions(url, ShardSet(url), picture, {})
        return
    with TemporaryDirectory(prefix="seesay-questions-") as folder:
        extractor = _extractor(model)
        source = Jsonl(
            dialogs=url,
            images=str(images) if images else None,
            columns=dict(columns or {}),
            text_only=not extractor.specs,
            skip_bad=skip_bad,
        )
        reading = prepare_for(source, extractor, folder)
        positions = {dialog.id: n for n, dialog in enumerate(reading.dialogs.values())}
        del extractor, reading.dialogs
        shards = ShardSet(folder)
        shards.url = url
        yield Questions(folder, shards, reading.picture, positions)


def _extractor(model: DialogModel | str | Path) -> Extractor:
    if isinstance(model, DialogModel):
        return Extractor(model.features)
    with opened_model(model, "cpu") as (loaded, folder):
        return Extractor(loaded.features, model_folder=folder)
