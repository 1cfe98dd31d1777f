"""The frozen vision models. Each turns pixels [B, 3, S, S] into features [B, rows, width]."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seesay.errors import SeesayError

REGIONS = 36
BUNDLED_FILES = ["config.json", "*.safetensors", "*.safetensors.index.json"]
USUAL_DEPTH = 12  # a config.json may leave out what is the default


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model and its preprocessing. `FeatureSpec.extractor` adds `output` and `cells`."""

    name: str  # on the Hugging Face hub, or a folder
    revision: str  # the hub's commit, or a digest of the folder's weights
    size: int  # the whole picture is resized to this square, never cropped
    resample: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layer: int | None = None  # stop after this layer or stage, from 1


class Transformer(nn.Module):
    """A ViT from transformers: ViT, DINOv2, or SigLIP's vision tower."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        config = read_json(recipe.name, recipe.revision, "config.json")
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


class Convolutional(nn.Module):
    """A CNN from timm, such as VGG19 or a ResNet."""

    def __init__(self, recipe: Recipe) -> None:
        import timm

        super().__init__()
        if "architecture" not in read_json(recipe.name, recipe.revision, "config.json"):
            raise ValueError("grid needs a CNN in timm's format, such as resnet50 or vgg19")
        local = Path(recipe.name).is_dir()
        source = f"local-dir:{recipe.name}" if local else f"hf-hub:{recipe.name}@{recipe.revision}"
        stage = recipe.layer or -1
        self.model = timm.create_model(source, True, features_only=True, out_indices=[stage])

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"grid": self.model(pixels)[0].flatten(2).mT}


class Detector(nn.Module):
    """DETR's most confident objects, best first, and their boxes."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        if read_json(recipe.name, recipe.revision, "config.json").get("model_type") != "detr":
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


BACKBONES: dict[str, type[nn.Module]] = {
    "patches": Transformer,
    "cls": Transformer,
    "grid": Convolutional,
    "regions": Detector,
}


def resolve_revision(name: str) -> str:
    if not Path(name).is_dir():
        return _download(name, None, "config.json").parent.name
    weights = sorted(Path(name).glob("*.safetensors"))
    if not weights:
        raise ValueError("the folder has no .safetensors weights")
    return hashlib.sha256(b"".join(path.read_bytes() for path in weights)).hexdigest()


def check_unchanged(recipe: Recipe) -> None:
    if Path(recipe.name).is_dir() and resolve_revision(recipe.name) != recipe.revision:
        raise ValueError("its weights have changed since the features were made")


def bundled_copy(recipe: Recipe, model_folder: Path) -> Path:
    return model_folder / "vision" / recipe.revision


def bundle(recipe: Recipe, model_folder: Path) -> None:
    """Copy the model into a model folder, for machines with no model hub."""
    from huggingface_hub import snapshot_download

    if (copy := bundled_copy(recipe, model_folder)).exists():
        return
    with loading(recipe.name):
        check_unchanged(recipe)
        source = Path(recipe.name)
        if not source.is_dir():
            source = Path(
                snapshot_download(
                    recipe.name, revision=recipe.revision, allow_patterns=BUNDLED_FILES
                )
            )
    copy.mkdir(parents=True)
    for file in (file for pattern in BUNDLED_FILES for file in source.glob(pattern)):
        shutil.copyfile(file, copy / file.name)


def read_json(name: str, revision: str, file: str) -> dict[str, Any]:
    path = Path(name, file) if Path(name).is_dir() else _download(name, revision, file)
    return json.loads(path.read_bytes())


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Report in one line whatever stops a model from loading."""
    try:
        yield
    except SeesayError:
        raise
    except Exception as error:  # the hub, timm and transformers share no base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SeesayError(f"the vision model {name} cannot be loaded: {cause}") from error


def _download(name: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file, revision=revision))


def _from_pretrained(auto_class: str, recipe: Recipe, **config: Any) -> Any:
    import transformers

    # The heads and layers that we leave out would each be reported.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, auto_class).from_pretrained(
        recipe.name, revision=recipe.revision, use_safetensors=True, dtype=torch.float32, **config
    )
