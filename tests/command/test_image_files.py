import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from sota_fast.encoders.images import read_image
from sota_fast.errors import InputError

WHITE = (255, 255, 255)


@pytest.fixture
def round_trip(tmp_path):
    def save_and_read(image, name, **options):
        image.save(tmp_path / name, **options)
        return read_image(tmp_path / name)

    return save_and_read


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tif"])
def test_a_rotated_photo_is_read_upright(round_trip, name):
    stored = Image.new("RGB", (40, 20), "blue")
    stored.paste("red", (0, 0, 20, 20))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = round_trip(stored, name, exif=exif)
    assert image.size == (20, 40)
    assert image.getpixel((10, 5)) == pytest.approx((255, 0, 0), abs=8)


@pytest.mark.parametrize(
    ("values", "dtype", "name"),
    [
        ([0, 32896, 65535], "<u2", "deep.tif"),
        ([0, 32896, 65535], ">u2", "deep.tif"),
        ([0, 32896, 65535], "<u2", "deep.png"),
        ([0, 32896, 65535], "int32", "deep.tif"),
        ([0, 0.502, 1], "float32", "deep.tif"),
    ],
)
def test_deep_images_are_scaled_not_clipped(round_trip, values, dtype, name):
    image = round_trip(Image.fromarray(np.array([values], dtype)), name)
    assert np.asarray(image).tolist() == [[[0] * 3, [128] * 3, [255] * 3]]


@pytest.mark.parametrize("value", [-0.5, 3000, np.nan])
def test_floats_of_unknown_range_are_refused(round_trip, value):
    with pytest.raises(InputError, match="scale it to 8 bits"):
        round_trip(Image.fromarray(np.array([[0, value]], "float32")), "heights.tif")


@pytest.mark.parametrize(
    ("mode", "stored", "name", "options", "visible"),
    [
        ("CMYK", (0, 255, 255, 0), "a.jpg", {}, (255, 0, 0)),
        ("CMYK", (255, 0, 0, 0), "a.tif", {}, (0, 255, 255)),
        ("P", (10, 200, 30), "a.png", {}, (10, 200, 30)),
        ("P", (10, 200, 30), "a.png", {"transparency": 0}, WHITE),
        ("P", (10, 200, 30), "a.gif", {"transparency": 0}, WHITE),
        ("L", 90, "a.png", {}, (90, 90, 90)),
        ("1", 1, "a.bmp", {}, WHITE),
        ("LA", (0, 0), "a.png", {}, WHITE),
        ("RGB", (1, 2, 3), "a.png", {"transparency": (1, 2, 3)}, WHITE),
        ("RGBA", (0, 0, 0, 0), "a.webp", {"lossless": True}, WHITE),
        ("RGBA", (255, 0, 0, 128), "a.png", {}, (255, 127, 127)),
    ],
)
def test_every_mode_gives_its_visible_colour_on_white(round_trip, mode, stored, name, options, visible):
    image = round_trip(Image.new(mode, (8, 8), stored), name, **options)
    assert image.mode == "RGB"
    assert image.getpixel((4, 4)) == pytest.approx(visible, abs=2)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((9, 9, 4), "uint8", {"photometric": "rgb", "extrasamples": ["unassalpha"]}),  # as GDAL writes infrared
        ((9, 9, 4), "uint8", {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        ((9, 9, 4), "uint16", {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        ((9, 9, 13), "uint16", {"photometric": "minisblack", "planarconfig": "contig"}),
        ((5, 9, 9), "uint8", {"photometric": "minisblack", "planarconfig": "separate"}),
        ((9, 9, 3), "float32", {"photometric": "rgb"}),
    ],
)
def test_a_multi_band_image_gets_advice(tmp_path, shape, dtype, options):
    values = np.random.default_rng(0).integers(0, 256 if dtype == "uint8" else 60000, shape)
    tifffile.imwrite(tmp_path / "scene.tif", values.astype(dtype), **options)
    with pytest.raises(InputError, match="gdal_translate"):
        read_image(tmp_path / "scene.tif")


def test_a_tiff_with_a_mask_is_read(round_trip):
    image = Image.new("RGBA", (8, 8), "red")
    image.paste((0, 0, 0, 0), (0, 0, 4, 8))
    assert [round_trip(image, "tile.tif").getpixel((x, 0)) for x in (0, 7)] == [WHITE, (255, 0, 0)]


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 3)])
def test_sensor_values_that_would_look_black_are_refused(tmp_path, shape):
    tifffile.imwrite(tmp_path / "dark.tif", np.full(shape, 4095, "uint16"), photometric="rgb" if shape[2:] else None)
    with pytest.raises(InputError, match="stretch it"):
        read_image(tmp_path / "dark.tif")


def test_a_black_image_of_8_bits_is_read(round_trip):
    assert round_trip(Image.new("RGB", (8, 8)), "night.tif").getpixel((0, 0)) == (0, 0, 0)


def test_the_content_decides_the_format(round_trip):
    assert round_trip(Image.new("RGB", (8, 8), "red"), "really-a-png.jpg", format="PNG").getpixel((0, 0)) == (255, 0, 0)


def test_postscript_is_not_run(round_trip):
    with pytest.raises(InputError, match="unknown format"):
        round_trip(Image.new("RGB", (8, 8)), "program.jpg", format="EPS")


def test_a_thin_strip_is_refused(round_trip):
    with pytest.raises(InputError, match="20000 x 1 pixels"):
        round_trip(Image.new("RGB", (20000, 1)), "strip.png")


def test_an_image_with_too_many_pixels_is_refused(round_trip, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="cut it into tiles"):
        round_trip(Image.new("RGB", (20, 20)), "scene.png")
