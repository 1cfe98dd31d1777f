"""Ten-turn dialogs over HTTP, with a JPEG photo in every request, at the paper's model size.

The weights are random, so each request asks for as many tokens as its true answer has.
"""

import base64
import io
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import httpx
import numpy as np
import torch
from PIL import Image
from transformers import ViTConfig, ViTImageProcessor, ViTModel

from benchmarks.harness import Options, Result
from benchmarks.models import twins
from benchmarks.serve_peer import CrossModPeer, peer_serving
from benchmarks.stock import Stock
from seesay.cluster import connect
from seesay.dialog import Dialog
from seesay.models.crossmod import CrossMod
from seesay.models.folder import save_model
from seesay.vision.choice import Choice, open_models
from seesay_serving.middleware import key_headers
from seesay_serving.server import serving

USERS, TURNS = 8, 10
TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

Body = dict[str, Any]


class Load(NamedTuple):
    seconds: float
    latencies_s: list[float]
    answers: list[str]

    @property
    def p95_s(self) -> float:
        return round(float(np.quantile(self.latencies_s, 0.95)), 2)


def run(options: Options) -> Iterator[Result]:
    users = 2 if options.tiny else USERS
    with TemporaryDirectory() as scratch, connect():
        folder = Path(scratch)
        scripts = staggered(write_models(options, folder, 2 * users))
        with peer_serving(CrossModPeer, folder / "stock.pt", folder / "vit") as url:
            theirs = converse(url, scripts)
        for precision in options.precisions:
            if not (case := f"serve {precision}, {users} users").startswith(options.cases):
                continue
            with serving(folder / "model", port=0, precision=precision) as server:
                ours = converse(server.url, scripts)
            yield versus(case, "serve-batch", ours, theirs)


def staggered(dialogs: Sequence[list[Body]]) -> list[list[Body]]:
    """As on a server that has run for a while, each user is at another turn: they finish one
    dialog and begin the next. So one request in ten brings a new photo."""
    users = len(dialogs) // 2
    return [
        (dialogs[2 * user] + dialogs[2 * user + 1])[user * TURNS // users :][: 1 + TURNS]
        for user in range(users)
    ]


def versus(case: str, peer: str, ours: Load, theirs: Load) -> Result:
    count = len(ours.answers)
    details = {
        "answers_per_s": round(count / ours.seconds, 2),
        "peer_answers_per_s": round(count / theirs.seconds, 2),
        "p95_s": ours.p95_s,
        "peer_p95_s": theirs.p95_s,
        "same_answers": round(float(np.mean(np.equal(ours.answers, theirs.answers))), 2),
    }
    return Result(case, peer, ours.seconds / count, theirs.seconds / count, details)


def write_models(options: Options, folder: Path, dialog_count: int) -> list[list[Body]]:
    """Leaves `model`, `vit` and `stock.pt` in `folder`. Gives each dialog's requests."""
    side = 32 if options.tiny else 224
    config = ViTConfig.from_dict({"image_size": side} | (TINY_VIT if options.tiny else {}))
    ViTModel(config).save_pretrained(folder / "vit")
    ViTImageProcessor(size={"height": side, "width": side}).save_pretrained(folder / "vit")
    specs = open_models([Choice.parse(f"patches={folder / 'vit'},size={side}")]).specs

    blind, stock, dialogs = twins(options, dialog_count, option_count=1)
    ours = CrossMod(blind.config, blind.t5, blind.vocabulary, specs["patches"])  # it knows this ViT
    save_model(ours, folder / "model")
    torch.save(Stock(ours, stock.t5).to(options.device, stock.t5.dtype).eval(), folder / "stock.pt")
    return [requests_of(d, photo(seed), ours.tokenize_texts) for seed, d in enumerate(dialogs)]


def converse(url: str, scripts: Sequence[Sequence[Body]]) -> Load:
    """Each user waits for an answer before the next question. The first is the warm-up."""

    def ask(bodies: Sequence[Body]) -> list[tuple[float, str]]:
        timed = []
        for body in bodies:
            began = time.perf_counter()
            answer = client.post("/v1/answer", json=body).raise_for_status().json()["answer"]
            timed.append((time.perf_counter() - began, answer))
        return timed

    client = httpx.Client(base_url=url, headers=key_headers(), timeout=600, trust_env=False)
    with client, ThreadPoolExecutor(len(scripts)) as pool:
        list(pool.map(ask, [script[:1] for script in scripts]))
        began = time.perf_counter()
        timed = [each for user in pool.map(ask, [s[1:] for s in scripts]) for each in user]
        return Load(time.perf_counter() - began, *map(list, zip(*timed, strict=True)))


def photo(seed: int) -> str:
    """A JPEG in base64, with the pixels and about the bytes of one of COCO's."""
    pixels = np.random.default_rng(seed).integers(0, 256, (150, 200, 3), np.uint8)
    Image.fromarray(pixels).resize((640, 480)).save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def requests_of(dialog: Dialog, image: str, tokenize: Callable[..., Any]) -> list[Body]:
    said = [{"question": turn.question, "answer": turn.answer or ""} for turn in dialog.turns]
    tokens = tokenize([turn["answer"] for turn in said])
    return [
        {
            "image": image,
            "caption": dialog.caption,
            "history": said[:n],
            "question": turn["question"],
            "max_tokens": len(tokens[n]) + 1,
        }
        for n, turn in enumerate(said)
    ]
