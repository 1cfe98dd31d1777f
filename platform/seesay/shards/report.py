"""Verifies a shard set, and describes it."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

import msgspec

from seesay.dialog import Dialog
from seesay.errors import SeesayError
from seesay.shards.format import File, encode_text
from seesay.shards.reader import ShardSet
from seesay.storage import Span

CHUNK_BYTES = 32 * 2**20
SHOWN_ITEMS, SHOWN_CHARACTERS = 100, 300  # of each list and text in the sample


def verify(shards: ShardSet) -> None:
    """Compare every file with its checksum, and name all that differ."""
    faults = []
    for file in (file for shard in shards.manifest.shards for file in (shard.tar, shard.index)):
        try:
            shards.check_size(file)
            if _sha256(shards, file) != file.sha256:
                raise shards.damaged(file.name, "does not match its checksum")
        except SeesayError as error:
            faults.append(str(error))
    if faults:
        raise SeesayError("\n".join(faults))


def describe(shards: ShardSet) -> dict[str, Any]:
    manifest = shards.manifest
    lengths: dict[str, Counter[int]] = defaultdict(Counter)
    kinds, images = Counter[str](), set[str]()
    for dialog in shards.texts():
        images.update(dialog.images)
        kinds.update(turn.kind for turn in dialog.turns if turn.kind)
        for name, length in _lengths(dialog):
            lengths[name][length] += 1
    return {
        "task": manifest.task,
        "format": manifest.format,
        "fingerprint": manifest.fingerprint,
        "shards": len(manifest.shards),
        "bytes": sum(shard.tar.size for shard in manifest.shards),
        "dialogs": manifest.dialogs,
        "turns": manifest.turns,
        "images": len(images),
        "skipped": manifest.skipped,
        "features": msgspec.to_builtins(manifest.features),
        "kinds": dict(kinds.most_common()),
        "lengths": {name: _statistics(counts) for name, counts in lengths.items()},
        "sample": _shortened(msgspec.json.decode(encode_text(next(shards.texts())))),
    }


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value[:SHOWN_ITEMS]))
    if isinstance(value, str) and len(value) > SHOWN_CHARACTERS:
        return f"{value[:SHOWN_CHARACTERS]}… ({len(value):,} characters)"
    return value


def _sha256(shards: ShardSet, file: File) -> str:
    digest = hashlib.sha256()
    for start in range(0, file.size, CHUNK_BYTES):
        span = Span(file.name, start, min(start + CHUNK_BYTES, file.size))
        digest.update(shards.folder.read_spans([span])[0])
    return digest.hexdigest()


def _lengths(dialog: Dialog) -> Iterator[tuple[str, int]]:
    yield "turns", len(dialog.turns)
    if dialog.caption:
        yield "caption_words", len(dialog.caption.split())
    for turn in dialog.turns:
        yield "question_words", len(turn.question.split())
        if turn.answer is not None:
            yield "answer_words", len(turn.answer.split())
        if turn.options:
            yield "options", len(turn.options)


def _statistics(counts: Counter[int]) -> dict[str, float]:
    ordered = sorted(counts.elements())
    return {
        "min": ordered[0],
        "median": median(ordered),
        "mean": round(sum(ordered) / len(ordered), 2),
        "p99": ordered[len(ordered) * 99 // 100],
        "max": ordered[-1],
    }
