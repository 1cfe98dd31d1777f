"""Albums and dialogs in COMET's format, made anew."""

import random
from dataclasses import dataclass

import msgspec

from seesay.album import MOST_MEMORIES
from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.tasks.comet.albums import LEAST_MEMORIES, draw, make_album
from seesay.tasks.comet.conversation import make_group_turns, make_turns
from seesay.tasks.comet.dialogs import format_dialog
from seesay.tasks.comet.graphs import format_album
from seesay.tasks.source import Generated, Reading, require_positive


@dataclass(frozen=True, kw_only=True)
class GeneratedComet(Generated):
    task = "comet-generated"

    train: int = 300  # albums
    memories: int = 100  # in an album
    dialogs_per_album: int = 10
    groups_only: bool = False  # every question is one that only a group can answer
    timestamps: bool = False  # with them, a model can tell the groups without being given them

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("dialogs_per_album", self.dialogs_per_album)
        if not LEAST_MEMORIES <= self.memories <= MOST_MEMORIES:
            raise SeesayError(
                f"memories is {self.memories}: give {LEAST_MEMORIES} to {MOST_MEMORIES}"
            )

    def default_features(self) -> tuple[str, ...]:
        return ("cls",)

    def read(self, split: str) -> Reading:
        rng = random.Random(f"albums {split} {self.seed}")
        names = (f"{split}-{number}" for number in range(self.sizes()[split]))
        albums = [make_album(name, self.memories, self.timestamps, rng) for name in names]
        about = (album for album in albums for _ in range(self.dialogs_per_album))
        talk = make_group_turns if self.groups_only else make_turns
        dialogs = [Dialog(str(n), talk(a, rng), album=a) for n, a in enumerate(about)]
        files = {
            "dialogs.json": {"split": split, "dialogue_data": [format_dialog(d) for d in dialogs]},
            "graphs.json": [format_album(album) for album in albums],
        }
        extras = {name: msgspec.json.encode(content) for name, content in files.items()}
        return Reading({dialog.id: dialog for dialog in dialogs}, [], draw, extras)
