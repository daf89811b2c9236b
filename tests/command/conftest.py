import csv
from types import SimpleNamespace

import pytest
import torch
from PIL import Image, ImageColor, ImageStat

from sota_fast.cli import main


class ColourEncoder:
    """Embeds an image as its mean colour, and a prompt as the colours that it names."""

    logit_scale = 20.0

    def __init__(self):
        self.texts = []
        self.batch_sizes = []

    def preprocess(self, image):
        return torch.tensor(ImageStat.Stat(image).mean).reshape(3, 1, 1)

    def encode_images(self, pixels):
        self.batch_sizes.append(len(pixels))
        return pixels.flatten(1) + 1

    def encode_texts(self, texts):
        self.texts.extend(texts)
        return torch.tensor([[text.count(word) + 1e-3 for word in ("red", "green", "blue")] for text in texts])


@pytest.fixture
def encoder():
    return ColourEncoder()


@pytest.fixture
def make_images(tmp_path):
    """Writes {relative path: colour} as plain images, and returns their folder."""

    def make(colours):
        folder = tmp_path / "images"
        for name, colour in colours.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (32, 32), ImageColor.getrgb(colour)).save(folder / name)
        return folder

    return make


@pytest.fixture
def colour_folder(make_images):
    """Four shades in each of the subfolders red, green and blue."""
    hues = {"red": 0, "green": 120, "blue": 240}
    return make_images(
        {f"{name}/{n}.png": f"hsl({hue + 5 * n}, 80%, 50%)" for name, hue in hues.items() for n in range(4)}
    )


@pytest.fixture
def loaded_models(monkeypatch, encoder):
    """Puts the colour encoder in every pretrained model's place, and lists the names asked for."""
    names = []

    def load(model, device, progress):
        names.append(model.name)
        return encoder

    monkeypatch.setattr("sota_fast.encoders.pretrained.load_vlm", load)
    monkeypatch.setattr("sota_fast.encoders.pretrained.load_vfm", load)
    return names


@pytest.fixture
def classify(command):
    return lambda *arguments: command("classify", *arguments)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a line, and further arguments, in a scratch folder; `rows` is the content of labels.csv there, if any."""
    monkeypatch.chdir(tmp_path)

    def run(line, *arguments):
        code = main([*line.split(), *map(str, arguments)])
        rows = None
        if (tmp_path / "labels.csv").exists():
            with (tmp_path / "labels.csv").open(encoding="utf-8", newline="") as file:
                rows = list(csv.DictReader(file))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, rows=rows)

    return run
