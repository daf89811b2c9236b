"""What a model's name stands for: the short names, the other forms, and each domain's choice."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sota_fast.encoders.names import DEFAULT_TEMPLATE
from sota_fast.errors import InputError


@dataclass(frozen=True)
class OpenClipModel:
    """One of open_clip's architectures, with weights."""

    name: str
    architecture: str
    weights: str  # one of open_clip's tags, or a file: on disk, or else in `repository`
    repository: str | None = None
    # Left to guess a tokenizer's type, transformers asks for a config.json that open_clip's repositories lack.
    # That fails on mirrors of the Hub.
    tokenizer_type: str | None = None


@dataclass(frozen=True)
class Repository:
    """Files that open_clip, timm or transformers saved: on the Hugging Face Hub, or in a folder."""

    name: str
    location: str


@dataclass(frozen=True)
class OwnModel:
    """A function of the user's, which takes a device and returns an encoder."""

    name: str
    file: Path
    function: str


Pretrained = OpenClipModel | Repository | OwnModel


class Entry(NamedTuple):
    option: str
    about: str
    model: Pretrained | None  # None if it takes a step of the user's, which `advice` gives
    advice: str = ""


def _clip(name: str, about: str, *source: str, **options: str) -> tuple[str, Entry]:
    return name, Entry("--vlm", about, OpenClipModel(name, *source, **options))


def _hub(name: str, option: str, about: str, repository: str, advice: str = "") -> tuple[str, Entry]:
    return name, Entry(option, about, Repository(name, repository), advice)


def access_advice(repository: str) -> str:
    return f"It is gated: ask for access at https://huggingface.co/{repository}, then log in with `hf auth login`."


_DINOV3 = "facebook/dinov3-vitl16-pretrain-lvd1689m"
_OWN_CODE = " It needs its makers' package and the file encoders.py from docs/models.md; then give encoders.py:"
_SKYCLIP = "Download its ViT-B/32 checkpoint from https://github.com/wangzhecheng/SkyScript; then give ViT-B-32:FILE."

# OpenAI trained with QuickGELU. Its weights also load into the plain architectures, and give worse features there.
SHORT_NAMES = dict(
    [
        _clip("clip-vit-b16", "OpenAI CLIP ViT-B/16", "ViT-B-16-quickgelu", "openai"),
        _clip("clip-vit-b32", "OpenAI CLIP ViT-B/32", "ViT-B-32-quickgelu", "openai"),
        _clip("clip-rn50", "OpenAI CLIP ResNet-50", "RN50-quickgelu", "openai"),
        _clip("siglip-vit-b16", "SigLIP ViT-B/16", "ViT-B-16-SigLIP", "webli", tokenizer_type="t5"),
        _clip(
            "georsclip", "GeoRSCLIP ViT-B/32, remote sensing", "ViT-B-32", "ckpt/RS5M_ViT-B-32.pt", "Zilun/GeoRSCLIP"
        ),
        _clip(
            "remoteclip",
            "RemoteCLIP ViT-B/32, remote sensing",
            "ViT-B-32",
            "RemoteCLIP-ViT-B-32.pt",
            "chendelong/RemoteCLIP",
        ),
        ("skyclip50", Entry("--vlm", "SkyCLIP50 ViT-B/32, remote sensing", None, _SKYCLIP)),
        _hub("plip", "--vlm", "PLIP ViT-B/32, pathology", "vinid/plip"),
        ("conch", Entry("--vlm", "CONCH, pathology", None, f"{access_advice('MahmoodLab/conch')}{_OWN_CODE}conch.")),
        ("musk", Entry("--vlm", "MUSK, pathology", None, f"{access_advice('xiangjx/musk')}{_OWN_CODE}musk.")),
        _hub("dinov2-small", "--vfm", "DINOv2 ViT-S/14", "facebook/dinov2-small"),
        _hub("dinov2-base", "--vfm", "DINOv2 ViT-B/14", "facebook/dinov2-base"),
        _hub("dinov2-large", "--vfm", "DINOv2 ViT-L/14", "facebook/dinov2-large"),
        _hub("dinov2-reg-large", "--vfm", "DINOv2 ViT-L/14 with registers", "facebook/dinov2-with-registers-large"),
        _hub("dinov3-large", "--vfm", "DINOv3 ViT-L/16", _DINOV3, access_advice(_DINOV3)),
    ]
)
DEFAULT_VLM = "clip-vit-b16"
DEFAULT_VFM = "dinov2-small"


class Domain(NamedTuple):
    vlm: str
    vfm: str
    templates: tuple[str, ...]


DEFAULT_DOMAIN = "natural"
DOMAINS = {
    "natural": Domain(DEFAULT_VLM, DEFAULT_VFM, (DEFAULT_TEMPLATE,)),
    "remote-sensing": Domain(
        "georsclip",
        DEFAULT_VFM,
        (
            "a satellite image showing {}.",
            "{}, as seen from a satellite.",
            "an aerial photograph of {}.",
            "a remote sensing scene of {}, from straight above.",
        ),
    ),
    "pathology": Domain(
        "plip",
        DEFAULT_VFM,
        (
            "a tissue section stained with H&E, showing {}.",
            "{}, under the microscope.",
            "a tile from a histology slide with {}.",
            "the histopathology of {}.",
        ),
    ),
}


def find_model(name: str, option: str = "--vlm") -> Pretrained:
    """The result's name finds the same model from any working folder. Nothing is loaded or run."""
    if entry := SHORT_NAMES.get(name):
        if entry.option != option:
            raise InputError(f"{option}: {name} goes with {entry.option}.")
        if entry.model is None:
            raise InputError(f"{option}: {name} cannot be fetched by name. {entry.advice}")
        return entry.model
    if os.path.isdir(name):
        return Repository(os.path.abspath(name), os.path.abspath(name))
    if parts := re.fullmatch(r"(.+\.py):(\w+)", name):
        file = _existing(parts[1], option)
        return OwnModel(f"{file}:{parts[2]}", Path(file), parts[2])
    if parts := re.fullmatch(r"([\w-]+):(.+)", name):
        weights = (
            parts[2]
            if re.fullmatch(r"[\w-]+", parts[2]) and not os.path.isfile(parts[2])
            else _existing(parts[2], option)
        )
        return OpenClipModel(f"{parts[1]}:{weights}", parts[1], weights)
    if os.path.isfile(name):
        raise InputError(f"{option}: {name} is a file. Give its model's folder, or an architecture: ViT-B-32:{name}.")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return Repository(name, name)
    short_names = ", ".join(short for short, entry in SHORT_NAMES.items() if entry.option == option and entry.model)
    raise InputError(
        f"{option}: unknown model {name!r}. {option} takes {short_names}, a name on the Hub such as "
        "timm/resnet50.a1_in1k, or a folder. `sota-fast models` lists all forms."
    )


def local_files(model: Pretrained) -> list[Path]:
    """The user's files that make up the model."""
    if isinstance(model, OwnModel):
        return [model.file]
    if not os.path.isabs(place := model.location if isinstance(model, Repository) else model.weights):
        return []
    suffixes = ".json", ".safetensors", ".bin", ".pt", ".pth"
    return (
        sorted(file for file in Path(place).iterdir() if file.suffix in suffixes)
        if os.path.isdir(place)
        else [Path(place)]
    )


def _existing(file: str, option: str) -> str:
    if not os.path.isfile(os.path.expanduser(file)):  # after a colon, the shell leaves ~ as it is
        raise InputError(f"{option}: there is no file {file}.")
    return os.path.abspath(os.path.expanduser(file))
