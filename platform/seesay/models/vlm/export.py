"""A fine-tuned model, as a folder that transformers or PEFT loads."""

from pathlib import Path

import torch

from seesay import families
from seesay.errors import SeesayError
from seesay.models.vlm.model import Vlm


def export(model: Vlm, folder: Path, adapter: bool = False) -> None:
    """In fp32, since bf16 would round away much of what an adapter adds."""
    lora, name = model.config.lora, families.family_of(model.source).language
    if adapter and not lora:
        raise SeesayError("this model has no adapter, since it was not trained with model.lora")
    whole = families.load_whole(model.source, dtype=torch.float32)
    language, saved = getattr(whole.model, name), whole
    if lora:
        from peft import get_peft_model

        config = lora.for_peft(language, model.config.dropout, within=f"model.{name}.")
        revision = None if model.base.is_folder else model.base.revision
        saved = get_peft_model(whole, config, revision=revision)
        saved.active_peft_config.base_model_name_or_path = model.base.name
    language.load_state_dict(model.language.state_dict())
    whole.lm_head.load_state_dict(model.head.state_dict())
    if adapter:
        saved.save_pretrained(folder, save_embedding_layers=False)
    else:
        (saved.merge_and_unload() if lora else saved).save_pretrained(folder)

    processor, tiling = families.load_processor(model.source, model.config.tiles)
    kind, settings = type(processor.image_processor), processor.image_processor.to_dict()
    processor.image_processor = kind.from_dict(settings | tiling)  # as it was trained
    processor.save_pretrained(folder)
