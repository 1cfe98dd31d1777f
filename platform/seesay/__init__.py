"""Train and serve models that talk about pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seesay.assistant import Assistant
    from seesay.vision.processor import VisualInput

__all__ = ["load", "load_album"]

CACHE_BYTES = 512 * 2**20  # the ViT patches of 1,700 pictures


def load(
    url: str | Path,
    device: str | None = None,
    precision: str = "auto",
    cache_bytes: int = CACHE_BYTES,
    tiles: int | None = None,
) -> "Assistant":
    """A model folder at a path or fsspec URL, or a pretrained model's name or folder.

    `device` is by default the GPU, if any. It keeps what it has computed for the latest pictures
    and dialogs, up to `cache_bytes`. A pretrained model cuts a picture into `tiles`.
    """
    from seesay.assistant import Assistant
    from seesay.inference.precision import for_inference
    from seesay.models.folder import opened_model, with_tiles

    with opened_model(with_tiles(url, tiles), device) as (model, folder):
        return Assistant(for_inference(model, precision), cache_bytes, folder)


def load_album(
    graph_file: str | Path,
    image_folders: str | Path | Sequence[str | Path] = (),
    *,
    graph_id: str | int | None = None,
    features: Mapping[str, Any] | None = None,
) -> "VisualInput":
    """A memory graph in COMET's format, which a model takes in place of an image.

    `graph_id` chooses among several in one file. `features`, with a row for each memory, stand
    in place of the photos.
    """
    from seesay.files import user_path
    from seesay.tasks.comet.processor import read_album

    folders = [image_folders] if isinstance(image_folders, str | Path) else image_folders
    return read_album(
        user_path(graph_file), [str(user_path(each)) for each in folders], graph_id, features
    )
