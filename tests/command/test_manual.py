"""The manual's commands, on stand-ins for its files and models. tests/test_docs.py runs its Python."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import open_clip
import pytest
import torch
import transformers

from sota_fast.encoders.networks import OpenClipEncoder
from sota_fast.labelling.classes import read_classes
from tests.prompt.conftest import SIDE, tiny_clip, tokenizer

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("sota-fast ")]


@pytest.mark.parametrize(
    "page",
    [p for p in (DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))) if commands(p)],
    ids=lambda page: page.stem,
)
def test_a_pages_commands_run_in_order(page, command, make_images, tmp_path, monkeypatch):
    encoder = OpenClipEncoder(tiny_clip(), open_clip.image_transform(SIDE, is_train=False), tokenizer())
    for loader in "encoders.pretrained.load_vlm", "encoders.pretrained.load_vfm", "prompt.model.load_vlm":
        monkeypatch.setattr(f"sota_fast.{loader}", lambda *_: encoder)
    hues = {"forest": 120, "river": 200, "SeaLake": 240, "sand": 50}
    folder = make_images({f"{name}/{n}.png": f"hsl({h + n},80%,50%)" for name, h in hues.items() for n in range(18)})
    for name in "photos", "new-photos", "tiles", "scenes", "sketches", "unlabelled", "eurosat", "whu_rs19":
        shutil.copytree(folder, tmp_path / name)
    (tmp_path / "classes.txt").write_text(blocks(DOCS / "files.md", "text")[0] + "river\n")
    (tmp_path / "corrected.csv").write_text("path,label\nsand/0.png,river\n")
    for line in commands(page):
        run = command("", *line, *(["--epochs", "1"] if line[0] == "tune" else []))
        assert run.code == 0, (line, run.err)


def test_the_table_of_classes(tmp_path):
    (tmp_path / "classes.csv").write_text(blocks(DOCS / "files.md", "csv")[0])
    classes = read_classes(str(tmp_path / "classes.csv"))
    assert (classes.names, classes.proportions) == (["forest", "river", "SeaLake"], [50, 30, 20])
    assert list(classes.prompts) == ["forest", "sea lake"]


class Network(torch.nn.Module):
    """With CONCH's and MUSK's calls. An image is its mean colour, and a text's tokens count its colour words."""

    logit_scale = torch.tensor(3.0)

    def encode_image(self, pixels):
        return pixels.mean((2, 3))

    def encode_text(self, tokens):
        return tokens + 1e-3

    def forward(self, image=None, text_description=None, padding_mask=None):
        return (None, self.encode_text(text_description)) if image is None else (self.encode_image(image), None)


def test_the_encoders_for_conch_and_musk(classify, colour_folder, tmp_path, monkeypatch):
    def count(text):
        return [text.split().count(word) for word in ("red", "green", "blue")]

    conch = SimpleNamespace(
        create_model_from_pretrained=lambda *_: (Network(), open_clip.image_transform(8, is_train=False)),
        get_tokenizer=lambda: count,
        tokenize=lambda tokenizer, texts: torch.tensor(list(map(tokenizer, texts))),
    )
    utils = SimpleNamespace(
        load_model_and_may_interpolate=lambda *_: None,
        xlm_tokenizer=lambda text, tokenizer, max_len: (count(text), [0, 0, 0]),
    )
    monkeypatch.setitem(sys.modules, "conch", SimpleNamespace(open_clip_custom=conch))
    monkeypatch.setitem(
        sys.modules, "musk", SimpleNamespace(utils=utils, modeling=SimpleNamespace(musk_large_patch16_384=Network))
    )
    monkeypatch.setattr(sys.modules[transformers.__name__], "XLMRobertaTokenizer", str)
    (tmp_path / "encoders.py").write_text(blocks(DOCS / "models.md", "py")[0])
    run = classify(colour_folder, "--vlm", "encoders.py:conch", "--vlm", "encoders.py:musk", "--template", "{}")
    assert "100.0% (zero-shot 100.0%)" in run.out, run.err
