"""Any picture file as the RGB image that a person sees."""

import io
import os
import warnings

import numpy as np
import pi_heif
from PIL import Image, ImageCms, ImageOps

from seesay.errors import SeesayError
from seesay.files import refuse_lfs_pointer, user_path

ImageSource = str | os.PathLike[str] | bytes | Image.Image

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # as in a JPEG. Scaling takes memory by the side, however thin the picture
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
DECODING_THREADS = min(8, os.cpu_count() or 1)  # Pillow decodes without the GIL
OVERSAMPLING = 3  # with so many pixels to spare each way, scaling twice is like scaling once
BACKGROUND = "white"  # behind transparent pixels

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow warns only of sizes that are refused here, and of damaged tags that viewers ignore too.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")


def read_image(source: ImageSource, for_side: int | None = None) -> Image.Image:
    """Decode the whole picture: upright, opaque, 8-bit sRGB.

    If it is to be scaled to `for_side` pixels, a JPEG far above that is decoded at a smaller scale.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, Image.Image):
            return _as_seen(_checked(source))
        file = io.BytesIO(source) if isinstance(source, bytes) else user_path(source).open("rb")
        with file:
            refuse_lfs_pointer(name, file.read(64))
            image = _checked(Image.open(file, formats=FORMATS))
            if for_side:
                image.draft(None, (OVERSAMPLING * for_side,) * 2)
            return _as_seen(image)
    except Image.DecompressionBombError as error:
        raise SeesayError(
            f"{name} has over {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side: scale it down"
        ) from error
    except Image.UnidentifiedImageError as error:
        raise SeesayError(f"{name} is not a picture in {', '.join(FORMATS)} format") from error
    except SeesayError:
        raise
    except Exception as error:  # on a damaged file, Pillow's decoders raise all kinds
        cause = getattr(error, "strerror", None) or error
        raise SeesayError(f"{name} cannot be read: {cause}") from error


def _checked(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise Image.DecompressionBombError
    if not image.width or not image.height:
        raise ValueError("it has no pixels")
    return image


def _as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    profile = image.info.get("icc_profile")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = _to_srgb(image if image.mode in ("RGB", "CMYK", "L") else image.convert("RGB"), profile)
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, BACKGROUND), alpha)
    image.info.clear()  # all of it is applied, and must not be applied twice
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale deep grey, which `convert` would clip to white."""
    pixels = np.nan_to_num(np.asarray(image, np.float32))
    # Only I;16 says what white is. For I and F, take the smallest usual range that holds the data.
    whites = [65535] if image.mode.startswith("I;16") else [1, 255, 65535]
    white = next((white for white in whites if pixels.max() <= white), pixels.max())
    return Image.fromarray((pixels.clip(0) * (255 / white)).round().astype(np.uint8))


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        try:
            embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(embedded):
                srgb = ImageCms.createProfile("sRGB")
                return ImageCms.profileToProfile(image, embedded, srgb, outputMode="RGB") or image
        except (ImageCms.PyCMSError, OSError):
            pass  # viewers, too, ignore a broken profile
    return image if image.mode == "RGB" else image.convert("RGB")
