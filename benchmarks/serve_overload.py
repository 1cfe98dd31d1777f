"""Five times a replica's capacity for six minutes: `python -m benchmarks.serve_overload`."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil
import torch

from benchmarks.harness import Options
from benchmarks.serve import Body, converse, write_models
from seesay_serving.middleware import key_headers
from seesay_serving.server import serving

TIMES_CAPACITY, SECONDS = 5, 360
MAX_REQUESTS = 32  # as one would set it for a model this large on a CPU


class Flood(NamedTuple):
    latencies_s: dict[int, list[float]]  # by status
    memory_mib: list[float]  # of Serve's replicas and proxy, second by second


def flood(url: str, bodies: Sequence[Body], per_s: float, seconds: float) -> Flood:
    """Send at a steady rate whatever comes back, and wait for every reply."""
    found = Flood(defaultdict(list), [])
    children = psutil.Process().children(recursive=True)
    serve = [p for p in children if p.name().startswith(("ray::ServeRepl", "ray::Proxy"))]

    async def send(session: aiohttp.ClientSession, body: bytes) -> None:
        began = time.monotonic()
        async with session.post(f"{url}/v1/answer", data=body) as reply:
            await reply.read()
        if reply.status == 503 and "Retry-After" not in reply.headers:
            raise RuntimeError("a refusal did not say when to try again")
        found.latencies_s[reply.status].append(time.monotonic() - began)

    async def send_all() -> None:
        encoded = cycle([json.dumps(body).encode() for body in bodies])
        headers = key_headers() | {"Content-Type": "application/json"}
        unlimited = aiohttp.TCPConnector(limit=0)
        async with (
            aiohttp.ClientSession(connector=unlimited, headers=headers) as session,
            asyncio.TaskGroup() as tasks,
        ):
            began = time.monotonic()
            for number, body in enumerate(islice(encoded, round(per_s * seconds))):
                await asyncio.sleep(began + number / per_s - time.monotonic())
                tasks.create_task(send(session, body))
                if number / per_s >= len(found.memory_mib):
                    found.memory_mib.append(sum(p.memory_info().rss for p in serve) / 2**20)

    asyncio.run(send_all())
    return found


def main() -> None:
    torch.manual_seed(0)
    options = Options(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    with TemporaryDirectory() as scratch:
        dialogs = write_models(options, Path(scratch), 8)
        with serving(Path(scratch, "model"), port=0, max_requests=MAX_REQUESTS) as server:
            busy = converse(server.url, [dialog[3:7] for dialog in dialogs])
            capacity = len(busy.answers) / busy.seconds
            print(f"capacity: {capacity:.1f} answers a second", flush=True)
            report(flood(server.url, list(chain(*dialogs)), TIMES_CAPACITY * capacity, SECONDS))


def report(found: Flood) -> None:
    for status, latencies_s in sorted(found.latencies_s.items()):
        middle, high, most = np.quantile(latencies_s, [0.5, 0.99, 1])
        times = f"median {middle:.3f} s, p99 {high:.3f} s, longest {most:.3f} s"
        print(f"status {status}: {len(latencies_s)} replies, {times}")
    peaks = [round(part.max()) for part in np.array_split(np.array(found.memory_mib), 8)]
    print(f"most memory in each eighth of the run: {peaks} MiB", flush=True)


if __name__ == "__main__":
    main()
