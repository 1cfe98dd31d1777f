"""Sets validation aside by picture, so that it asks only about pictures that training lacks."""

import hashlib
from dataclasses import replace

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.tasks.source import Reading


def set_aside(whole: Reading, share: float) -> tuple[Reading, Reading]:
    """The pictures' content decides, so editing labels or sorting rows moves none across."""

    def lot(dialog: Dialog) -> bytes:
        picture = whole.digest(dialog.image) if dialog.image else dialog.id
        return hashlib.sha256(picture.encode()).digest()

    lots = {place: lot(dialog) for place, dialog in whole.dialogs.items()}
    drawn = sorted(set(lots.values()))
    if len(drawn) < 2:
        raise SeesayError("there is only one picture, so none can be held out: set holdout to 0")
    held = set(drawn[: min(max(round(share * len(drawn)), 1), len(drawn) - 1)])
    train = {place: d for place, d in whole.dialogs.items() if lots[place] not in held}
    val = {place: d for place, d in whole.dialogs.items() if lots[place] in held}
    return replace(whole, dialogs=train), replace(whole, dialogs=val, faults=[])
