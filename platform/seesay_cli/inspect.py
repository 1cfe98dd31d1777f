"""Check a shard set's checksums and describe it."""

import argparse
import json
from collections.abc import Iterator
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="a folder or fsspec URL that `prepare` wrote")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    from seesay.shards import ShardSet
    from seesay.shards.report import describe, verify

    shards = ShardSet(args.url)
    verify(shards)
    report = describe(shards)
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report)))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['task']}, {report['bytes'] / 1e6:,.1f} MB, all checksums match\n"
    for name in ("shards", "dialogs", "turns", "images", "skipped"):
        yield f"{name:<16}{report[name]:>10,}"
    yield ""
    for name, spec in report["features"].items():
        grid = " in a {}x{} grid".format(*spec["grid"]) if spec["grid"] else ""
        yield f"{name}: {spec['width']} wide{grid}, {spec['extractor']['name']}"
    if not report["features"]:
        yield "text only"
    yield "\n" + " " * 16 + "".join(f"{name:>10}" for name in report["lengths"]["turns"])
    for name, values in report["lengths"].items():
        yield f"{name.replace('_', ' '):<16}" + "".join(f"{value:>10}" for value in values.values())
    sample = report["sample"]
    yield f"\ndialog {sample['id']}" + (f", image {sample['image']}" if sample["image"] else "")
    if sample["caption"]:
        yield f"  {sample['caption']}"
    for turn in sample["turns"]:
        yield f"  {turn['question']}  ->  {turn['answer'] or '(hidden)'}"
