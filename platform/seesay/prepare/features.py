"""Gives dialogs their features, from models or from files, taking each distinct picture once."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from seesay.dialog import Dialog, FeatureSpec
from seesay.errors import SeesayError
from seesay.prepare.cache import DiskCache
from seesay.tasks.records import Fault
from seesay.tasks.task import Reading, Task
from seesay.vision import Extractor, read_image
from seesay.vision.choice import Choice, open_models
from seesay.vision.extractor import Features, mean_pooled
from seesay.vision.image import DECODING_THREADS
from seesay.vision.imported import is_feature_file, open_feature_file
from seesay.vision.parallel import extract_all


class FeatureMaker:
    def __init__(self, chosen: Sequence[str] | Extractor, task: Task, ray: bool | None) -> None:
        """`chosen` are a user's words, or a model's extractor."""
        self.ray, self.drawn, self.pools = ray, not task.files(), task.pools_features
        choices = [] if isinstance(chosen, Extractor) else _parsed(chosen)
        models = [choice for choice in choices if not is_feature_file(choice.source)]
        self.files = {
            choice.output: open_feature_file(Path(choice.source))
            for choice in choices
            if choice not in models
        }
        self.extracts = bool(models) or not choices
        self._open = lambda: chosen if isinstance(chosen, Extractor) else open_models(models)

    def specs(self) -> dict[str, FeatureSpec]:
        specs = {name: file.spec for name, file in self.files.items()}
        if self.extracts:
            specs |= self._extractor.specs
        return {n: replace(s, grid=None) if self.pools else s for n, s in sorted(specs.items())}

    def input_sizes(self, reading: Reading) -> list[int]:
        """Of each file that features come from."""
        paths = [file.path for file in self.files.values()]
        if self.extracts:
            pictures = map(reading.picture, _distinct_pictures(reading))
            paths += [picture for picture in pictures if isinstance(picture, Path)]
        return [_size(path) for path in paths]

    def picture_digests(self, reading: Reading) -> list[str]:
        names = _distinct_pictures(reading) if self.extracts else []
        return _in_threads(reading.digest, names, "reading")

    def faults(self, reading: Reading) -> list[Fault]:
        """Why dialogs cannot have features. Every picture is decoded to find out."""

        def check(name: str) -> tuple[str, str] | None:
            try:
                for file in self.files.values():
                    file.rows(name)
                if self.extracts:
                    read_image(reading.picture(name), for_side=1)
            except SeesayError as error:
                named = str(reading.picture(name)) if self.extracts else name
                return str(error), str(error).replace(named, "").replace(name, "")
            return None

        names = _distinct_pictures(reading)
        by_name = dict(zip(names, _in_threads(check, names, "checking"), strict=True))
        faults = []
        for place, dialog in reading.dialogs.items():
            found = list(filter(None, map(by_name.get, dict.fromkeys(dialog.images))))
            if None in dialog.image_names:
                found.append(("an image is not named (--text-only does without images)",) * 2)
            if found:
                text = "; ".join(text for text, _ in found)
                faults.append(Fault(place, f"id {dialog.id}: {text}", cause=found[0][1]))
        return faults

    def identity(self, reading: Reading, name: str) -> str:
        """Pictures that have the same one have the same features. Imported ones go by name."""
        return name if self.files or self.drawn else reading.digest(name)

    def attach(self, dialogs: Sequence[Dialog], reading: Reading) -> Generator[Dialog, None, None]:
        """`dialogs` with features. Those of a picture are kept only until its last dialog."""
        identity = partial(self.identity, reading)
        last_use = {identity(name): n for n, dialog in enumerate(dialogs) for name in dialog.images}
        names = {identity(name): name for dialog in dialogs for name in dialog.images}
        held: dict[str, Features] = {}
        with closing(self._stream(list(names.values()), reading)) as stream:  # by first use
            for number, dialog in enumerate(dialogs):
                pictures = list(map(identity, dialog.images))
                for picture in pictures:
                    if picture not in held:
                        held[picture] = mean_pooled(next(stream)) if self.pools else next(stream)
                yield replace(dialog, features=_joined([held[picture] for picture in pictures]))
                for picture in pictures:
                    if last_use[picture] == number:
                        held.pop(picture, None)

    def _stream(self, names: list[str], reading: Reading) -> Generator[Features, None, None]:
        extracted: Generator[Features, None, None] = ({} for _ in names)
        if self.extracts and self.drawn:
            extracted = extract_all(self._extractor, names, reading.picture, self.ray)
        elif self.extracts:
            extracted = self._extract_the_new(names, reading)
        with closing(extracted):
            for name, features in zip(names, extracted, strict=True):
                yield features | {output: file.rows(name) for output, file in self.files.items()}

    def _extract_the_new(
        self, names: list[str], reading: Reading
    ) -> Generator[Features, None, None]:
        cache = DiskCache(self._extractor.specs)
        new = dict.fromkeys(name for name in names if not cache.holds(reading.digest(name)))
        extracted = extract_all(self._extractor, list(new), reading.picture, self.ray)
        try:
            for name in names:
                digest = reading.digest(name)
                if name in new:
                    cache.put(digest, features := next(extracted))
                elif kept := cache.get(digest):
                    features = kept
                else:  # damaged, or removed meanwhile
                    cache.put(digest, features := self._extractor([reading.picture(name)])[0])
                yield features
        finally:
            extracted.close()
            cache.trim()

    @cached_property
    def _extractor(self) -> Extractor:
        return self._open()


def _parsed(chosen: Sequence[str]) -> list[Choice]:
    choices = [Choice.parse(text) for text in chosen]
    if len({choice.output for choice in choices}) < len(choices):
        raise SeesayError(f"features {' '.join(chosen)}: a name is given twice")
    return choices


def _distinct_pictures(reading: Reading) -> list[str]:
    return list(dict.fromkeys(name for d in reading.dialogs.values() for name in d.images))


def _in_threads[T](work: Callable[[str], T], names: list[str], label: str) -> list[T]:
    threads = ThreadPoolExecutor(DECODING_THREADS)
    try:
        done = threads.map(work, names)
        return list(tqdm(done, label, len(names), leave=False, unit=" images", disable=None))
    finally:
        threads.shutdown(cancel_futures=True)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return 0  # `faults` says why


def _joined(pictures: list[Features]) -> Features:
    if len(pictures) == 1:
        return pictures[0]
    return {name: np.concatenate([features[name] for features in pictures]) for name in pictures[0]}
