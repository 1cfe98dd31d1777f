"""Pictures to features, with the same code when preparing and when serving."""

from seesay.vision.extractor import Extractor
from seesay.vision.image import read_image

__all__ = ["Extractor", "read_image"]
