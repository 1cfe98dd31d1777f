"""SmolVLM on stock transformers, as an expert would run it: with a cache of the tower's output."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.stock import PAD, padded
from benchmarks.vlms import messages
from seesay.dialog import Dialog

END = "<end_of_utterance>"
LENGTH_GROUPS = 4  # of a turn's options


class StockVlm(nn.Module):
    def __init__(self, base: str, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.processor: Any = AutoProcessor.from_pretrained(base, do_image_splitting=False)
        self.whole: Any = AutoModelForImageTextToText.from_pretrained(base, dtype=dtype).to(device)
        self.device, self.tokenizer = device, self.processor.tokenizer
        self.end, self.image = self.tokenizer.convert_tokens_to_ids([END, "<image>"])
        frame = self.processor(text="<image>", images=Image.new("RGB", (8, 8)))["input_ids"][0]
        self.frame = self.tokenizer.decode(frame)

    @torch.no_grad()
    def features(self, images: Sequence[Image.Image]) -> list[Tensor]:
        pixels = self.processor.image_processor([[i] for i in images], return_tensors="pt")
        found = self.whole.get_image_features(pixels["pixel_values"].to(self.device))
        return list(found.pooler_output)

    def tokens(self, dialog: Dialog) -> list[int]:
        asks = dialog.turns[-1].answer is None
        text = self.processor.apply_chat_template(messages(dialog), add_generation_prompt=asks)
        return self.tokenizer.encode(text.replace("<image>", self.frame).removesuffix("\n"))

    def answer_tokens(self, answer: str | None) -> list[int]:
        return self.tokenizer.encode(f" {answer}{END}")

    def embed(self, tokens: Tensor, features: Sequence[Tensor]) -> Tensor:
        embedded = self.whole.get_input_embeddings()(tokens.clamp(min=0))
        return embedded.masked_scatter((tokens == self.image)[..., None], torch.cat(list(features)))

    def labels(self, dialog: Dialog, tokens: list[int]) -> list[int]:
        """Those of the answers. Every second message is one."""
        labels, ends = [PAD] * len(tokens), [n + 1 for n, t in enumerate(tokens) if t == self.end]
        for turn, end in zip(dialog.turns, ends[1::2], strict=True):
            start = end - len(self.answer_tokens(turn.answer))
            labels[start:end] = tokens[start:end]
        return labels

    def forward(self, tokens: Tensor, labels: Tensor, features: Sequence[Tensor]) -> Tensor:
        """Padded on the right, it needs no mask. Only the answers get logits."""
        embedded, language = self.embed(tokens, features), self.whole.model.text_model
        hidden = language(inputs_embeds=embedded, use_cache=False).last_hidden_state
        taught = labels[:, 1:] != PAD
        logits = self.whole.lm_head(hidden[:, :-1][taught])
        return F.cross_entropy(logits.float(), labels[:, 1:][taught])

    @torch.inference_mode()
    def generate(
        self, dialogs: Sequence[Dialog], features: Sequence[Tensor], lengths: Sequence[int]
    ) -> list[str]:
        tokens = padded(list(map(self.tokens, dialogs)), "left").to(self.device)
        limits = torch.tensor(lengths, device=self.device)
        written = self.whole.generate(
            inputs_embeds=self.embed(tokens, features),
            attention_mask=tokens != PAD,
            max_new_tokens=max(lengths),
            stopping_criteria=[lambda ids, scores, **_: limits <= ids.shape[1]],
        )
        rows = [row[:length] for row, length in zip(written.tolist(), lengths, strict=True)]
        texts = self.tokenizer.batch_decode(rows, skip_special_tokens=True)
        return [text.rstrip("\ufffd").strip() for text in texts]

    @torch.inference_mode()
    def score(self, dialog: Dialog, features: Tensor, options: Sequence[str]) -> list[float]:
        """The prompt is read once, and options of like length go on from its keys and values."""
        language, head = self.whole.model.text_model, self.whole.lm_head
        prompt = torch.tensor([self.tokens(dialog)], device=self.device)
        read = language(inputs_embeds=self.embed(prompt, [features]), use_cache=True)
        first = head(read.last_hidden_state[0, -1]).float().log_softmax(-1)
        answers, scores = list(map(self.answer_tokens, options)), torch.zeros(len(options))
        by_length = torch.tensor(list(map(len, answers))).argsort()
        for group in by_length.chunk(LENGTH_GROUPS):
            tokens = padded([answers[n] for n in group]).to(self.device)
            (cache := deepcopy(read.cache)).batch_repeat_interleave(len(group))
            hidden = language(input_ids=tokens[:, :-1].clamp(min=0), cache=cache).last_hidden_state
            real, losses = tokens[:, 1:] != PAD, torch.zeros(hidden.shape[:2], device=self.device)
            logits = head(hidden[real]).float()
            losses[real] = F.cross_entropy(logits, tokens[:, 1:][real], reduction="none")
            scores[group] = (first[tokens[:, 0]] - losses.sum(1)).cpu()
        return scores.tolist()
