"""Looks at a run's text before it starts: its lengths, and what validation shares with training."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterator

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.models.protocol import DialogModel
from seesay.models.settings import refuse_if_long
from seesay.shards import ShardSet

SHORT_CHARACTERS = 60  # an ASCII text has hardly more tokens than characters


def fit_to_lengths(model: DialogModel, shards: ShardSet) -> None:
    """Count what the job's caps cut, and let the model write as much as it is taught to."""
    caps, cut = model.config.caps, Counter[str]()
    for dialog in shards.texts():
        texts = [(role, text) for role, text in _texts(dialog) if _may_be_long(text, caps[role])]
        counts = model.count_tokens([text for _, text in texts]) if texts else []
        for (role, text), tokens in zip(texts, counts, strict=True):
            kept = min(tokens, caps[role] or tokens)
            cut[role] += kept < tokens
            try:
                refuse_if_long(text, kept)
            except SeesayError as error:
                raise SeesayError(f"{shards.url}, dialog {dialog.id}: {error}") from None
            if role == "answer":
                model.longest_answer = max(model.longest_answer, kept)
    if cuts := [
        f"{count:,} {role}(s) at {caps[role]} tokens" for role, count in cut.items() if count
    ]:
        print(f"In {shards.url}, the job's caps cut {', '.join(cuts)}", file=sys.stderr)


def check_held_out(training: ShardSet, validation: ShardSet) -> None:
    features = sorted(training.features.keys() & validation.features.keys())
    held_out = Counter(_fingerprints(validation, features))
    if shared := sum(held_out.pop(each, 0) for each in _fingerprints(training, features)):
        if not held_out:
            raise SeesayError(
                f"validation.data: all dialogs of {validation.url} are in the training data, so "
                "they cannot choose a model. Hold some out, or set validation=null"
            )
        print(
            f"{shared:,} of the {len(validation):,} validation dialogs are also trained on",
            file=sys.stderr,
        )


def _texts(dialog: Dialog) -> Iterator[tuple[str, str]]:
    yield "caption", dialog.caption
    for turn in dialog.turns:
        yield from (("question", turn.question), ("answer", turn.answer or ""))


def _may_be_long(text: str, cap: int | None) -> bool:
    return not text.isascii() or len(text) >= min(cap or SHORT_CHARACTERS, SHORT_CHARACTERS)


def _fingerprints(shards: ShardSet, features: list[str]) -> Iterator[bytes]:
    """Of each dialog's text and picture, whatever their names."""
    pictures = shards.feature_checksums(features[0]) if features else [0] * len(shards)
    for dialog, picture in zip(shards.texts(), pictures, strict=True):
        content = repr((int(picture), *_texts(dialog))).encode()
        yield hashlib.blake2b(content, digest_size=12).digest()
