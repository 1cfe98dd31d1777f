"""The endpoint as one would first write it: `@serve.batch` around transformers."""

import asyncio
import base64
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from ray import serve
from starlette.requests import Request
from transformers import AutoImageProcessor, ViTModel

from seesay.backends.local_ray import keep_replica_on_loopback
from seesay.cluster import is_private, place
from seesay.dialog import Dialog, Prompt, Turn
from seesay_serving.server import usable_address

Body = dict[str, Any]


class Peer(ABC):
    def __init__(self, threads: int, *arguments: Any) -> None:
        if is_private():
            keep_replica_on_loopback()
        torch.set_num_threads(threads)
        # One thread does all of PyTorch's work: a second OpenMP team would slow the first.
        self.thread = ThreadPoolExecutor(1)
        with ThreadPoolExecutor(1) as passing:
            passing.submit(self.load, *arguments).result()

    @abstractmethod
    def load(self, model: Any, other: Any, /) -> None: ...

    @abstractmethod
    def answer_all(self, bodies: list[Body]) -> list[str]: ...

    async def __call__(self, request: Request) -> Body:
        return await self.answer(await request.json())

    # As large as seesay's batch, and patient enough to gather clients that were answered together.
    @serve.batch(max_batch_size=16, batch_wait_timeout_s=0.05)
    async def answer(self, bodies: list[Body]) -> list[Body]:
        answers = await asyncio.wrap_future(self.thread.submit(self.answer_all, bodies))
        return [{"answer": answer} for answer in answers]


class CrossModPeer(Peer):
    def load(self, stock_file: Path, vit_folder: Path) -> None:
        self.stock = torch.load(stock_file, weights_only=False)  # this run has just written it
        self.processor = AutoImageProcessor.from_pretrained(vit_folder)
        self.vit = ViTModel.from_pretrained(vit_folder).to(self.stock.device)

    @torch.inference_mode()
    def answer_all(self, bodies: list[Body]) -> list[str]:
        images = [Image.open(io.BytesIO(base64.b64decode(body["image"]))) for body in bodies]
        pixels = self.processor(images, return_tensors="pt").to(self.stock.device)
        patches = self.vit(**pixels).last_hidden_state[:, 1:].half().cpu().numpy()
        dialogs = [dialog_of(body, patches=own) for body, own in zip(bodies, patches, strict=True)]
        batch = self.stock.collate([Prompt(dialog, len(dialog.turns) - 1) for dialog in dialogs])
        lengths = [body["max_tokens"] for body in bodies]
        inputs = self.stock.t5_inputs(batch.to(self.stock.device))
        written = self.stock.t5.generate(**inputs, max_new_tokens=max(lengths)).tolist()
        decode = self.stock.vocabulary.decode
        return [decode(row[1 : 1 + n]) for row, n in zip(written, lengths, strict=True)]


def dialog_of(body: Body, **features: Any) -> Dialog:
    turns = *(Turn(**turn) for turn in body["history"]), Turn(body["question"])
    return Dialog("", turns, caption=body["caption"], features=features)


@contextmanager
def peer_serving(peer: type[Peer], *arguments: Any) -> Iterator[str]:
    """On the Ray that is connected. Gives the address."""
    host, port = usable_address("127.0.0.1", 0)
    placement = place(workers=1)
    resources = {"num_cpus": 0, "num_gpus": int(placement.on_gpus)}
    deployment = serve.deployment(peer, max_ongoing_requests=128, ray_actor_options=resources)
    try:
        serve.start("HeadOnly", {"host": host, "port": port})
        serve.run(deployment.bind(placement.threads, *arguments))
        yield f"http://{host}:{port}"
    finally:
        serve.shutdown()
