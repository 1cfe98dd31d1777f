"""COMET's majority baseline, for `seesay score comet`: the same call at every turn.

It has the commonest type and the commonest slot of the training calls.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from seesay.shards import ShardSet


def commonest_call(train: ShardSet) -> dict[str, Any]:
    calls = [turn.call for dialog in train.texts() for turn in dialog.turns if turn.call]
    [(kind, _)] = Counter(call.type for call in calls).most_common(1)
    [(slot, _)] = Counter(slot for call in calls for slot in call.slots.items()).most_common(1)
    return {
        "act": f"API_CALL_TYPE.{kind}",
        "slots": dict([slot]),
        "request_slots": [],
        "memories": [],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=ShardSet, help="a shard set")
    parser.add_argument("test", type=ShardSet, help="a shard set")
    parser.add_argument("--out", type=Path, required=True, help="the file of calls")
    args = parser.parse_args()
    call = commonest_call(args.train)
    dialogs = [
        {
            "dialogue_idx": int(dialog.id),
            "dialogue": [
                {"turn_idx": n, "transcript_annotated": [call]}
                for n, turn in enumerate(dialog.turns)
                if turn.call
            ],
        }
        for dialog in args.test.texts()
    ]
    args.out.write_text(json.dumps({"dialogue_data": dialogs}))


if __name__ == "__main__":
    main()
