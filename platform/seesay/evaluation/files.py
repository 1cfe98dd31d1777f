"""Writes a prediction file as the predictions come."""

from collections.abc import Generator
from pathlib import Path

import msgspec

from seesay.dialog import Dialog
from seesay.scoring.metrics import FileFormat, Predictions, Results


def written_to(
    path: Path, layout: FileFormat, results: Results
) -> Generator[tuple[Dialog, Predictions], None, None]:
    """Passes `results` on. The file takes its name once the last of them is in it."""
    opening, ending = (f'{{"{layout.key}": [', "]}\n") if layout.key else ("[", "]\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f"{path.name}.part")
    try:
        with part.open("wb") as file:
            file.write(opening.encode())
            for result in results:
                for entry in layout.entries(*result):
                    file.write(b",\n" * (file.tell() > len(opening)) + msgspec.json.encode(entry))
                yield result
            file.write(ending.encode())
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)
