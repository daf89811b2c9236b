"""Pretrained models from open_clip and transformers, each with its own preprocessing. Neither unpickles code."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import open_clip
import torch
import transformers
from PIL import Image
from torch import Tensor

from sota_fast.encoders.catalog import OpenClipModel, TransformersModel
from sota_fast.encoders.protocols import ImageEncoder

# open_clip logs a failure and then raises it. Without a handler, Python would print that first copy too.
logging.getLogger("open_clip").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class OpenClipEncoder:
    """CLIP or SigLIP. SigLIP's logit bias is left out: it is the same for every class, so a softmax cancels it."""

    network: Any
    transform: Callable[[Image.Image], Tensor]
    tokenizer: Callable[[list[str]], Tensor]

    @property
    def logit_scale(self) -> float:
        return self.network.logit_scale.exp().item()

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.transform(image)

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.network.encode_image(pixels)

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        return self.network.encode_text(self.tokenizer(list(texts)).to(self.network.logit_scale.device))


@dataclass(frozen=True)
class TransformersEncoder:
    """A vision transformer's pooled output: for DINOv2, the class token of a 224-pixel crop."""

    network: Any
    processor: Any

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.processor(image, return_tensors="pt").pixel_values[0]

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.network(pixel_values=pixels).pooler_output


def load_vlm(model: OpenClipModel, device: torch.device, progress: bool = False) -> OpenClipEncoder:
    with _loading(model.name, progress):
        network, transform = open_clip.create_model_from_pretrained(
            model.architecture, model.weights, weights_only=True
        )
        options = {"tokenizer_type": model.tokenizer_type} if model.tokenizer_type else {}
        tokenizer = open_clip.get_tokenizer(model.architecture, **options)
    return OpenClipEncoder(network.to(device).eval(), transform, tokenizer)


def load_vfm(model: TransformersModel, device: torch.device, progress: bool = False) -> ImageEncoder:
    with _loading(model.name, progress):
        processor = transformers.AutoImageProcessor.from_pretrained(model.repository, trust_remote_code=False)
        network = transformers.AutoModel.from_pretrained(
            model.repository, use_safetensors=True, trust_remote_code=False
        )
    return TransformersEncoder(network.to(device).eval(), processor)


@contextmanager
def _loading(name: str, progress: bool) -> Iterator[None]:
    """Hide the libraries' progress bars unless they are wanted, and turn a failure into advice."""
    hide_bars = not progress and transformers.logging.is_progress_bar_enabled()
    if hide_bars:
        transformers.logging.disable_progress_bar()  # the Hub's download bars too
    try:
        yield
    except Exception as error:  # the libraries wrap network, disk and file errors in types of their own
        cause = str(error).strip().partition("\n")[0]
        raise OSError(
            f"cannot load the model {name}. Its first use downloads it from huggingface.co: check the connection and "
            "the free disk space, or copy a Hugging Face cache that holds it and point HF_HOME at the copy. "
            f"The cause: {cause}"
        ) from error
    finally:
        if hide_bars:
            transformers.logging.enable_progress_bar()
