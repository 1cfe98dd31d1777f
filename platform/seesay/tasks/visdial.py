"""VisDial v0.9 and v1.0 (Das et al., 2017), with the dense annotations of v1.0."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Raw, Struct

from seesay.dialog import Dialog, Turn
from seesay.errors import SeesayError
from seesay.tasks.coco import COCO_PREFIXES, NumberedPhotos
from seesay.tasks.records import collect, numbered, read_json
from seesay.tasks.source import Reading, Source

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


@dataclass(frozen=True, kw_only=True)
class VisDial(Source):
    task = "visdial"
    paths = ("dialogs", "dense", "images")

    dialogs: str
    dense: str | None = None
    images: tuple[str, ...] = ()  # folders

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
