"""MNIST Dialog, made anew from real MNIST digits."""

import io
import random
from dataclasses import dataclass

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.tasks.mnist_dialog.questions import make_turns
from seesay.tasks.mnist_dialog.scene import Scene, cell_features
from seesay.tasks.source import Generated, Reading, require_positive

EXAMPLES = 16  # test pictures kept as files


@dataclass(frozen=True, kw_only=True)
class MnistDialog(Generated):
    task = "mnist-dialog"

    grid: int = 4
    train: int = 30_000  # images
    dialogs_per_image: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("dialogs_per_image", self.dialogs_per_image)
        if not 2 <= self.grid <= 4:
            raise SeesayError(f"grid is {self.grid}: give 2, 3 or 4")

    def default_features(self) -> tuple[str, ...]:
        return cell_features(self.grid)

    def scenes(self, split: str) -> dict[str, Scene]:
        rng = random.Random(f"scenes {split} {self.seed}")
        names = (f"{split}-{number:05d}.png" for number in range(self.sizes()[split]))
        return {name: Scene.random(self.grid, split, rng) for name in names}

    def read(self, split: str) -> Reading:
        scenes, rng = self.scenes(split), random.Random(f"questions {split} {self.seed}")
        dialogs = [
            Dialog(f"{name.removesuffix('.png')}-{number}", make_turns(scene, rng), image=name)
            for name, scene in scenes.items()
            for number in range(self.dialogs_per_image)
        ]
        examples = list(scenes)[:EXAMPLES] if split == "test" else []
        pngs = {f"images/{name}": _png(scenes[name]) for name in examples}
        return Reading({d.id: d for d in dialogs}, [], lambda name: scenes[name].draw(), pngs)


def _png(scene: Scene) -> bytes:
    file = io.BytesIO()
    scene.draw().save(file, "PNG")
    return file.getvalue()
