"""Runs the vision models that a set of features names."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from seesay.dialog import FeatureSpec
from seesay.errors import SeesayError
from seesay.hub import loading
from seesay.linear import use_fast_linear
from seesay.vision.backbones import BACKBONES, Backbone, Recipe, Tower
from seesay.vision.image import DECODING_THREADS, ImageSource

Features = dict[str, np.ndarray]  # [rows, width] by name

PIXELS_PER_PASS = 8 * 224 * 224  # on a CPU; larger batches fall out of its caches
GPU_FACTOR = 16


class Extractor:
    """Pictures to features. Those of one model and preprocessing share one pass."""

    def __init__(
        self,
        specs: Mapping[str, FeatureSpec],
        device: torch.device | str | None = None,
        model_folder: Path | None = None,
    ) -> None:
        self.specs = specs
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._outputs: dict[Recipe, dict[str, str]] = defaultdict(dict)
        self._models: dict[Recipe, Backbone] = {}
        for name, spec in specs.items():
            output = spec.extractor.get("output")
            if output not in BACKBONES:
                raise SeesayError(
                    f"the {name} features were imported, so seesay cannot make them from an "
                    "image: pass precomputed features"
                )
            recipe = msgspec.convert(spec.extractor, Recipe)
            self._outputs[recipe][name] = output
            if recipe not in self._models:
                self._models[recipe] = self._load(BACKBONES[output], recipe, model_folder)

    def use_dtype(self, dtype: torch.dtype) -> None:
        """A tower is part of its model, and runs in the same precision."""
        for model in self._models.values():
            if isinstance(model, Tower):
                model.to(dtype)

    @property
    def batch_size(self) -> int:
        """How many pictures are best given at once."""
        return min((self._per_pass(recipe) for recipe in self._models), default=1)

    @torch.inference_mode()
    def __call__(self, images: Sequence[ImageSource]) -> list[Features]:
        """For each image, its features [rows, width] by name."""
        with ThreadPoolExecutor(DECODING_THREADS) as threads:
            resized = list(threads.map(self._resized, images))
        features: list[Features] = [{} for _ in images]
        for recipe, model in self._models.items():
            step = self._per_pass(recipe)
            for start in range(0, len(images), step):
                squares = [picture[recipe] for picture in resized[start : start + step]]
                outputs = model(model.pixels(squares, self.device))
                for name, output in self._outputs[recipe].items():
                    cells = self.specs[name].extractor.get("cells")
                    batch = _pooled(outputs[output], cells).to(model.feature_dtype)
                    for position, rows in enumerate(batch.contiguous().cpu().numpy(), start):
                        features[position][name] = rows
        return features

    @torch.inference_mode()
    def boxes(self, image: ImageSource) -> dict[str, np.ndarray]:
        """Where each feature's rows lie: [rows, 4] x0, y0, x1, y1 as shares of the upright picture.

        Only regions need the picture, and a pass of their model.
        """
        boxes = {name: grid_boxes(*spec.grid or (1, 1)) for name, spec in self.specs.items()}
        for recipe, outputs in self._outputs.items():
            model = self._models[recipe]
            for name, output in outputs.items():
                if output == "regions":
                    pixels = model.pixels([model.resized(image)], self.device)
                    boxes[name] = model(pixels)["boxes"][0].cpu().numpy()
                elif isinstance(model, Tower) and recipe.tiles > 1:
                    boxes[name] = _tile_boxes(recipe.tiles, model.side)
        return boxes

    def _load(self, kind: type[Backbone], recipe: Recipe, model_folder: Path | None) -> Backbone:
        with loading(recipe.name):
            model = kind(recipe.located(model_folder)).to(self.device).eval().requires_grad_(False)
        use_fast_linear(model)
        return model

    def _per_pass(self, recipe: Recipe) -> int:
        pixels = PIXELS_PER_PASS * (1 if self.device.type == "cpu" else GPU_FACTOR)
        return max(1, pixels // recipe.size**2)

    def _resized(self, source: ImageSource) -> dict[Recipe, np.ndarray]:
        """Done as each picture is decoded, so that a batch never holds photos at full size."""
        return {recipe: model.resized(source) for recipe, model in self._models.items()}


def mean_pooled(features: Features) -> Features:
    """One row of each, for a picture among many."""
    return {
        name: rows.mean(0, np.float32, keepdims=True).astype(rows.dtype)
        for name, rows in features.items()
    }


def grid_boxes(down: int, across: int) -> np.ndarray:
    """The cells of a grid in reading order, as shares of the picture: [down * across, 4]."""
    y, x = np.divmod(np.arange(down * across), across)
    return np.stack([x / across, y / down, (x + 1) / across, (y + 1) / down], axis=1)


def _tile_boxes(tiles: int, side: int) -> np.ndarray:
    """The cells of one tile after another, and then the thumbnail's."""
    across, cells = math.isqrt(tiles), grid_boxes(side, side)
    corners = np.tile(grid_boxes(across, across)[:, None, :2], 2)
    return np.concatenate([*(corners + cells / across), cells])


def _pooled(rows: Tensor, cells: int | None) -> Tensor:
    """A square grid [B, rows, width], averaged down to so many cells a side."""
    if cells is None:
        return rows
    grid = rows.mT.unflatten(2, (math.isqrt(rows.shape[1]), -1))
    return nn.functional.adaptive_avg_pool2d(grid, cells).flatten(2).mT
