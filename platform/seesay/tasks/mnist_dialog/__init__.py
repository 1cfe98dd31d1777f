"""MNIST Dialog (Seo et al., 2017): questions about a grid of coloured digits."""

import random
from dataclasses import dataclass

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.tasks.mnist_dialog.questions import make_turns
from seesay.tasks.mnist_dialog.scene import Scene
from seesay.tasks.source import Reading, Source

EXAMPLES = 16  # test pictures kept as files


@dataclass(frozen=True, kw_only=True)
class MnistDialog(Source):
    task = "mnist-dialog"

    grid: int = 4
    train: int = 30_000  # images
    val: int | None = None  # a third of `train`, as published
    test: int | None = None
    dialogs_per_image: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        if not 2 <= self.grid <= 4:
            raise SeesayError(f"grid is {self.grid}: give 2, 3 or 4")
        if self.dialogs_per_image < 1:
            raise SeesayError(f"dialogs_per_image is {self.dialogs_per_image}: give 1 or more")
        if min(self._images().values()) < 0 or not self.splits():
            raise SeesayError("train, val and test count images: none below 0, and one above")

    def splits(self) -> list[str]:
        return [split for split, images in self._images().items() if images]

    def default_features(self) -> tuple[str, ...]:
        # A model's last layers lose the digits. These keep them, in one row for each cell.
        return (
            f"patches,size={16 * self.grid},layer=2",
            f"grid=resnet18,size={32 * self.grid},layer=2,cells={self.grid}",
        )

    def scenes(self, split: str) -> dict[str, Scene]:
        rng = random.Random(f"scenes {split} {self.seed}")
        names = (f"{split}-{number:05d}.png" for number in range(self._images()[split]))
        return {name: Scene.random(self.grid, split, rng) for name in names}

    def read(self, split: str) -> Reading:
        scenes, rng = self.scenes(split), random.Random(f"questions {split} {self.seed}")
        dialogs = [
            Dialog(f"{name.removesuffix('.png')}-{number}", make_turns(scene, rng), image=name)
            for name, scene in scenes.items()
            for number in range(self.dialogs_per_image)
        ]
        examples = list(scenes)[:EXAMPLES] if split == "test" else []
        return Reading(dialogs, lambda name: scenes[name].draw(), examples=examples)

    def _images(self) -> dict[str, int]:
        counts = {"train": self.train, "val": self.val, "test": self.test}
        return {split: self.train // 3 if n is None else n for split, n in counts.items()}
