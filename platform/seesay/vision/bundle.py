"""Copies of vision models inside a model folder, for machines with no model hub."""

import shutil
from pathlib import Path

from seesay.vision.backbones import Recipe, check_unchanged, loading

FILES = ["config.json", "*.safetensors", "*.safetensors.index.json"]


def bundled_copy(recipe: Recipe, model_folder: Path) -> Path:
    return model_folder / "vision" / recipe.revision


def bundle(recipe: Recipe, model_folder: Path) -> None:
    from huggingface_hub import snapshot_download

    if (copy := bundled_copy(recipe, model_folder)).exists():
        return
    with loading(recipe.name):
        check_unchanged(recipe)
        source = Path(recipe.name)
        if not source.is_dir():
            source = Path(
                snapshot_download(recipe.name, revision=recipe.revision, allow_patterns=FILES)
            )
    copy.mkdir(parents=True)
    for file in (file for pattern in FILES for file in source.glob(pattern)):
        shutil.copyfile(file, copy / file.name)
