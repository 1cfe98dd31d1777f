"""The families of pretrained vision-language models, and the little in which they differ."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from seesay.errors import SeesayError
from seesay.hub import Pinned

TOWER = "tower"  # the feature: a picture as rows that the language model takes in place of tokens
TILES = (1, 4, 9, 16)  # with more than one, a picture is a square grid of them, and a thumbnail
DEFAULT_BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Family(NamedTuple):
    title: str
    language: str  # the language model's attribute in transformers' `model.model`
    tiling: Callable[[Any, int], dict[str, Any]]  # an image processor's settings for so many tiles
    tile_rows: str  # the processor's attribute that says how many rows a tile becomes
    tiles_by_picture: bool  # its tower takes [pictures, tiles, 3, S, S], and not [tiles, 3, S, S]


def _idefics3_tiling(processor: Any, tiles: int) -> dict[str, Any]:
    if tiles == 1:
        return {"do_image_splitting": False}
    edge = math.isqrt(tiles) * processor.max_image_size["longest_edge"]
    return {"do_image_splitting": True, "size": {"longest_edge": edge}}


def _internvl_tiling(processor: Any, tiles: int) -> dict[str, Any]:
    return {"crop_to_patches": tiles > 1, "min_patches": tiles, "max_patches": tiles}


FAMILIES = {
    "idefics3": Family("SmolVLM", "text_model", _idefics3_tiling, "image_seq_len", True),
    "internvl": Family("InternVL", "language_model", _internvl_tiling, "image_seq_length", False),
}


def family_of(base: Pinned) -> Family:
    if (kind := base.read_json("config.json").get("model_type")) not in FAMILIES:
        known = " and ".join(f"{family.title} ({name})" for name, family in FAMILIES.items())
        raise SeesayError(
            f"{base.name} is a model of the type {kind}, and the pretrained vision-language "
            f"models that seesay runs are {known}, in transformers' format"
        )
    return FAMILIES[kind]


def check_tiles(tiles: int) -> None:
    if tiles not in TILES:
        raise ValueError(f"tiles must be one of {', '.join(map(str, TILES))}, not {tiles}")


def tower_record(base: Pinned, tiles: int) -> dict[str, Any]:
    """A `FeatureSpec.extractor`. The preprocessing is the base's own."""
    check_tiles(tiles)
    family_of(base)
    size = base.read_json("config.json")["vision_config"]["image_size"]
    side = math.isqrt(tiles) * (size if isinstance(size, int) else size[0])
    pinned = {"name": base.name, "revision": base.revision}
    return {"output": TOWER, **pinned, "size": side, "tiles": tiles}


def load_processor(base: Pinned, tiles: int) -> tuple[Any, dict[str, Any]]:
    """With the settings to call it with."""
    tiling = family_of(base).tiling
    processor = base.from_pretrained("AutoProcessor")
    return processor, tiling(processor.image_processor, tiles)


def load_whole(base: Pinned, **settings: Any) -> Any:
    return base.from_pretrained("AutoModelForImageTextToText", use_safetensors=True, **settings)
