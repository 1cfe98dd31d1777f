"""What a dialog is about: a picture, an album, or the features of either."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Image

from seesay.dialog import Album
from seesay.errors import SeesayError
from seesay.tasks.coco import NumberedPhotos
from seesay.tasks.comet.graphs import parse_album
from seesay.tasks.records import read_json
from seesay.vision.image import ImageSource


@dataclass(frozen=True)
class Subject:
    pictures: tuple[ImageSource, ...] = ()  # one, or one for each of the album's memories
    features: Mapping[str, Any] | None = None  # in place of the pictures
    album: Album | None = None

    @classmethod
    def of(cls, given: "About") -> "Subject":
        match given:
            case Subject():
                return given
            case None:
                return cls()
            case Mapping():
                return cls(features=given)
            case str() | os.PathLike() | bytes() | Image():
                return cls((given,))
        raise SeesayError(
            f"the image is a {type(given).__name__}: give a path, bytes, a PIL image, "
            "features by name, or an album from seesay.load_album"
        )

    @property
    def picture(self) -> ImageSource | None:
        """The one picture, unless this is an album."""
        return self.pictures[0] if self.pictures and not self.album else None

    @property
    def photos(self) -> dict[int, ImageSource]:
        """An album's, by memory id."""
        memories = self.album.memories if self.album else ()
        return {m.id: picture for m, picture in zip(memories, self.pictures, strict=False)}


About = ImageSource | Mapping[str, Any] | Subject | None


def read_album(
    path: Path,
    folders: Sequence[str],
    graph_id: str | int | None,
    features: Mapping[str, Any] | None,
) -> Subject:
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
        return Subject((), features, album)
    find, pictures = NumberedPhotos(folders), []
    for memory in album.memories:
        if memory.image is None:
            raise SeesayError(f"{path}: memory {memory.id} names no photo in its media")
        if not (picture := find(memory.image)).is_file():
            raise SeesayError(f"{path}: the photo of memory {memory.id} is not at {picture}")
        pictures.append(picture)
    return Subject(tuple(pictures), features, album)
