"""Reads COMET's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Struct

from seesay.dialog import Album
from seesay.errors import SeesayError
from seesay.tasks import Flag
from seesay.tasks.coco import NumberedPhotos
from seesay.tasks.comet.bert_score import ROBERTA, BertScore
from seesay.tasks.comet.formats import parse_album, parse_dialog
from seesay.tasks.comet.metrics import BertScoreLayer, CometMetrics
from seesay.tasks.comet.predictions import score_calls, score_replies
from seesay.tasks.predictions import true_dialogs
from seesay.tasks.records import Fault, collect, numbered, read_json
from seesay.tasks.task import Reading, Task


class _File(Struct):
    dialogue_data: list[Any]


def score_comet(
    dialogs: Annotated[Path, Flag("COMET's file of the split", "FILE")],
    dst: Annotated[Path, Flag("the predicted API calls", "FILE")],
    responses: Annotated[Path | None, Flag("the predicted replies, for BLEU", "FILE")] = None,
    bert_score: Annotated[str | None, Flag("add BERTScore", "MODEL", bare=ROBERTA)] = None,
    bert_score_layer: BertScoreLayer = None,
) -> dict[str, float]:
    """COMET's API calls and replies."""
    if bert_score and not responses:
        raise SeesayError("BERTScore compares replies: give --responses too")
    scorer = BertScore(bert_score, bert_score_layer) if bert_score else None
    truth = true_dialogs(Comet(dialogs=str(dialogs), text_only=True))
    return score_calls(truth, dst) | (score_replies(truth, responses, scorer) if responses else {})


@dataclass(frozen=True, kw_only=True)
class Comet(Task):
    """COMET's dialogs and memory graphs, one split at a time."""

    name, metrics, scorer, pools_features = "comet", CometMetrics, score_comet, True
    paths = ("dialogs", "graphs", "images")

    dialogs: Annotated[str, Flag("the split's JSON", "FILE")]
    graphs: Annotated[tuple[str, ...], Flag("memory graphs", "FILE")] = ()
    images: Annotated[tuple[str, ...], Flag("folders of photos", "DIR")] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.graphs and not self.text_only:
            raise SeesayError(
                "COMET's photos are named by its graphs: give --graphs, or --text-only"
            )

    def files(self) -> list[Path]:
        return [Path(name) for name in (self.dialogs, *self.graphs)]

    def default_features(self) -> tuple[str, ...]:
        return ("cls",)

    def read(self, split: str) -> Reading:
        path = Path(self.dialogs)
        records = read_json(path, _File, "a file of COMET dialogs").dialogue_data
        albums, graph_faults = self._read_albums()
        dialogs, faults = collect(
            numbered(path, "dialog", records),
            lambda record: parse_dialog(record, albums if self.graphs else None),
        )
        return Reading(dialogs, graph_faults + faults, NumberedPhotos(self.images))

    def _read_albums(self) -> tuple[dict[str, Album], list[Fault]]:
        albums: dict[str, Album] = {}
        faults = []
        for path in map(Path, self.graphs):
            file = read_json(path, object, "a file of memory graphs")
            for place, graph in numbered(path, "graph", file if isinstance(file, list) else [file]):
                try:
                    album = parse_album(graph)
                    if albums.setdefault(album.id, album) != album:
                        raise ValueError(f"duplicate memory_graph_id {album.id!r}")
                except ValueError as error:
                    faults.append(Fault(place, str(error)))
        return albums, faults
