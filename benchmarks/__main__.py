import argparse
import json
import os
import sys
import time
import traceback
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.harness import Options, Result
from seesay.errors import SeesayError

NAMES = ["kernel", "rank", "generate", "train"]
NAMES += ["dialog", "finetune", "overhead", "precision", "serve", "shards"]
# Benchmarks with their cases, the most telling first: a machine with a GPU may be short of time.
ON_GPU = [
    ("kernel", "packed"),
    ("generate", ""),
    ("rank", ""),
    ("train", "raanet"),
    ("train", "crossmod"),
    *(("kernel", case) for case in ("tree", "query", "graph", "full")),
]


def describe(result: Result) -> str:
    times = f"{result.seesay_s * 1e3:10.3f} ms {result.peer_s * 1e3:10.3f} ms {result.ratio:6.2f}×"
    details = " ".join(f"{name}={value}" for name, value in result.details.items())
    if not result.same_work:
        details += f" THE SIDES DID DIFFERENT WORK: {result.work}"
    return f"{result.case:44} {result.peer:20} {times}  {details}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("name", choices=[*NAMES, "gpu"], help="gpu runs the first four")
    parser.add_argument("--dialogs", type=Path, metavar="FILE", help="take text from VisDial")
    parser.add_argument("--cases", default="", metavar="START", help="only some of the cases")
    parser.add_argument("--bf16", action="store_true", help="both sides in bf16, as on a GPU")
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--out", type=Path, metavar="FILE", help="save that JSON as it grows")
    args = parser.parse_args()

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the memory profiler logs every start
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    hardware = f"{torch.get_num_threads()} CPU threads"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name()
    tiny = args.tiny or (args.name == "gpu" and device.type == "cpu")
    options = Options(device, args.dialogs, tiny, args.cases, args.bf16)

    results, failed, began = [], [], time.monotonic()
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        print(f"torch {torch.__version__} on {hardware}" + ", at tiny sizes" * tiny)
        print(f"{'case':44} {'peer':20} {'seesay':>13} {'peer':>13} {'ratio':>7}")
        plan = ON_GPU if args.name == "gpu" else [(args.name, args.cases)]
        for name, cases in plan:
            torch.manual_seed(0)
            try:
                for result in import_module(f"benchmarks.{name}").run(
                    replace(options, cases=cases)
                ):
                    print(describe(result), flush=True)
                    results.append(asdict(result) | {"ratio": result.ratio})
                    failed += [] if result.same_work else [result.case]
                    if args.out:
                        args.out.write_text(json.dumps(results, indent=1))
            except (RuntimeError, AssertionError):  # the other cases are still worth having
                traceback.print_exc()
                failed.append(f"{name} {cases}".strip())
            print(f"{time.monotonic() - began:.0f} s so far", flush=True)
    if args.json:
        print(json.dumps(results, indent=1))
    if failed:
        sys.exit(f"benchmarks: these failed: {'; '.join(failed)}")


try:
    main()
except (SeesayError, OSError) as error:
    sys.exit(f"benchmarks: {error}")
