"""The pretrained models that have short names."""

from collections.abc import Collection
from dataclasses import dataclass

from sota_fast.errors import InputError


@dataclass(frozen=True)
class OpenClipModel:
    """A vision-language model (VLM), as open_clip names it."""

    name: str
    architecture: str
    weights: str
    # Left to guess a tokenizer's type, transformers asks for a config.json that open_clip's repositories lack.
    # That fails on mirrors of the Hub.
    tokenizer_type: str | None = None


@dataclass(frozen=True)
class TransformersModel:
    """A vision-only foundation model (VFM), as the Hugging Face Hub names it."""

    name: str
    repository: str


# OpenAI trained with QuickGELU. Its weights also load into the plain architectures, and give worse features there.
VLMS = {
    model.name: model
    for model in (
        OpenClipModel("clip-vit-b16", "ViT-B-16-quickgelu", "openai"),
        OpenClipModel("clip-vit-b32", "ViT-B-32-quickgelu", "openai"),
        OpenClipModel("clip-rn50", "RN50-quickgelu", "openai"),
        OpenClipModel("siglip-vit-b16", "ViT-B-16-SigLIP", "webli", tokenizer_type="t5"),
    )
}
VFMS = {
    model.name: model
    for model in (
        TransformersModel("dinov2-small", "facebook/dinov2-small"),
        TransformersModel("dinov2-base", "facebook/dinov2-base"),
        TransformersModel("dinov2-large", "facebook/dinov2-large"),
    )
}
DEFAULT_VLM = "clip-vit-b16"
DEFAULT_VFM = "dinov2-small"


def find_vlm(name: str) -> OpenClipModel:
    return VLMS[_known(name, "--vlm", VLMS)]


def find_vfm(name: str) -> TransformersModel:
    return VFMS[_known(name, "--vfm", VFMS)]


def _known(name: str, option: str, names: Collection[str]) -> str:
    if name not in names:
        raise InputError(
            f"{option}: unknown model {name!r}. --vlm takes {', '.join(VLMS)}; --vfm takes {', '.join(VFMS)}."
        )
    return name
