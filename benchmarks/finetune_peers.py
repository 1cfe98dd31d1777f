"""The peers of `finetune`, each run as a process of its own. They get seesay's matmuls."""

import json
import math
import random
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import inject_adapter_in_model
from PIL import Image

from benchmarks.stock import padded
from benchmarks.stock_vlm import StockVlm
from benchmarks.vlms import messages
from seesay.dialog import Dialog, Turn
from seesay.linear import use_fast_linear
from seesay.models.lora import Lora

RATE = 1e-3


class Settings(NamedTuple):
    folder: Path
    lora: Lora
    batch_size: int
    epochs: int
    most_steps: int


def cached(stock: StockVlm, dialogs: list[Dialog], settings: Settings) -> list[float]:
    """transformers and PEFT, with each picture's features made once, and batches by length."""
    names = dict.fromkeys(str(dialog.image) for dialog in dialogs)
    features = {name: stock.features([Image.open(settings.folder / name)])[0] for name in names}
    language = stock.requires_grad_(False).whole.model.text_model
    inject_adapter_in_model(settings.lora.for_peft(language, 0.0), language)
    use_fast_linear(stock.train())
    trained = [weight for weight in stock.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, fused=True)

    rows = [(t := stock.tokens(d), stock.labels(d, t), features[str(d.image)]) for d in dialogs]
    rows.sort(key=lambda row: len(row[0]))
    batches = [rows[n : n + settings.batch_size] for n in range(0, len(rows), settings.batch_size)]
    times = []
    for _ in range(settings.epochs):
        for batch in random.sample(batches, len(batches)):
            tokens, labels, shown = zip(*batch, strict=True)
            stock(
                padded(tokens).to(stock.device), padded(labels).to(stock.device), shown
            ).backward()
            float(torch.nn.utils.clip_grad_norm_(trained, 1.0))
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter())
    return times


def trl(stock: StockVlm, dialogs: list[Dialog], settings: Settings) -> list[float]:
    """`SFTTrainer`, without the gradient checkpointing that it has by default."""
    import datasets
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    times = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    chats = [(messages(dialog), str(settings.folder / str(dialog.image))) for dialog in dialogs]
    records = [{"prompt": m[:1], "completion": m[1:], "image": path} for m, path in chats]
    config = SFTConfig(
        str(settings.folder / "trl"),
        per_device_train_batch_size=settings.batch_size,
        max_steps=settings.most_steps,
        learning_rate=RATE,
        gradient_checkpointing=False,
        bf16=stock.whole.dtype == torch.bfloat16,
        use_cpu=stock.device.type == "cpu",
        max_length=None,
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(
        stock.whole,
        config,
        train_dataset=datasets.Dataset.from_list(records).cast_column("image", datasets.Image()),
        processing_class=stock.processor,
        peft_config=settings.lora.for_peft(stock.whole.model.text_model, 0.0, "model.text_model."),
        callbacks=[Clock()],
    )
    use_fast_linear(stock)
    trainer.train()
    return times


def main(peer: str, base: str, folder: str, precision: str, *numbers: str) -> None:
    rank, batch_size, epochs, most_steps = map(int, numbers)
    records = map(json.loads, Path(folder, "train.jsonl").read_text().splitlines())
    dialogs = [Dialog("", tuple(Turn(**turn) for turn in r["turns"]), r["image"]) for r in records]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    stock = StockVlm(base, torch.bfloat16 if precision == "bf16" else torch.float32, device)
    use_fast_linear(stock)
    steps = epochs * math.ceil(len(dialogs) / batch_size)
    settings = Settings(Path(folder), Lora(rank=rank), batch_size, epochs, min(most_steps, steps))
    times = (trl if peer == "trl" else cached)(stock, dialogs, settings)
    fastest_s = min(after - before for before, after in pairwise(times))
    print("\n" + json.dumps({"steps": steps, "steps_run": len(times), "step_s": fastest_s}))


if __name__ == "__main__":
    main(*sys.argv[1:])
