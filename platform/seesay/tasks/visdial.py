"""VisDial v0.9 and v1.0 (Das et al., 2017), its dense annotations, and EvalAI's file of ranks."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Raw, Struct

from seesay.dialog import Dialog, Turn
from seesay.errors import SeesayError
from seesay.tasks import Flag
from seesay.tasks.coco import COCO_PREFIXES, NumberedPhotos
from seesay.tasks.metrics import (
    FileFormat,
    Metrics,
    Predictions,
    has_labels,
    rank_metrics,
    ranks_from_scores,
)
from seesay.tasks.predictions import Layout, pair_with_turns, true_dialogs
from seesay.tasks.ratios import Ratios
from seesay.tasks.records import collect, numbered, read_json
from seesay.tasks.task import Reading, Task

Index = Annotated[int, msgspec.Meta(ge=0)]
Relevances = tuple[Annotated[float, msgspec.Meta(ge=0, le=1)], ...]


class _Round(Struct):
    question: Index
    answer: Index | None = None
    answer_options: list[Index] = []
    gt_index: Index | None = None


class _Record(Struct):
    image_id: int
    caption: str
    dialog: list[_Round]


class _Data(Struct):
    questions: list[str]
    answers: list[str]
    dialogs: list[Raw]  # decoded one by one: all their numbers at once would take gigabytes


class _File(Struct):
    data: _Data
    split: str = ""


class _Dense(Struct):
    image_id: int
    round_id: int  # from 1
    gt_relevance: Relevances = ()
    relevance: Relevances = ()  # as the train file spells it


class _Entry(Struct):
    image_id: int
    round_id: int  # from 1
    ranks: list[int]


def _format_ranks(dialog: Dialog, given: Predictions) -> list[_Entry]:
    return [_Entry(int(dialog.id), n + 1, ranks) for n, ranks in given.ranks.items()]


class VisDialMetrics(Metrics):
    files: ClassVar[Mapping[str, FileFormat]] = {
        "submission": FileFormat(
            "VisDial's ranks, for EvalAI",
            holds_ranks=True,
            entries=_format_ranks,
            start=r'\{"image_id":\d+,"round_id":\d+,"ranks":\[.*\]\}',
        )
    }


def score_visdial(
    dialogs: Annotated[Path, Flag("VisDial's file of the split, with the true answers", "FILE")],
    ranks: Annotated[Path, Flag("of every round's options, as EvalAI takes them", "FILE")],
    dense: Annotated[Path | None, Flag("the dense annotations, for NDCG", "FILE")] = None,
) -> dict[str, float]:
    """VisDial's ranks."""
    truth = true_dialogs(VisDial(dialogs=str(dialogs), dense=str(dense) if dense else None))
    entries = read_json(ranks, list[dict[str, Any]], "a VisDial submission")
    layout = Layout("image_id", "round_id", 1, has_labels, _parse_ranks)
    means = Ratios()
    for dialog, turn, given in pair_with_turns(truth, ranks, entries, layout):
        means.add(dialog.id, rank_metrics(turn, given or _worst_ranks(turn)))
    return means.metrics()


def _worst_ranks(turn: Turn) -> list[int]:
    return ranks_from_scores(turn, [0] * len(turn.options))


def _parse_ranks(entry: dict[str, Any], turn: Turn) -> list[int]:
    ranks, count = msgspec.convert(entry, _Entry, strict=False).ranks, len(turn.options)
    if len(ranks) != count:
        raise ValueError(f"{len(ranks)} ranks for {count} options")
    if unused := set(range(1, count + 1)).difference(ranks):
        raise ValueError(f"no option has rank {min(unused)}: give each of 1 to {count} once")
    return ranks


@dataclass(frozen=True, kw_only=True)
class VisDial(Task):
    """VisDial v0.9 or v1.0, one split at a time."""

    name, metrics, scorer = "visdial", VisDialMetrics, score_visdial
    paths = ("dialogs", "dense", "images")

    dialogs: Annotated[str, Flag("the split's JSON", "FILE")]
    dense: Annotated[str | None, Flag("dense annotations", "FILE")] = None
    images: Annotated[tuple[str, ...], Flag("folders of photos", "DIR")] = ()

    def files(self) -> list[Path]:
        return [Path(name) for name in (self.dialogs, self.dense) if name]

    def read(self, split: str) -> Reading:
        path = Path(self.dialogs)
        file = read_json(path, _File, "a VisDial file (other layouts go to `prepare jsonl`)")
        questions = [q if q.endswith("?") else f"{q}?" for q in map(str.strip, file.data.questions)]
        answers = [answer.strip() for answer in file.data.answers]
        dense = self._read_dense()
        decode = msgspec.json.Decoder(_Record, strict=False).decode

        def parse(raw: Raw) -> Dialog:
            record = decode(raw)
            return _dialog(record, questions, answers, dense.get(record.image_id, {}))

        dialogs, faults = collect(numbered(path, "dialog", file.data.dialogs), parse)
        if dense and dialogs and not any(int(dialog.id) in dense for dialog in dialogs.values()):
            raise SeesayError(f"{self.dense} annotates no dialog of {path}: is it another split's?")
        own_photos = file.split in ("val2018", "test2018")
        prefixes = [f"VisualDialog_{file.split}_"] if own_photos else COCO_PREFIXES
        return Reading(dialogs, faults, NumberedPhotos(self.images, prefixes))

    def _read_dense(self) -> dict[int, dict[int, Relevances]]:
        """By image, then by round."""
        dense: dict[int, dict[int, Relevances]] = defaultdict(dict)
        if self.dense:
            for entry in read_json(Path(self.dense), list[_Dense], "a file of dense annotations"):
                dense[entry.image_id][entry.round_id] = entry.gt_relevance or entry.relevance
        return dense


def _dialog(
    record: _Record, questions: list[str], answers: list[str], dense: dict[int, Relevances]
) -> Dialog:
    turns = []
    for number, entry in enumerate(record.dialog, 1):
        try:
            turns.append(_turn(entry, questions, answers, dense.get(number)))
        except ValueError as error:
            raise ValueError(f"image_id {record.image_id}, round {number}: {error}") from error
    if absent := [number for number in dense if not 1 <= number <= len(turns)]:
        raise ValueError(f"image_id {record.image_id} has no round {absent[0]} for its relevances")
    name = str(record.image_id)
    return Dialog(name, tuple(turns), image=name, caption=record.caption.strip())


def _turn(
    entry: _Round, questions: list[str], answers: list[str], relevance: Relevances | None
) -> Turn:
    try:
        question = questions[entry.question]
        answer = None if entry.answer is None else answers[entry.answer]
        options = tuple([answers[index] for index in entry.answer_options])
    except IndexError:
        counts = f"{len(questions)} questions or {len(answers)} answers"
        raise ValueError(f"an index points past the file's {counts}") from None
    index = entry.gt_index
    if index is None and answer in options:
        index = options.index(answer)
    if options and answer is not None and (index is None or options[index:][:1] != (answer,)):
        raise ValueError(f"the option at gt_index {index} is not the answer")
    if relevance is not None and len(relevance) != len(options):
        raise ValueError(f"{len(relevance)} relevances for {len(options)} options")
    return Turn(question, answer, options, answer_index=index, relevance=relevance or ())
