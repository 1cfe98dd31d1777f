import shutil

import numpy as np
import pytest
import torch

from seesay.errors import SeesayError
from seesay.vision import Extractor, read_image
from seesay.vision.choice import Choice, open_models
from tests.data.helpers import noise, record, write_lines

VIT, DETR = "google/vit-base-patch16-224", "facebook/detr-resnet-50"


def extractor(*choices):
    return open_models([Choice.parse(choice) for choice in choices])


def close(ours, theirs):
    assert ours.dtype == np.float16
    np.testing.assert_allclose(ours, theirs.numpy(force=True), rtol=2e-3, atol=2e-3)


@pytest.fixture
def photo(shared_data):
    return read_image(shared_data / "images/000000000092.jpg")


def test_vit_features_are_those_of_transformers(photo):
    from transformers import AutoModel, ViTImageProcessorPil

    pixels = ViTImageProcessorPil.from_pretrained(VIT)(photo, return_tensors="pt").pixel_values
    expected = AutoModel.from_pretrained(VIT)(pixels, output_hidden_states=True)
    [features] = extractor("patches", "cls")([photo])
    close(features["cls"], expected.last_hidden_state[0, :1])
    close(features["patches"], expected.last_hidden_state[0, 1:])
    close(extractor("patches,layer=2")([photo])[0]["patches"], expected.hidden_states[2][0, 1:])


def test_siglip_features_are_those_of_transformers(photo):
    from transformers import SiglipImageProcessorPil, SiglipVisionModel

    name = "google/siglip-base-patch16-224"
    pixels = SiglipImageProcessorPil.from_pretrained(name)(photo, return_tensors="pt").pixel_values
    expected = SiglipVisionModel.from_pretrained(name)(pixels, output_hidden_states=True)
    pooled = extractor("patches=siglip,cells=7", "cls=siglip")
    [features] = pooled([photo])
    close(features["cls"], expected.pooler_output)
    squares = expected.last_hidden_state.view(7, 2, 7, 2, -1)
    close(features["patches"], squares.mean((1, 3)).flatten(0, 1))
    assert pooled.specs["patches"].grid == (7, 7)
    close(extractor("patches=siglip,layer=2")([photo])[0]["patches"], expected.hidden_states[2][0])


def test_a_grid_and_its_class_token_share_one_pass(tiny_vit):
    both, passes = extractor(f"patches={tiny_vit},cells=1", f"cls={tiny_vit}"), []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: passes.append(m)):
        [features] = both([noise(0)])
    assert sum(type(module).__name__ == "ViTModel" for module in passes) == 1
    assert features["patches"].shape == features["cls"].shape == (1, 16)


def test_regions_are_the_most_confident_detections_in_order(photo):
    from transformers import AutoModelForObjectDetection, DetrImageProcessorPil

    processor = DetrImageProcessorPil.from_pretrained(DETR, size={"height": 320, "width": 320})
    model = AutoModelForObjectDetection.from_pretrained(DETR)
    found = model(**processor(photo, return_tensors="pt"))
    [objects] = processor.post_process_object_detection(found, threshold=0)
    best = objects["scores"].argsort(descending=True)[:36]
    assert model.config.id2label[int(objects["labels"][best[0]])] in ("cake", "fork")
    detector = extractor("regions,size=320")
    close(detector([photo])[0]["regions"], found.last_hidden_state[0, best])
    corners = objects["boxes"][best].clamp(0, 1).numpy(force=True)
    np.testing.assert_allclose(detector.boxes(photo)["regions"], corners, atol=1e-3)


def test_a_cells_box_holds_the_pixels_that_make_its_row(tiny_vit):
    vit, picture = extractor(f"patches={tiny_vit},layer=1", f"cls={tiny_vit},layer=1"), noise(0)
    boxes = vit.boxes(b"never decoded")
    assert boxes["cls"].tolist() == [[0, 0, 1, 1]]
    for row, box in enumerate(boxes["patches"]):
        painted = picture.copy()
        painted.paste("red", tuple(np.rint(box * (2 * picture.size)).astype(int)))
        before, after = (features["patches"] for features in vit([picture, painted]))
        assert np.abs(after - before).sum(1).argmax() == row


def test_a_model_that_reads_only_text_extracts_nothing():
    assert (Extractor({})([noise(0)]), Extractor({}).boxes(noise(0))) == ([{}], {})


def test_a_vgg19_gives_its_last_grid_in_reading_order(tmp_path):
    import timm
    from torchvision.transforms import functional

    narrow_head = {"mlp_ratio": 0.001}
    torch.manual_seed(0)
    model = timm.create_model("vgg19", **narrow_head).eval()
    timm.models.save_for_hf(model, tmp_path, model_args=narrow_head, safe_serialization=True)
    picture, config = noise(0, (64, 64)), model.pretrained_cfg
    pixels = functional.normalize(functional.to_tensor(picture), config["mean"], config["std"])
    grid = model.features(pixels[None])[0]
    vgg = extractor(f"grid={tmp_path},size=64")
    assert (vgg.specs["grid"].width, vgg.specs["grid"].grid) == (512, (2, 2))
    close(vgg([picture])[0]["grid"], torch.stack([grid[:, y, x] for y in (0, 1) for x in (0, 1)]))


def test_changed_weights_are_refused(tmp_path, tiny_vit):
    folder = shutil.copytree(tiny_vit, tmp_path / "vit")
    specs = extractor(f"cls={folder}").specs
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\x80\x3f")
    with pytest.raises(SeesayError, match="weights have changed"):
        Extractor(specs)


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ("patch", "not one of patches, cls, grid, regions"),
        ("cls,sise=3", "unknown field `sise`"),
        ("cls,cells=3", "only patches and grid have cells"),
        ("cls={vit},layer=3", "only 2 layers"),
        ("grid={vit}", "timm's format"),
        ("regions={vit}", "need a DETR"),
        ("cls=./no/such/folder", "cannot be loaded"),
    ],
)
def test_a_wrong_choice_says_why(tiny_vit, choice, cause):
    with pytest.raises(SeesayError, match=cause):
        extractor(choice.format(vit=tiny_vit))


@pytest.mark.system
@pytest.mark.parametrize(
    ("choice", "shape"),
    [
        ("patches", (196, 768)),
        ("cls=facebook/dinov2-small", (1, 384)),
        ("grid=resnet18", (49, 512)),
        ("grid=resnet50", (49, 2048)),
        ("regions", (36, 256)),
    ],
)
def test_all_real_photos_pass_through(shared_data, tmp_path, prepared, choice, shape):
    photos = sorted(shared_data.glob("images/**/*.jpg"))
    path = write_lines(tmp_path / "own.jsonl", [record(photo.name, str(photo)) for photo in photos])
    features = [
        rows
        for d in prepared("jsonl", dialogs=path, features=[choice])
        for rows in d.features.values()
    ]
    assert {rows.shape for rows in features} == {shape}
    assert all(np.isfinite(rows).all() and rows.any() for rows in features)
    assert len({rows.tobytes() for rows in features}) == len(photos) == 63
