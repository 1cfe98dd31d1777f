"""From a user's choice of features, such as `grid=vgg19,size=448`, to their exact record."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from PIL import Image

from seesay.dialog import FeatureSpec
from seesay.errors import SeesayError
from seesay.families import DEFAULT_BASE, TOWER, tower_record
from seesay.hub import Pinned, loading
from seesay.vision.extractor import Extractor

DEFAULT_MODELS = {
    "patches": "google/vit-base-patch16-224",
    "cls": "google/vit-base-patch16-224",
    "grid": "resnet50",
    "regions": "facebook/detr-resnet-50",
    TOWER: DEFAULT_BASE,
}
SHORT_NAMES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "siglip": "google/siglip-base-patch16-224",
    "vgg19": "timm/vgg19.tv_in1k",
}
DEFAULT_SIZES = {"patches": 224, "cls": 224, "grid": 224, "regions": 640}
GRIDS = ("patches", "grid")


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    size: Annotated[int, msgspec.Meta(ge=16, le=2048)] | None = None
    layer: Annotated[int, msgspec.Meta(ge=1)] | None = None
    cells: Annotated[int, msgspec.Meta(ge=1, le=64)] | None = None
    tiles: int | None = None


@dataclass(frozen=True)
class Choice:
    output: str  # the feature's name
    source: str  # a model, or a file of features
    options: Options

    @classmethod
    def parse(cls, text: str) -> "Choice":
        """Read `NAME[=SOURCE][,OPTION=NUMBER...]`."""
        head, *rest = text.split(",")
        output, _, source = head.partition("=")
        if output not in DEFAULT_MODELS:
            raise SeesayError(
                f"features {text}: the name is not one of {', '.join(DEFAULT_MODELS)}"
            )
        try:
            pairs = dict(option.partition("=")[::2] for option in rest)
            options = msgspec.convert(pairs, Options, strict=False)
        except msgspec.ValidationError as error:
            raise SeesayError(
                f"features {text}: {error} (give size, layer, cells or tiles)"
            ) from error
        if options.cells and output not in GRIDS:
            raise SeesayError(f"features {text}: only {' and '.join(GRIDS)} have cells")
        if options != Options(tiles=options.tiles) if output == TOWER else options.tiles:
            raise SeesayError(f"features {text}: only a {TOWER} has tiles, and it has nothing else")
        if options.layer and output == "regions":
            raise SeesayError(f"features {text}: regions have no layer")
        return cls(output, os.path.expanduser(source) or DEFAULT_MODELS[output], options)


def open_models(choices: Sequence[Choice]) -> Extractor:
    """Pin each model's revision and preprocessing, and measure the shape of what it gives."""
    specs = {choice.output: FeatureSpec(0, None, _record(choice)) for choice in choices}
    extractor = Extractor(specs)
    with loading(" or ".join(choice.source for choice in choices)):
        [features] = extractor([Image.new("RGB", (16, 16))])
    for name, rows in features.items():
        side = math.isqrt(len(rows))
        grid = (side, side) if name in GRIDS or specs[name].extractor.get("tiles") == 1 else None
        specs[name] = replace(specs[name], width=rows.shape[1], grid=grid)
    extractor.specs = specs
    return extractor


def _record(choice: Choice) -> dict[str, Any]:
    source = choice.source
    with loading(name := source if Path(source).is_dir() else SHORT_NAMES.get(source, source)):
        model = Pinned.of(name)
        if choice.output == TOWER:
            return tower_record(model, choice.options.tiles or 1)
        if timm := model.read_json("config.json").get("pretrained_cfg"):
            mean, std, resample = timm["mean"], timm["std"], timm["interpolation"]
        else:
            config = model.read_json("preprocessor_config.json")
            mean, std = config["image_mean"], config["image_std"]
            resample = Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name
    return {
        "output": choice.output,
        "name": model.name,
        "revision": model.revision,
        "size": choice.options.size or DEFAULT_SIZES[choice.output],
        "resample": resample.lower(),
        "mean": mean,
        "std": std,
        "layer": choice.options.layer,
        "cells": choice.options.cells,
    }
