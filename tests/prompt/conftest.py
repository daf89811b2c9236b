import json
from functools import cache
from types import SimpleNamespace

import open_clip
import pytest
import torch
from PIL import Image

from sota_fast.cli import main
from sota_fast.encoders.networks import OpenClipEncoder

SIDE = 16
HUES = {"blue": 240, "green": 120, "orange_red": 10, "violet": 290, "yellow": 60}


@cache
def tokenizer():
    return open_clip.get_tokenizer("ViT-B-32")


def tiny_clip(seed=0, vision=None, text=None):
    vision = {"image_size": SIDE, "patch_size": 8, "layers": 3, "width": 48, "head_width": 16} | (vision or {})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        clip = open_clip.CLIP(24, vision, {"layers": 4, "width": 32, "heads": 2} | (text or {}), quick_gelu=True)
        with torch.no_grad():
            for weights in clip.parameters():  # biases and norms start at 0 and 1, which would hide their misuse
                if weights.ndim == 1:
                    weights += 0.05 * torch.randn_like(weights)
    return clip.eval()


@pytest.fixture
def clip():
    return tiny_clip()


@pytest.fixture
def pixels():
    return torch.randn(4, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def tiny_models(monkeypatch):
    """Each model's name loads a tiny CLIP with weights of its own. Lists the names asked for."""
    names = []

    def load(model, device, progress):
        names.append(model.name)
        clip = tiny_clip(seed=sum(model.name.encode())).to(device)
        return OpenClipEncoder(clip, open_clip.image_transform(SIDE, is_train=False), tokenizer())

    monkeypatch.setattr("sota_fast.prompt.model.load_vlm", load)
    monkeypatch.setattr("sota_fast.encoders.pretrained.load_vlm", load)
    return names


@pytest.fixture
def data(tmp_path):
    """Eight two-tone images in each of five class folders."""
    for name, hue in HUES.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for n in range(8):
            image = Image.new("RGB", (24, 20), f"hsl({hue + n}, 80%, 50%)")
            image.paste(f"hsl({hue}, 60%, {30 + 3 * n}%)", (0, 0, 8, 12))
            image.save(tmp_path / "data" / name / f"{n}.png")
    return tmp_path / "data"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, tiny_models):
    """Runs a command line in a scratch folder; `metrics` is the content of out/metrics.json there, if any."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        code, path = main(line.split()), tmp_path / "out" / "metrics.json"
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, metrics=path.exists() and json.loads(path.read_bytes()))

    return run
