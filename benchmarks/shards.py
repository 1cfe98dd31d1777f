"""From shards to ready batches, and from photos to features."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, PreTrainedTokenizerFast

from benchmarks.harness import Options, Result, compare, measure
from benchmarks.models import TINY_BLOCKS, TINY_T5, every_turn, random_t5
from benchmarks.text import dialogs_and_tokenizer
from seesay.dialog import Dialog, FeatureSpec
from seesay.models.crossmod import CrossMod
from seesay.models.t5.pretrained import convert
from seesay.models.t5.vocabulary import Vocabulary
from seesay.shards import ShardSet, ShardWriter
from seesay.shards.format import Manifest
from seesay.storage import Folder
from seesay.vision.choice import DEFAULT_MODELS, Choice, open_models
from seesay.vision.parallel import extract_all

BATCH_DIALOGS = 32
GRID, WIDTH = (14, 14), 768
PHOTOS = {"cpu": 16, "cuda": 1024}
PEER_BATCH_PHOTOS = {"cpu": 16, "cuda": 128}


def run(options: Options) -> Iterator[Result]:
    for case, benchmark in [("stream", _stream), ("extract", _extract)]:
        if case.startswith(options.cases):
            with TemporaryDirectory() as folder:
                yield from benchmark(options, Path(folder))


def _stream(options: Options, folder: Path) -> Iterator[Result]:
    """One shuffled epoch of VisDial-like dialogs with ViT patches, from the page cache."""
    dialogs, tokenizer = dialogs_and_tokenizer(options, 4 if options.tiny else 512)
    shards = _write(dialogs, folder)
    tars = sorted(map(str, folder.glob("*.tar")))
    stock_tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    config = replace(TINY_BLOCKS, queries=32)  # the only size that collating depends on
    spec = shards.features["patches"]
    model = CrossMod(config, convert(random_t5(TINY_T5)), Vocabulary.adapt(tokenizer), spec)

    def epoch() -> Iterator[list[Dialog]]:
        steps = range(shards.batches_per_epoch(BATCH_DIALOGS))
        return (shards.batch(step, BATCH_DIALOGS, seed=0) for step in steps)

    def stock_epoch() -> Any:
        return webdataset.WebDataset(tars, shardshuffle=len(tars)).shuffle(1000).decode()

    def tokenize(sample: dict[str, Any]) -> tuple[np.ndarray, list[Any], list[Any]]:
        history, prompts, answers = sample["json"]["caption"], [], []
        for turn in sample["json"]["turns"]:
            prompts.append(f"{history} {turn['question']}")
            answers.append(turn["answer"])
            history = f"{prompts[-1]} {turn['answer']}"
        tokens = stock_tokenizer(prompts + answers).input_ids
        return sample["patches.npy"], tokens[: len(prompts)], tokens[len(prompts) :]

    def pad(samples: list[Any]) -> list[torch.Tensor]:
        patches, *texts = zip(*samples, strict=True)
        rows = [[torch.tensor(ids) for dialog in text for ids in dialog] for text in texts]
        padded = [torch.nn.utils.rnn.pad_sequence(ids, batch_first=True) for ids in rows]
        return [torch.from_numpy(np.stack(patches)), *padded]

    cases = {
        "stream, read and decode": (epoch, stock_epoch),
        "stream, to ready batches": (
            lambda: (model.collate(every_turn(batch)) for batch in epoch()),
            lambda: stock_epoch().map(tokenize).batched(BATCH_DIALOGS, collation_fn=pad),
        ),
    }
    peer_turns = sum(len(sample["json"]["turns"]) for sample in stock_epoch())
    for case, streams in cases.items():
        ours, theirs = (measure(partial(_drain, stream), options) for stream in streams)
        rate, work = len(shards) // ours.seconds, {"turns": (shards.manifest.turns, peer_turns)}
        yield compare(case, "webdataset", ours, theirs, work, dialogs_per_s=rate)


def _write(dialogs: list[Dialog], folder: Path) -> ShardSet:
    pictures = torch.randn(len(dialogs), GRID[0] * GRID[1], WIDTH).half().numpy()
    dialogs = [replace(d, features={"patches": p}) for d, p in zip(dialogs, pictures, strict=True)]
    manifest = Manifest(task="visdial", features={"patches": FeatureSpec(WIDTH, GRID, {})})
    ShardWriter(Folder(folder), manifest).write(dialogs)
    return ShardSet(folder)


def _drain(stream: Callable[[], Iterable[object]]) -> None:
    for _ in stream():
        pass


def _extract(options: Options, folder: Path) -> Iterator[Result]:
    """ViT-base patches in fp32, from JPEG files of COCO's size."""
    names = [f"{n}.jpg" for n in range(1 if options.tiny else PHOTOS[options.device.type])]
    random = np.random.default_rng(0)
    for name in names:
        texture = Image.fromarray(random.integers(0, 256, (120, 160, 3), np.uint8))
        texture.resize((640, 480)).save(folder / name, quality=90)
    extractor = open_models([Choice.parse("patches")])
    processor = AutoImageProcessor.from_pretrained(DEFAULT_MODELS["patches"])
    model = AutoModel.from_pretrained(DEFAULT_MODELS["patches"]).to(options.device)

    @torch.inference_mode()
    def plain_loop() -> Iterator[np.ndarray]:
        size = PEER_BATCH_PHOTOS[options.device.type]
        for start in range(0, len(names), size):
            photos = [Image.open(folder / n).convert("RGB") for n in names[start : start + size]]
            pixels = processor(photos, return_tensors="pt").to(options.device)
            yield model(**pixels).last_hidden_state[:, 1:].half().cpu().numpy()

    streams = (lambda: extract_all(extractor, names, folder.joinpath, ray=False), plain_loop)
    ours, theirs = (measure(partial(_drain, stream), options) for stream in streams)
    speed = round(len(names) / ours.seconds, 1)
    yield compare("extract, ViT-base patches", "transformers", ours, theirs, {}, images_per_s=speed)
