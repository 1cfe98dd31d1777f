"""Writes a prediction file as the predictions come."""

from collections.abc import Generator
from pathlib import Path

import msgspec

from seesay.dialog import Dialog
from seesay.files import written_whole
from seesay.scoring.metrics import FileFormat, Predictions, Results


def written_to(
    path: Path, layout: FileFormat, results: Results
) -> Generator[tuple[Dialog, Predictions], None, None]:
    """Passes `results` on. The file takes its name once the last of them is in it."""
    opening, ending = layout.opening, "]}\n" if layout.key else "]\n"
    with written_whole(path) as part, part.open("wb") as file:
        file.write(opening.encode())
        for result in results:
            for entry in layout.entries(*result):
                file.write(b",\n" * (file.tell() > len(opening)) + msgspec.json.encode(entry))
            yield result
        file.write(ending.encode())
