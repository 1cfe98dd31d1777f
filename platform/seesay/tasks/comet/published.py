"""Reads COMET's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from seesay.dialog import Album
from seesay.errors import SeesayError
from seesay.tasks.coco import NumberedPhotos
from seesay.tasks.comet.dialogs import parse_dialog
from seesay.tasks.comet.graphs import parse_album
from seesay.tasks.faults import Fault
from seesay.tasks.records import collect, numbered, read_json
from seesay.tasks.source import Reading, Source


class _File(Struct):
    dialogue_data: list[Any]


@dataclass(frozen=True, kw_only=True)
class Comet(Source):
    task = "comet"
    paths = ("dialogs", "graphs", "images")

    dialogs: str
    graphs: tuple[str, ...] = ()
    images: tuple[str, ...] = ()  # folders

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.graphs and not self.text_only:
            raise SeesayError(
                "COMET's photos are named by its graphs: give --graphs, or --text-only"
            )

    def files(self) -> list[Path]:
        return [Path(name) for name in (self.dialogs, *self.graphs)]

    def default_features(self) -> tuple[str, ...]:
        return ("cls",)

    def read(self, split: str) -> Reading:
        path = Path(self.dialogs)
        records = read_json(path, _File, "a file of COMET dialogs").dialogue_data
        albums, graph_faults = self._read_albums()
        dialogs, faults = collect(
            numbered(path, "dialog", records),
            lambda record: parse_dialog(record, albums if self.graphs else None),
        )
        return Reading(dialogs, graph_faults + faults, NumberedPhotos(self.images))

    def _read_albums(self) -> tuple[dict[str, Album], list[Fault]]:
        albums: dict[str, Album] = {}
        faults = []
        for path in map(Path, self.graphs):
            file = read_json(path, object, "a file of memory graphs")
            for place, graph in numbered(path, "graph", file if isinstance(file, list) else [file]):
                try:
                    album = parse_album(graph)
                    if albums.setdefault(album.id, album) != album:
                        raise ValueError(f"duplicate memory_graph_id {album.id!r}")
                except ValueError as error:
                    faults.append(Fault(place, str(error)))
        return albums, faults
