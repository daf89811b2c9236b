"""Decoding an image file to the upright 8-bit RGB picture that a viewer would show."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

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
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl", ".dcm", ".svs", ".ndpi", ".mrxs", ".scn", ".czi")
IMAGE_SUFFIXES = frozenset(_UNSUPPORTED_SUFFIXES).union(*FORMATS.values())

# The models scale the short side to some 224 pixels before they crop, which would blow a thin strip up to gigabytes.
MAX_ASPECT_RATIO = 200
_PICK_BANDS = "export its red, green and blue in 8 bits, as gdal_translate -b 1 -b 2 -b 3 -ot Byte -scale does"

# Pillow logs that a TIFF has too many bands, and then raises. Without a handler, Python would print that copy too.
logging.getLogger("PIL").addHandler(logging.NullHandler())


def read_image(path: Path, enough: int | None = None) -> Image.Image:
    """Decode the file's first frame. A JPEG may come smaller, with sides of at least `enough` pixels."""
    with open_image(path) as image:
        if enough:
            image.draft(None, (enough, enough))
        is_deep = image.mode.startswith("I") or re.search(";16[LBN]", str(image.tile[:1]))
        ImageOps.exif_transpose(image, in_place=True)
        if image.format == "TIFF" and "A" in image.getbands() and _is_a_picture(image.getchannel("A")):
            raise InputError(f"its last band is marked as transparency, but looks like infrared; {_PICK_BANDS}")
        picture = _on_white(_to_eight_bits(image))
        if is_deep and np.asarray(picture).max() <= 16:
            raise InputError("it uses at most 12 of its 16 bits, so it looks black; stretch it to 8 bits")
        return picture


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Reads the header alone. An `InputError` says why the image cannot be used, or why the block failed."""
    if not path.is_file():
        raise InputError("it is a broken link or not a regular file")
    Image.init()
    try:
        with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise InputError(f"it is a strip of {image.width} x {image.height} pixels; cut it into tiles")
            if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow drops the bands that it has no place for
                bands = image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
                if bands > len(image.getbands()):
                    raise InputError(f"it has {bands} bands; {_PICK_BANDS}")
            yield image
    except UnidentifiedImageError as error:
        if path.suffix.lower() in FORMATS["TIFF"]:
            raise InputError(f"it is multi-band, in floating-point colour or damaged; {_PICK_BANDS}") from error
        raise InputError("it is damaged or in an unknown format; save it as an RGB JPEG or PNG") from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise InputError(f"it has over {limit} megapixels; scale it down or cut it into tiles") from error
    except Exception as error:  # on a damaged file, Pillow's decoders raise errors of many types
        raise InputError(str(error)) from error


def _is_a_picture(alpha: Image.Image) -> bool:
    """GDAL marks any fourth band as alpha. Real transparency is even, or mostly none or full."""
    counts = alpha.histogram()[1:-1]
    return sum(counts) - max(counts) > alpha.width * alpha.height / 4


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
