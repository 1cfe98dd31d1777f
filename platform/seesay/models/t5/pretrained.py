"""Takes Flan-T5's weights over from transformers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from seesay.errors import SeesayError
from seesay.models.t5.model import T5, T5Shape


def download(name: str, revision: str = "main") -> tuple[Any, Tokenizer]:
    """transformers' model and tokenizer, from the model hub or a folder."""
    from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        config, _ = T5Config.get_config_dict(name, revision=revision)
        if (config.get("model_type"), config.get("feed_forward_proj")) != ("t5", "gated-gelu"):
            raise SeesayError(f"{name} is not a Flan-T5 model, such as google/flan-t5-base")
        model = T5ForConditionalGeneration.from_pretrained(
            name, revision=revision, dtype=torch.float32
        )
        return model, AutoTokenizer.from_pretrained(name, revision=revision).backend_tokenizer
    except OSError as error:
        raise SeesayError(f"cannot load {name}: {str(error).splitlines()[0]}") from error


def shape_of(config: Any) -> T5Shape:
    return T5Shape(
        vocabulary=config.vocab_size,
        width=config.d_model,
        heads=config.num_heads,
        head_size=config.d_kv,
        feed_forward=config.d_ff,
        encoder_layers=config.num_layers,
        decoder_layers=config.num_decoder_layers,
        buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        norm_epsilon=config.layer_norm_epsilon,
    )


def convert(source: Any, dropout: float = 0.0, min_vocabulary: int = 0) -> T5:
    """A `T5ForConditionalGeneration` as a `T5`. Tokens that it lacks start out like rare ones."""
    shape = shape_of(source.config)
    weights = _renamed(source.state_dict(), shape)
    if (missing := min_vocabulary - shape.vocabulary) > 0:
        shape = replace(shape, vocabulary=min_vocabulary)
        for name in ("embedding.weight", "head.weight"):
            mean, std = weights[name].mean(0), weights[name].std(0)
            added = mean + std * torch.randn(missing, shape.width, device=mean.device)
            weights[name] = torch.cat([weights[name], added])
    model = T5(shape, dropout)
    model.load_state_dict(weights)
    return model


def _renamed(theirs: Mapping[str, Tensor], shape: T5Shape) -> dict[str, Tensor]:
    """Projections of one input are joined, so that each is one matmul."""
    names = {"embedding": ["shared"], "head": ["lm_head"]}
    for stack, layers in (("encoder", shape.encoder_layers), ("decoder", shape.decoder_layers)):
        table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        names |= {f"{stack}.bias.table": [table], f"{stack}.norm": [f"{stack}.final_layer_norm"]}
        parts = [("attention", "SelfAttention", {"project": "q k v", "output": "o"})]
        if stack == "decoder":
            linears = {"project": "q", "project_source": "k v", "output": "o"}
            parts.append(("cross_attention", "EncDecAttention", linears))
        parts.append(("feed_forward", "DenseReluDense", {"project": "wi_0 wi_1", "output": "wo"}))
        for layer in range(layers):
            for index, (part, their_part, linears) in enumerate(parts):
                new, old = f"{stack}.layers.{layer}.{part}", f"{stack}.block.{layer}.layer.{index}"
                names[f"{new}_norm"] = [f"{old}.layer_norm"]
                for linear, joined in linears.items():
                    names[f"{new}.{linear}"] = [f"{old}.{their_part}.{n}" for n in joined.split()]
    return {
        f"{name}.weight": torch.cat([theirs[f"{piece}.weight"] for piece in pieces])
        for name, pieces in names.items()
    }
