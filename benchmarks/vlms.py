"""The pretrained model of the benchmarks with dialogs for it, and tiny ones with random weights."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.harness import Options
from benchmarks.text import dialogs_and_tokenizer
from seesay.dialog import Dialog, Turn
from seesay.families import DEFAULT_BASE

TINY_TEXT = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,  # so that its answers depend on all that it is given
}
TINY_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TINY_VISION |= {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
SAMPLE = "User: what color is it? Assistant: it is red, green or blue. yes no there are two"


def base_model(options: Options, scratch: Path) -> str:
    return str(tiny_smolvlm(scratch / "base")) if options.tiny else DEFAULT_BASE


def dialogs_for(base: str, options: Options, count: int, option_count: int = 1) -> list[Dialog]:
    """Drawn words become words that are one token of `base`, so that lengths stay VisDial's."""
    dialogs, _ = dialogs_and_tokenizer(options, count, option_count)
    if options.dialogs:
        return dialogs
    vocabulary: dict[str, int] = transformers.AutoTokenizer.from_pretrained(base).get_vocab()
    words = [
        w[1:]
        for w in sorted(vocabulary, key=vocabulary.__getitem__)
        if re.fullmatch("Ġ[a-z]{2,}", w)
    ]

    def said(text: str | None) -> str:
        return " ".join(words[int(word[1:]) % len(words)] for word in (text or "").split())

    def turn(t: Turn) -> Turn:
        return Turn(said(t.question), said(t.answer), tuple(map(said, t.options)))

    return [replace(d, caption=said(d.caption), turns=tuple(map(turn, d.turns))) for d in dialogs]


def messages(dialog: Dialog) -> list[dict[str, Any]]:
    """As a chat for transformers, with one picture. A turn with no answer ends it."""
    chat = []
    for number, turn in enumerate(dialog.turns):
        caption = f"{dialog.caption}\n" if dialog.caption and not number else ""
        parts = [*[{"type": "image"}] * (not number), _text(caption + turn.question)]
        chat.append({"role": "user", "content": parts})
        if turn.answer is not None:
            chat.append({"role": "assistant", "content": [_text(turn.answer)]})
    return chat


def tiny_smolvlm(folder: Path) -> Path:
    corners = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
    tokenizer = _tokenizer(["<|im_start|>", *marks, *corners])
    template = _template(
        "{{ m.role | capitalize }}: ", "<image>", "<end_of_utterance>", "Assistant:"
    )
    pictures = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 128}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(pictures, tokenizer, 4, f"<|im_start|>{template}")
    config = {"scale_factor": 2, "pad_token_id": 0}
    return _saved(folder, processor, "idefics3", "llama", config, "<end_of_utterance>")


def tiny_internvl(folder: Path) -> Path:
    named = {"start_image_token": "<img>", "end_image_token": "</img>"}
    named |= {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
    tokenizer = _tokenizer(["<|im_start|>", "<|im_end|>", *named.values()], named)
    opening = "<|im_start|>{{ m.role + '\\n' }}"
    template = _template(opening, "<IMG_CONTEXT>\\n", "<|im_end|>", "<|im_start|>assistant\\n")
    pictures = transformers.GotOcr2ImageProcessor(size={"height": 32, "width": 32})
    videos = transformers.InternVLVideoProcessor()
    processor = transformers.InternVLProcessor(pictures, tokenizer, videos, 4, template)
    return _saved(folder, processor, "internvl", "qwen3", {"image_seq_length": 4}, "<|im_end|>")


def _saved(
    folder: Path, processor: Any, family: str, language: str, settings: dict[str, Any], end: str
) -> Path:
    token = processor.tokenizer.convert_tokens_to_ids
    text = TINY_TEXT | {
        "model_type": language,
        "vocab_size": len(processor.tokenizer),
        "head_dim": 8,
    }
    parts = {"text_config": text, "vision_config": dict(TINY_VISION), "tie_word_embeddings": False}
    image_token = token(processor.image_token)
    config = transformers.AutoConfig.for_model(
        family, image_token_id=image_token, **parts, **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and ("connector" in name or "projector" in name or "head" in name):
            torch.nn.init.normal_(weight, std=0.2)
    model.generation_config.update(eos_token_id=token(end), pad_token_id=0)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _tokenizer(special: list[str], named: dict[str, str] | None = None) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", *special], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([SAMPLE], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<pad>", extra_special_tokens=named
    )


def _template(opening: str, picture: str, closing: str, to_answer: str) -> str:
    parts = f"{{% for p in m.content %}}{{{{ p.text if p.text else '{picture}' }}}}{{% endfor %}}"
    chat = f"{{% for m in messages %}}{opening}{parts}{{{{ '{closing}\\n' }}}}{{% endfor %}}"
    return f"{chat}{{{{ '{to_answer}' if add_generation_prompt else '' }}}}"


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
