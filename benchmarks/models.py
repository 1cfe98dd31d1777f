"""The paper's model and its stock twin, on random weights and features."""

from copy import deepcopy
from dataclasses import replace

import torch
from transformers import T5Config, T5ForConditionalGeneration

from benchmarks.harness import Options
from benchmarks.stock import Stock
from benchmarks.text import dialogs_and_tokenizer
from seesay.dialog import Dialog, FeatureSpec, Prompt
from seesay.inference.precision import for_inference
from seesay.models.crossmod import CrossMod, CrossModConfig
from seesay.models.t5.pretrained import convert
from seesay.models.t5.vocabulary import Vocabulary

FLAN_T5_BASE = {"d_model": 768, "num_heads": 12, "d_kv": 64, "d_ff": 2048, "num_layers": 12}
TINY_T5 = {"d_model": 32, "num_heads": 2, "d_kv": 16, "d_ff": 48, "num_layers": 2}
TINY_BLOCKS = CrossModConfig(queries=3, width=32, heads=2, feed_forward=48, groups=2)


def twins(
    options: Options, dialog_count: int, option_count: int = 100
) -> tuple[CrossMod, Stock, list[Dialog]]:
    """In eval mode."""
    dialogs, tokenizer = dialogs_and_tokenizer(options, dialog_count, option_count)
    grid, width = ((2, 3), 16) if options.tiny else ((14, 14), 768)
    pictures = torch.randn(len(dialogs), grid[0] * grid[1], width).half().numpy()
    dialogs = [replace(d, features={"patches": p}) for d, p in zip(dialogs, pictures, strict=True)]

    config = TINY_BLOCKS if options.tiny else CrossModConfig()
    vocabulary, spec = Vocabulary.adapt(tokenizer), FeatureSpec(width, grid, {})
    with options.device:
        t5 = random_t5(TINY_T5 if options.tiny else FLAN_T5_BASE)
        ours = CrossMod(config, convert(t5, config.dropout), vocabulary, spec)
    stock = Stock(ours, t5).to(options.device, options.dtype).eval()
    return ours.to(options.device, options.dtype).eval(), stock, dialogs


def in_each_precision(model: CrossMod, options: Options) -> dict[str, CrossMod]:
    """Ready to answer. The first is `model` itself."""
    first, *others = options.precisions
    models = {first: model} | {name: deepcopy(model) for name in others}
    for name, each in models.items():
        for_inference(each, name)
    return models


def random_t5(sizes: dict[str, int]) -> T5ForConditionalGeneration:
    settings = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    config = T5Config.from_dict(
        {"vocab_size": 32128, "decoder_start_token_id": 0} | sizes | settings
    )
    t5 = T5ForConditionalGeneration(config)
    # Built from a config, the head is tied to the embedding whatever the config says.
    t5.lm_head.weight = torch.nn.Parameter(torch.randn_like(t5.shared.weight) / config.d_model**0.5)
    return t5


def every_turn(dialogs: list[Dialog]) -> list[Prompt]:
    return [Prompt(dialog, n) for dialog in dialogs for n in range(len(dialog.turns))]
