from itertools import count

import pytest
import torch

from seesay.prepare import prepare
from seesay.shards import ShardSet


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """The folder of a small ViT with random weights."""
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    folder = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ViTModel(ViTConfig(num_hidden_layers=2, patch_size=112, **sizes)).save_pretrained(folder)
    ViTImageProcessor().save_pretrained(folder)
    return folder


@pytest.fixture
def prepared(tmp_path):
    """Prepares into a new folder each time, and opens the first split."""
    folders = (tmp_path / f"out{number}" for number in count())

    def run(task, **settings):
        settings = {key: str(v) if hasattr(v, "parent") else v for key, v in settings.items()}
        return ShardSet(prepare({"task": task, **settings}, next(folders))[0])

    return run
