import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from seesay.errors import SeesayError
from seesay.vision import read_image
from seesay.vision.choice import Choice, open_models
from tests.data.helpers import LFS_POINTER, noise, same_features

pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")

PICTURE = noise(0)
GREY = np.asarray(PICTURE.convert("L"))
# What a camera stores for each EXIF orientation, so that a viewer shows the picture upright.
STORED = {
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def looks_like(source, expected, within=0):
    image = read_image(source)
    assert image.mode == "RGB"
    return np.abs(np.asarray(image, int) - np.asarray(expected, int)).mean() <= within


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_rotated_photo_is_upright_however_often_it_is_read(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED[orientation](np.asarray(PICTURE)))
    options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    data = saved(stored, kind, exif=exif, **options)
    for source in (data, Image.open(io.BytesIO(data)), read_image(data)):
        assert looks_like(source, PICTURE, within=2)


def test_a_phones_heic_is_turned_upright_once():
    seen = np.zeros((64, 96, 3), np.uint8)
    seen[:32, :48], seen[32:, 48:] = (255, 0, 0), (0, 0, 255)
    path = Path(__file__).with_name("turned.heic")
    assert looks_like(path, seen, within=3) and looks_like(path.read_bytes(), seen, within=3)
    with pytest.raises(SeesayError, match="the image"):
        read_image(path.read_bytes()[:-40])


@pytest.mark.parametrize("size", [(70_000, 1), (1, 70_000)])
def test_a_thin_picture_is_refused_by_its_side(size):
    with pytest.raises(SeesayError, match="65,535 a side"):
        read_image(saved(Image.new("1", size), "PNG"))


def test_a_large_jpeg_is_decoded_smaller_and_scales_to_the_same_picture():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(PICTURE.resize((1500, 1000)), "JPEG", exif=exif)
    whole, smaller = read_image(data), read_image(data, for_side=64)
    assert (whole.size, smaller.size) == ((1000, 1500), (250, 375))
    assert looks_like(smaller.resize((64, 64)), whole.resize((64, 64)), within=0.5)
    assert read_image(data, for_side=224).size == whole.size
    with pytest.raises(SeesayError, match="truncated"):
        read_image(data[: len(data) * 9 // 10], for_side=1)


@pytest.mark.parametrize(
    "data",
    [
        saved(PICTURE.convert("CMYK"), "JPEG", quality=98),
        saved(PICTURE.convert("CMYK"), "TIFF"),
        saved(PICTURE.quantize(), "PNG"),
        saved(PICTURE.convert("RGBA"), "WEBP", lossless=True),
        saved(PICTURE, "GIF", save_all=True, append_images=[noise(1)]),
        saved(PICTURE, "PNG", icc_profile=b"broken"),
    ],
    ids=["cmyk jpeg", "cmyk tiff", "palette", "webp", "animation", "broken profile"],
)
def test_every_mode_keeps_its_colours(data):
    assert looks_like(data, PICTURE, within=2)


@pytest.mark.parametrize(
    ("pixels", "kind"),
    [
        (GREY, "PNG"),
        (GREY.astype("<u2") * 257, "PNG"),
        ((GREY.astype("u2") * 257).astype(">u2"), "TIFF"),
        (GREY.astype("i4") * 257, "TIFF"),
        (GREY.astype("f4") / 255, "TIFF"),
    ],
)
def test_deep_grey_is_rescaled_not_clipped(pixels, kind):
    assert looks_like(saved(Image.fromarray(pixels), kind), np.dstack([GREY] * 3))


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"TEMP").replace(b"bXYZ", b"rXYZ").replace(b"TEMP", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert looks_like(saved(PICTURE, "PNG", icc_profile=srgb), PICTURE)
    assert looks_like(saved(PICTURE, "PNG", icc_profile=swapped), np.asarray(PICTURE)[..., ::-1], 1)


def test_hidden_pixels_stay_hidden():
    palette = Image.new("P", (2, 2))
    palette.putpalette([200, 0, 0])
    for data in (
        saved(Image.new("RGBA", (2, 2), (200, 0, 0, 0)), "PNG"),
        saved(Image.new("LA", (2, 2), (9, 0)), "PNG"),
        saved(Image.new("RGB", (2, 2), (1, 2, 3)), "PNG", transparency=(1, 2, 3)),
        saved(palette, "PNG", transparency=0),
        saved(palette, "GIF", transparency=0),
    ):
        assert looks_like(data, [255, 255, 255])
    assert looks_like(Image.new("RGBA", (2, 2), (0, 0, 0, 51)), [204, 204, 204])


def test_the_extractor_sees_the_upright_opaque_picture(tiny_vit):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = Image.fromarray(STORED[6](np.asarray(PICTURE))).convert("RGBA")
    raw = Image.open(io.BytesIO(saved(stored, "PNG", exif=exif)))
    clean, served, sideways = open_models([Choice.parse(f"cls={tiny_vit}")])([PICTURE, raw, stored])
    same_features(served, clean, atol=2e-3)
    assert np.abs(sideways["cls"] - clean["cls"]).max() > 0.02


def claiming(width, height):
    """A small PNG whose header promises that many pixels."""
    data = saved(PICTURE, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (saved(noise(0, (300, 300)), "JPEG")[:-900], "truncated"),
        (claiming(9_500, 9_500), "over 80,000,000 pixels"),
        (claiming(90_000, 90_000), "over 80,000,000 pixels"),
        (LFS_POINTER.encode(), "git lfs pull"),
        (b"", "is not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not a picture"),
        (None, "No such file"),
    ],
    ids=["truncated", "large", "huge", "pointer", "empty", "postscript", "missing"],
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "cat.jpg").write_bytes(data)
    with pytest.raises(SeesayError, match=rf"cat\.jpg .*{cause}"):
        read_image(tmp_path / "cat.jpg")


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), st.integers(0, 999), st.integers(0, 255))
def test_a_damaged_file_gives_a_picture_or_our_error(kind, position, byte):
    data = bytearray(saved(PICTURE, kind))
    data[position % len(data)] = byte
    try:
        assert read_image(bytes(data)).mode == "RGB"
    except SeesayError as error:
        assert str(error).startswith("the image ")
