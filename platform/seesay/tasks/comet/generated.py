"""Albums and dialogs in COMET's format, made anew."""

import random
from dataclasses import dataclass

import msgspec

from seesay.dialog import Dialog
from seesay.tasks.comet.albums import draw, make_album
from seesay.tasks.comet.conversation import make_turns
from seesay.tasks.comet.dialogs import format_dialog
from seesay.tasks.comet.graphs import format_album
from seesay.tasks.source import Generated, Reading, require_positive


@dataclass(frozen=True, kw_only=True)
class GeneratedComet(Generated):
    task = "comet-generated"

    train: int = 300  # albums
    dialogs_per_album: int = 10
    timestamps: bool = False  # with them, a model can tell the groups without being given them

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("dialogs_per_album", self.dialogs_per_album)

    def default_features(self) -> tuple[str, ...]:
        return ("cls",)

    def read(self, split: str) -> Reading:
        rng = random.Random(f"albums {split} {self.seed}")
        names = (f"{split}-{number}" for number in range(self.sizes()[split]))
        albums = [make_album(name, self.timestamps, rng) for name in names]
        about = (album for album in albums for _ in range(self.dialogs_per_album))
        dialogs = [Dialog(str(n), make_turns(a, rng), album=a) for n, a in enumerate(about)]
        files = {
            "dialogs.json": {"split": split, "dialogue_data": [format_dialog(d) for d in dialogs]},
            "graphs.json": [format_album(album) for album in albums],
        }
        extras = {name: msgspec.json.encode(content) for name, content in files.items()}
        return Reading({dialog.id: dialog for dialog in dialogs}, [], draw, extras)
