"""A vision-language model as transformers' documentation runs it: one whole chat, from pixels."""

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

ONE_TILE = {"idefics3": {"do_image_splitting": False}, "internvl": {"crop_to_patches": False}}


def picture(seed, size=(50, 40)):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(pixels).resize(size)


def say(role, text, *pictures):
    parts = [{"type": "image", "image": each} for each in pictures]
    return {"role": role, "content": [*parts, {"type": "text", "text": text}]}


class Oracle:
    def __init__(self, base, model=None, **tiling):
        self.processor = AutoProcessor.from_pretrained(base)
        self.model = model or AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
        self.tiling = tiling or ONE_TILE[self.model.config.model_type]

    def inputs(self, chat):
        asks = chat[-1]["role"] == "user"
        text = self.processor.apply_chat_template(chat, add_generation_prompt=asks)
        images = [part["image"] for m in chat for part in m["content"] if part["type"] == "image"]
        return self.processor(
            text=text.removesuffix("" if asks else "\n"),
            images=images or None,
            return_tensors="pt",
            **self.tiling,
        )

    def log_likelihood(self, chat, answer):
        start = self.inputs(chat)["input_ids"].shape[1]
        whole = self.inputs([*chat, say("assistant", answer)])
        logits = self.model(**whole).logits[0, start - 1 : -1]
        return logits.log_softmax(-1).gather(1, whole["input_ids"][0, start:, None]).sum()

    @torch.no_grad()
    def scores(self, chat, options):
        return [float(self.log_likelihood(chat, option)) for option in options]

    def answer(self, chat, max_tokens, **settings):
        inputs = self.inputs(chat)
        (tokens,) = self.model.generate(**inputs, max_new_tokens=max_tokens, **settings)
        text = self.processor.decode(tokens[inputs["input_ids"].shape[1] :], True)
        return text.rstrip("\ufffd").strip()
