"""Decoding an image file to the upright 8-bit RGB picture that a viewer would show."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sota_fast.errors import InputError

# Pillow's format names. Its other decoders stay off: one of them hands the file to Ghostscript.
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "JPEG2000": (".jp2", ".j2k"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
}
# Images that cannot be decoded are still listed, so that they are reported and not passed over in silence.
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dcm")
IMAGE_SUFFIXES = frozenset(_UNSUPPORTED_SUFFIXES).union(*FORMATS.values())

# The models scale the short side to some 224 pixels before they crop, which would blow a thin strip up to gigabytes.
MAX_ASPECT_RATIO = 200


def read_image(path: Path) -> Image.Image:
    """Decode the file's first frame. An `InputError` says why that is impossible."""
    if not path.is_file():
        raise InputError("it is a broken link or not a regular file")
    Image.init()
    try:
        with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise InputError(f"it is a strip of {image.width} x {image.height} pixels; cut it into tiles")
            ImageOps.exif_transpose(image, in_place=True)
            return _on_white(_to_eight_bits(image))
    except UnidentifiedImageError as error:
        raise InputError("it is damaged, multi-band or in an unknown format; save it as an RGB JPEG or PNG") from error
    except Image.DecompressionBombError as error:
        raise InputError("it has too many pixels; scale it down or cut it into tiles") from error
    except Exception as error:  # on a damaged file, Pillow's decoders raise errors of many types
        raise InputError(str(error)) from error


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey images, which Pillow's own conversion would clip at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    white = 1 if image.mode == "F" else 65535
    values = np.asarray(image, dtype=np.float32)
    if not 0 <= values.min() <= values.max() <= white:
        raise InputError(f"it has values outside 0 to {white}; scale it to 8 bits")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
