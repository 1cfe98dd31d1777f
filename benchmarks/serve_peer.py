"""The endpoint as one would first write it: `@serve.batch` around transformers."""

import asyncio
import base64
import io
from collections.abc import Iterator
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


@serve.deployment(max_ongoing_requests=128)
class Batched:
    def __init__(self, stock_file: Path, vit_folder: Path, threads: int) -> None:
        if is_private():
            keep_replica_on_loopback()
        torch.set_num_threads(threads)
        self.stock = torch.load(stock_file, weights_only=False)  # this run has just written it
        self.processor = AutoImageProcessor.from_pretrained(vit_folder)
        self.vit = ViTModel.from_pretrained(vit_folder).to(self.stock.device)

    async def __call__(self, request: Request) -> Body:
        return await self.answer(await request.json())

    # As large as seesay's batch, and patient enough to gather clients that were answered together.
    @serve.batch(max_batch_size=16, batch_wait_timeout_s=0.05)
    async def answer(self, bodies: list[Body]) -> list[Body]:
        return await asyncio.to_thread(self._answer, bodies)

    @torch.inference_mode()
    def _answer(self, bodies: list[Body]) -> list[Body]:
        images = [Image.open(io.BytesIO(base64.b64decode(body["image"]))) for body in bodies]
        pixels = self.processor(images, return_tensors="pt").to(self.stock.device)
        patches = self.vit(**pixels).last_hidden_state[:, 1:].half().cpu().numpy()
        batch = self.stock.collate(list(map(_prompt, bodies, patches)))
        lengths = [body["max_tokens"] for body in bodies]
        inputs = self.stock.t5_inputs(batch.to(self.stock.device))
        written = self.stock.t5.generate(**inputs, max_new_tokens=max(lengths)).tolist()
        decode = self.stock.vocabulary.decode
        return [{"answer": decode(row[1 : 1 + n])} for row, n in zip(written, lengths, strict=True)]


def _prompt(body: Body, patches: Any) -> Prompt:
    turns = *(Turn(**turn) for turn in body["history"]), Turn(body["question"])
    dialog = Dialog("", turns, caption=body["caption"], features={"patches": patches})
    return Prompt(dialog, len(turns) - 1)


@contextmanager
def peer_serving(stock_file: Path, vit_folder: Path) -> Iterator[str]:
    """On the Ray that is connected. Gives the address."""
    host, port = usable_address("127.0.0.1", 0)
    placement = place(workers=1)
    resources = {"num_cpus": 0, "num_gpus": int(placement.on_gpus)}
    deployment = Batched.options(ray_actor_options=resources)  # type: ignore[attr-defined]
    try:
        serve.start("HeadOnly", {"host": host, "port": port})
        serve.run(deployment.bind(stock_file, vit_folder, placement.threads))
        yield f"http://{host}:{port}"
    finally:
        serve.shutdown()
