"""Split real COMET and VisDial text by dialog, for the runs of docs/results.md."""

import argparse
import json
import random
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

OPTIONS, POPULAR, PLAUSIBLE = 100, 30, 50  # the mix of VisDial's own options
VISDIAL_VAL_DIALOGS = 100


def split_comet(dialogs: Path, out: Path) -> None:
    """Seven tenths to train on, one to validate, and two to test."""
    records = json.loads(dialogs.read_bytes())["dialogue_data"]
    random.Random(0).shuffle(records)
    tenth = len(records) // 10
    test, val, train = records[: 2 * tenth], records[2 * tenth : 3 * tenth], records[3 * tenth :]
    for name, part in {"train": train, "val": val, "test": test}.items():
        (out / f"{name}.json").write_text(json.dumps({"dialogue_data": part}))


def split_visdial(text: Path, ranked: Path, out: Path) -> None:
    """The dialogs of `text` that `ranked` lacks, with options drawn from the training answers."""
    held_out = {dialog["image_id"] for dialog in json.loads(ranked.read_bytes())["data"]["dialogs"]}
    dialogs = [
        _from_chatir(record)
        for record in json.loads(text.read_bytes())
        if int(Path(record["img"]).stem) not in held_out
    ]
    rng = random.Random(0)
    rng.shuffle(dialogs)
    val, train = dialogs[:VISDIAL_VAL_DIALOGS], dialogs[VISDIAL_VAL_DIALOGS:]

    turns = [turn for dialog in train for turn in dialog["turns"]]
    answers = [turn["answer"] for turn in turns]
    popular = [answer for answer, _ in Counter(answers).most_common(POPULAR)]
    by_opening = defaultdict(list)
    for turn in turns:
        by_opening[_opening(turn)].append(turn["answer"])
    for turn in (turn for dialog in dialogs for turn in dialog["turns"]):
        alike = by_opening[_opening(turn)]
        plausible = rng.sample(alike, min(PLAUSIBLE, len(alike)))
        drawn = [turn["answer"], *popular, *plausible, *rng.sample(answers, 3 * OPTIONS)]
        options = list(dict.fromkeys(drawn))[:OPTIONS]
        turn["options"] = rng.sample(options, len(options))
    for name, part in {"train": train, "val": val}.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(dialog) + "\n" for dialog in part))


def _from_chatir(record: dict[str, Any]) -> dict[str, Any]:
    caption, *rounds = record["dialog"]
    pairs = (said.partition("?")[::2] for said in rounds)
    turns = [{"question": f"{asked}?", "answer": answer.strip("? ")} for asked, answer in pairs]
    return {"id": Path(record["img"]).stem, "caption": caption, "turns": turns}


def _opening(turn: dict[str, Any]) -> tuple[str, ...]:
    return tuple(turn["question"].split()[:3])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = parser.add_subparsers(required=True)
    comet = tasks.add_parser("comet")
    comet.add_argument("--dialogs", type=Path, required=True, help="in COMET's format")
    comet.set_defaults(split=split_comet)
    visdial = tasks.add_parser("visdial")
    visdial.add_argument("--text", type=Path, required=True, help="in ChatIR's format")
    visdial.add_argument("--ranked", type=Path, required=True, help="VisDial's file, to test on")
    visdial.set_defaults(split=split_visdial)
    for task in (comet, visdial):
        task.add_argument("--out", type=Path, required=True, help="a folder")
    options = vars(parser.parse_args())
    options["out"].mkdir(parents=True, exist_ok=True)
    options.pop("split")(**options)


if __name__ == "__main__":
    main()
