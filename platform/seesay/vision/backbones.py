"""The frozen vision models. Each turns pictures into features [B, rows, width]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from seesay import families
from seesay.hub import Pinned
from seesay.vision.image import ImageSource, read_image

REGIONS = 36
USUAL_DEPTH = 12  # a config.json may leave out what is the default


@dataclass(frozen=True, kw_only=True)
class Recipe(Pinned):
    """A model and its preprocessing. `FeatureSpec.extractor` adds `output` and `cells`."""

    size: int  # the whole picture is resized to this square, never cropped
    resample: str = ""  # a tower has none of these three, but its own processor
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    layer: int | None = None  # stop after this layer or stage, from 1
    tiles: int = 1


class Backbone(nn.Module):
    feature_dtype = torch.float16  # as in shards

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe

    def resized(self, source: ImageSource) -> np.ndarray:
        size, resample = self.recipe.size, Image.Resampling[self.recipe.resample.upper()]
        return np.asarray(read_image(source, size).resize((size, size), resample))

    def pixels(self, resized: Sequence[np.ndarray], device: torch.device) -> Tensor:
        pixels = torch.from_numpy(np.stack(resized)).to(device) / 255  # [B, S, S, 3]
        mean, std = pixels.new_tensor(self.recipe.mean), pixels.new_tensor(self.recipe.std)
        return ((pixels - mean) / std).permute(0, 3, 1, 2)


class Transformer(Backbone):
    """A ViT from transformers: ViT, DINOv2, or SigLIP's vision tower."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        config = recipe.read_json("config.json")
        self.siglip = config.get("model_type") in ("siglip", "siglip_vision_model")
        if not self.siglip and config.get("model_type") not in ("vit", "dinov2"):
            raise ValueError("patches and cls need a ViT, DINOv2 or SigLIP in transformers' format")
        depth = config.get("vision_config", config).get("num_hidden_layers", USUAL_DEPTH)
        if recipe.layer and recipe.layer > depth:
            raise ValueError(f"it has only {depth} layers")
        kind = "SiglipVisionModel" if self.siglip else "AutoModel"
        self.model = _from_pretrained(kind, recipe, num_hidden_layers=recipe.layer or depth)
        self.model.pooler = None
        if recipe.layer and recipe.layer < depth:  # the last norm was trained for the last layer
            setattr(self.model, "post_layernorm" if self.siglip else "layernorm", nn.Identity())

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        output = self.model(pixels, interpolate_pos_encoding=True)
        tokens = output.last_hidden_state
        if self.siglip:  # it has no class token, but a head that pools the patches
            whole, patches = output.pooler_output[:, None], tokens
        else:
            whole, patches = tokens[:, :1], tokens[:, 1:]
        return {"cls": whole, "patches": patches}


class Convolutional(Backbone):
    """A CNN from timm, such as VGG19 or a ResNet."""

    def __init__(self, recipe: Recipe) -> None:
        import timm

        super().__init__(recipe)
        if "architecture" not in recipe.read_json("config.json"):
            raise ValueError("grid needs a CNN in timm's format, such as resnet50 or vgg19")
        local = recipe.is_folder
        source = f"local-dir:{recipe.name}" if local else f"hf-hub:{recipe.name}@{recipe.revision}"
        stage = recipe.layer or -1
        self.model = timm.create_model(source, True, features_only=True, out_indices=[stage])

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"grid": self.model(pixels)[0].flatten(2).mT}


class Detector(Backbone):
    """DETR's most confident objects, best first, and their boxes."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if recipe.read_json("config.json").get("model_type") != "detr":
            raise ValueError("regions need a DETR in transformers' format")
        self.model = _from_pretrained("AutoModelForObjectDetection", recipe)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        found = self.model(pixels)
        confidence = found.logits.float().softmax(-1)[..., :-1].amax(-1)  # the last class is "none"
        best = confidence.topk(min(REGIONS, confidence.shape[1])).indices
        middle, size = torch.take_along_dim(found.pred_boxes, best[..., None], dim=1).chunk(2, -1)
        return {
            "regions": torch.take_along_dim(found.last_hidden_state, best[..., None], dim=1),
            "boxes": torch.cat([middle - size / 2, middle + size / 2], -1).clamp(0, 1),
        }


class Tower(Backbone):
    """A vision-language model's own, up to the rows that its language model reads."""

    feature_dtype = torch.float32  # so that it answers exactly as under transformers

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        processor, self.tiling = families.load_processor(recipe, recipe.tiles)
        self.processor, self.model = processor.image_processor, families.load_whole(recipe).model
        self.family = families.family_of(recipe)
        self.side = math.isqrt(getattr(processor, self.family.tile_rows))  # of a tile's grid
        delattr(self.model, self.family.language)
        self.model.float()

    def resized(self, source: ImageSource) -> np.ndarray:
        """[tiles, 3, S, S], with the thumbnail last."""
        image = read_image(source, self.recipe.size)
        if self.recipe.tiles > 1:  # so that every picture has the same grid of them
            image = image.resize((self.recipe.size,) * 2, Image.Resampling.LANCZOS)
        pixels = self.processor(image, return_tensors="pt", **self.tiling)["pixel_values"]
        return pixels.flatten(0, -4).numpy()

    def pixels(self, resized: Sequence[np.ndarray], device: torch.device) -> Tensor:
        return torch.from_numpy(np.stack(resized)).to(device)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        tiles = pixels if self.family.tiles_by_picture else pixels.flatten(0, 1)
        rows = torch.cat(list(self.model.get_image_features(tiles).pooler_output))
        return {families.TOWER: rows.reshape(len(pixels), -1, rows.shape[-1])}


BACKBONES: dict[str, type[Backbone]] = {
    "patches": Transformer,
    "cls": Transformer,
    "grid": Convolutional,
    "regions": Detector,
    families.TOWER: Tower,
}


def _from_pretrained(auto_class: str, recipe: Recipe, **config: Any) -> Any:
    return recipe.from_pretrained(auto_class, use_safetensors=True, dtype=torch.float32, **config)
