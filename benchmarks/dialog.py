"""SmolVLM in dialogs: eight users over HTTP, and the ranking of 100 options."""

import base64
import io
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from PIL import Image
from torch import Tensor

import seesay
from benchmarks.harness import Options, Result, in_turns
from benchmarks.serve import USERS, converse, photo, requests_of, staggered, versus
from benchmarks.serve_peer import Body, Peer, dialog_of, peer_serving
from benchmarks.stock_vlm import StockVlm
from benchmarks.vlms import base_model, dialogs_for
from seesay.cluster import connect
from seesay.dialog import Dialog
from seesay.families import TOWER
from seesay.inference.precision import use_inference_layers
from seesay_serving.server import serving

PEER = "transformers-cached"
RANKED = 10


def run(options: Options) -> Iterator[Result]:
    with TemporaryDirectory() as scratch:
        base = base_model(options, Path(scratch))
        for case, race in {"vlm rank": _rank, "vlm serve": _serve}.items():
            if case.startswith(options.cases):
                yield race(base, options)


def _stock(base: str, options: Options) -> StockVlm:
    """With seesay's matmuls."""
    stock = StockVlm(base, options.dtype, options.device).eval().requires_grad_(False)
    use_inference_layers(stock, options.precision)
    return stock


def _rank(base: str, options: Options) -> Result:
    """Each turn has a dialog of its own, so that seesay's prefix cache is of no use."""
    ours, stock = seesay.load(base, precision=options.precision), _stock(base, options)
    turns: list[tuple[Dialog, Tensor]] = []
    for n, dialog in enumerate(dialogs_for(base, options, 3 if options.tiny else 1 + RANKED, 100)):
        (features,) = stock.features([_opened(photo(n))])
        *history, last = dialog.turns[: n % 10 + 1]
        turns.append((replace(dialog, turns=(*history, replace(last, answer=None))), features))
    found: list[list[float]] = []
    expected: list[list[float]] = []

    def rank(turn: tuple[Dialog, Tensor]) -> None:
        (*history, last), features = turn[0].turns, {TOWER: turn[1].float().cpu().numpy()}
        found.append(ours.rank(features, last.question, last.options, history, turn[0].caption))

    def score(turn: tuple[Dialog, Tensor]) -> None:
        expected.append(stock.score(*turn, turn[0].turns[-1].options))

    ours.prefixes.max_bytes = 0  # a GPU's warm-up would fill it
    spare, *timed = turns
    ours_s, peer_s = (s / len(timed) for s in in_turns([rank, score], spare, timed, options))
    work = {"mean_score": (float(torch.tensor(found).mean()), float(torch.tensor(expected).mean()))}
    return Result(f"vlm rank, 100 options, {options.precision}", PEER, ours_s, peer_s, {}, work)


def _serve(base: str, options: Options) -> Result:
    users = 2 if options.tiny else USERS
    count = seesay.load(base, "cpu").model.tokenize_texts
    dialogs = enumerate(dialogs_for(base, options, 2 * users))
    scripts = staggered([requests_of(dialog, photo(n), count) for n, dialog in dialogs])
    with connect():
        with peer_serving(Cached, base, options) as url:
            theirs = converse(url, scripts)
        with serving(base, port=0, precision=options.precision) as server:
            ours = converse(server.url, scripts)
    return versus(f"vlm serve, {users} users, {options.precision}", PEER, ours, theirs)


class Cached(Peer):
    def load(self, base: str, options: Options) -> None:
        self.stock = _stock(base, options)
        self.features = lru_cache(1024)(lambda image: self.stock.features([_opened(image)])[0])

    def answer_all(self, bodies: list[Body]) -> list[str]:
        features = [self.features(body["image"]) for body in bodies]
        lengths = [body["max_tokens"] for body in bodies]
        return self.stock.generate(list(map(dialog_of, bodies)), features, lengths)


def _opened(image: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(image)))
