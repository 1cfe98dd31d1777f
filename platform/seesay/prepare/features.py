"""Gives dialogs their features, from models or from files, taking each distinct picture once."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from tqdm import tqdm

from seesay.dialog import Dialog, FeatureSpec
from seesay.errors import SeesayError
from seesay.tasks.source import Reading
from seesay.vision import Extractor, read_image
from seesay.vision.choice import Choice, open_models
from seesay.vision.extractor import one_row_each
from seesay.vision.image import DECODING_THREADS
from seesay.vision.imported import is_feature_file, open_feature_file
from seesay.vision.parallel import Features, extract_all


class FeatureMaker:
    def __init__(self, chosen: Sequence[str], ray: bool | None) -> None:
        choices = [Choice.parse(text) for text in chosen]
        if len({choice.output for choice in choices}) < len(choices):
            raise SeesayError(f"features {' '.join(chosen)}: a name is given twice")
        self.ray = ray
        self.models = [choice for choice in choices if not is_feature_file(choice.source)]
        self.files = {
            choice.output: open_feature_file(Path(choice.source))
            for choice in choices
            if choice not in self.models
        }

    def specs(self, albums: bool) -> dict[str, FeatureSpec]:
        specs = {name: file.spec for name, file in self.files.items()}
        if self.models:
            specs |= self._extractor.specs
        return {n: replace(s, grid=None) if albums else s for n, s in sorted(specs.items())}

    def input_sizes(self, reading: Reading) -> list[int]:
        """Of each file that features come from: enough to notice nearly any change, quickly."""
        paths = [file.path for file in self.files.values()]
        if self.models:
            pictures = map(reading.picture, _distinct_pictures(reading))
            paths += [picture for picture in pictures if isinstance(picture, Path)]
        return [_size(path) for path in paths]

    def faults(self, reading: Reading) -> dict[str, str]:
        """By place, why a dialog cannot have features. Every picture is decoded to find out."""

        def fault(name: str) -> str | None:
            try:
                for file in self.files.values():
                    file.rows(name)
                if self.models:
                    read_image(reading.picture(name), for_side=1)
            except SeesayError as error:
                return str(error)
            return None

        names = _distinct_pictures(reading)
        threads = ThreadPoolExecutor(DECODING_THREADS)
        try:
            checked = threads.map(fault, names)
            bar = tqdm(checked, "checking", len(names), leave=False, unit=" images", disable=None)
            by_name = dict(zip(names, bar, strict=True))
        finally:
            threads.shutdown(cancel_futures=True)
        faults = {}
        for place, dialog in reading.dialogs.items():
            causes = list(filter(None, map(by_name.get, dict.fromkeys(dialog.images))))
            if len(dialog.images) < (len(dialog.album.memories) if dialog.album else 1):
                causes.append("an image is not named (--text-only does without images)")
            if causes:
                faults[place] = f"{place}: id {dialog.id}: {'; '.join(causes)}"
        return faults

    def attach(self, dialogs: Sequence[Dialog], reading: Reading) -> Generator[Dialog, None, None]:
        """`dialogs` with features. Those of a picture are kept only until its last dialog."""
        last_use = {name: n for n, dialog in enumerate(dialogs) for name in dialog.images}
        held: dict[str, Features] = {}
        with closing(self._stream(list(last_use), reading)) as stream:  # in order of first use
            for number, dialog in enumerate(dialogs):
                for name in dialog.images:
                    if name not in held:
                        held[name] = one_row_each(next(stream)) if dialog.album else next(stream)
                yield replace(dialog, features=_joined([held[name] for name in dialog.images]))
                for name in dialog.images:
                    if last_use[name] == number:
                        held.pop(name, None)

    def _stream(self, names: list[str], reading: Reading) -> Generator[Features, None, None]:
        extracted: Generator[Features, None, None] = ({} for _ in names)
        if self.models:
            extracted = extract_all(self._extractor, names, reading.picture, self.ray)
        with closing(extracted):
            for name, features in zip(names, extracted, strict=True):
                yield features | {output: file.rows(name) for output, file in self.files.items()}

    @cached_property
    def _extractor(self) -> Extractor:
        return open_models(self.models)


def _distinct_pictures(reading: Reading) -> list[str]:
    return list(dict.fromkeys(name for d in reading.dialogs.values() for name in d.images))


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return 0  # `faults` says why


def _joined(pictures: list[Features]) -> Features:
    return {name: np.concatenate([features[name] for features in pictures]) for name in pictures[0]}
