import pytest
from PIL import Image

import seesay
from seesay.errors import SeesayError
from seesay.models.folder import save_model
from seesay.prepare import prepare
from seesay.shards import ShardSet
from seesay_cli.main import main
from tests.toy_corpus import tiny_raanet


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_bundled_model_answers_with_no_hub(scheme, tmp_path, monkeypatch):
    features = ["grid=resnet18,size=64,layer=1", "patches=facebook/dinov2-small,size=28,layer=1"]
    counts = {"train": 2, "val": 0, "test": 0}
    (data,) = prepare({"task": "mnist-dialog", "grid": 2, **counts, "features": features}, tmp_path)
    plain, bundled = f"{tmp_path}/model", f"{scheme}{tmp_path}/bundled"
    save_model(tiny_raanet(ShardSet(data)), plain)
    asked = Image.radial_gradient("L"), "what is it?", ["red", "one"]
    expected = seesay.load(plain).rank(*asked)
    assert main(["bundle", plain, "--out", bundled]) == 0

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SeesayError, match="cannot be loaded"):
        seesay.load(plain)
    assert seesay.load(bundled).rank(*asked) == expected
