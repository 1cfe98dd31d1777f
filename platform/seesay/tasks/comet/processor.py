"""An album as a model's visual input: one row of features for each memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from seesay.dialog import Album, Dialog, Memory, Turn
from seesay.errors import SeesayError
from seesay.tasks.coco import NumberedPhotos
from seesay.tasks.comet.album import mentioned
from seesay.tasks.comet.formats import parse_album
from seesay.tasks.records import read_json
from seesay.vision.extractor import Features, mean_pooled
from seesay.vision.image import ImageSource, read_image
from seesay.vision.processor import ImageProcessor, VisualInput


class AlbumProcessor(ImageProcessor):
    wanted = "each memory's photo"

    def dialog(self, visual: VisualInput, turns: tuple[Turn, ...], caption: str) -> Dialog:
        album = visual.album
        if album and (unknown := set(mentioned(turns)) - {m.id for m in album.memories}):
            raise SeesayError(f"the history names memory {min(unknown)}, which the album lacks")
        return replace(super().dialog(visual, turns, caption), album=album)

    def blank(self) -> VisualInput:
        return replace(super().blank(), album=Album("", (Memory(1),)))

    def features(self, visual: VisualInput) -> Features:
        try:
            return super().features(visual)
        except SeesayError:
            memories = visual.album.memories if visual.album else ()
            for memory, photo in zip(memories, visual.pictures, strict=False):
                try:
                    read_image(photo, for_side=1)
                except SeesayError as error:
                    raise SeesayError(f"memory {memory.id}: {error}") from error.__cause__
            raise

    def _extract(self, pictures: Sequence[ImageSource]) -> list[Features]:
        return list(map(mean_pooled, self.extractor(pictures)))

    def _check_kind(self, visual: VisualInput) -> None:
        if not visual.album:
            raise SeesayError("this model talks about albums: give a memory graph")

    def _rows(self, name: str, visual: VisualInput) -> int | None:
        return len(visual.album.memories) if visual.album else None


def read_album(
    path: Path,
    folders: Sequence[str],
    graph_id: str | int | None,
    features: Mapping[str, Any] | None,
) -> VisualInput:
    file = read_json(path, object, "a file of memory graphs")
    graphs = file if isinstance(file, list) else [file]
    if graph_id is not None:
        named = (graph for graph in graphs if isinstance(graph, dict))
        graphs = [graph for graph in named if str(graph.get("memory_graph_id")) == str(graph_id)]
    if len(graphs) != 1:
        which = ": choose one with graph_id" if graph_id is None else f" with the id {graph_id!r}"
        raise SeesayError(f"{path} holds {len(graphs)} memory graphs{which}")
    try:
        album = parse_album(graphs[0])
    except ValueError as error:
        raise SeesayError(f"{path}: {error}") from error
    if not folders:
        return VisualInput((), features, album)
    find, pictures = NumberedPhotos(folders), []
    for memory in album.memories:
        if memory.image is None:
            raise SeesayError(f"{path}: memory {memory.id} names no photo in its media")
        if not (picture := find(memory.image)).is_file():
            raise SeesayError(f"{path}: the photo of memory {memory.id} is not at {picture}")
        pictures.append(picture)
    return VisualInput(tuple(pictures), features, album)
