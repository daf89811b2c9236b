"""The networks of open_clip, timm and transformers as encoders, with their own preprocessing. None unpickles code."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Any

import open_clip
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from torch import Tensor

from sota_fast.encoders.catalog import OpenClipModel
from sota_fast.errors import InputError

# open_clip logs a failure and then raises it. Without a handler, Python would print that first copy too.
logging.getLogger("open_clip").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class PlainEncoder:
    """A network that maps pixels to features."""

    network: Any
    transform: Callable[[Image.Image], Tensor]

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.transform(image)

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.network(pixels)


@dataclass(frozen=True)
class OpenClipEncoder(PlainEncoder):
    """CLIP or SigLIP. SigLIP's logit bias is left out: it is the same for every class, so a softmax cancels it."""

    tokenizer: Callable[..., Tensor]

    @property
    def logit_scale(self) -> float:
        return self.network.logit_scale.exp().item()

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.network.encode_image(pixels)

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        clip = self.network
        tokens = self.tokenizer(list(texts)).to(clip.logit_scale.device)
        if not has_causal_text(clip) or clip.output_dict:
            return clip.encode_text(tokens)
        end = int(tokens.argmax(1).max()) + 1  # the padding after it cannot reach any feature
        shortened = {"positional_embedding": clip.positional_embedding[:end], "attn_mask": clip.attn_mask[:end, :end]}
        return torch.func.functional_call(clip, shortened, (None, tokens[:, :end]))[1]


def has_causal_text(clip: Any) -> bool:
    """Whether a text's feature is that of its end token, which sees only what comes before."""
    return isinstance(clip, open_clip.CLIP) and clip.attn_mask is not None and clip.text_pool_type == "argmax"


class TransformersClip(OpenClipEncoder):
    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.network.get_image_features(pixel_values=pixels).pooler_output

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        length = self.network.config.text_config.max_position_embeddings  # SigLIP was trained on padded texts
        tokens: Any = self.tokenizer(
            list(texts), padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        return self.network.get_text_features(**tokens.to(self.network.device)).pooler_output


class TransformersBackbone(PlainEncoder):
    """The pooled output; without one, the class token, or the mean of a feature map."""

    def encode_images(self, pixels: Tensor) -> Tensor:
        outputs = self.network(pixel_values=pixels)
        if (pooled := outputs.get("pooler_output")) is not None:
            return pooled.flatten(1)
        states = outputs.last_hidden_state
        return states[:, 0] if states.ndim == 3 else states.mean((2, 3))


def from_architecture(model: OpenClipModel) -> OpenClipEncoder:
    if model.architecture not in open_clip.list_models():
        raise InputError(f"open_clip has no architecture {model.architecture}. Give one such as ViT-B-32 or ViT-L-14.")
    tags = open_clip.list_pretrained_tags_by_model(model.architecture)
    weights = hf_hub_download(model.repository, model.weights) if model.repository else model.weights
    if os.path.isabs(weights):
        # A bare file does not say how images were prepared. open_clip would take CLIP's way, even for SigLIP.
        known = [open_clip.get_pretrained_cfg(model.architecture, tag) for tag in tags] or [{}]
        settings = "mean", "std", "interpolation", "resize_mode"
        options = {f"image_{name}": mode(published.get(name) for published in known) for name in settings}
    elif published := open_clip.get_pretrained_cfg(model.architecture, weights):
        options = {"force_quick_gelu": published.get("quick_gelu", False)}
    else:
        raise InputError(f"{weights} is neither a file nor a tag of {model.architecture}: {', '.join(tags)}.")
    network, transform = open_clip.create_model_from_pretrained(
        model.architecture, weights, weights_only=True, **options
    )
    options = {"tokenizer_type": model.tokenizer_type} if model.tokenizer_type else {}
    return OpenClipEncoder(network, transform, open_clip.get_tokenizer(model.architecture, **options))


def from_open_clip(location: str) -> OpenClipEncoder:
    name = _with_scheme(location)
    network, transform = open_clip.create_model_from_pretrained(name, weights_only=True)
    return OpenClipEncoder(network, transform, open_clip.get_tokenizer(name))


def from_timm(location: str) -> PlainEncoder:
    network = timm.create_model(_with_scheme(location), pretrained=True, num_classes=0)
    data: Any = timm.data
    return PlainEncoder(network, data.create_transform(**data.resolve_model_data_config(network)))


def from_transformers(location: str) -> PlainEncoder:
    from transformers import AutoImageProcessor, AutoModel, AutoTokenizer  # seconds, which the others are spared

    processor = AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
    network, report = AutoModel.from_pretrained(
        location, dtype=torch.float32, weights_only=True, trust_remote_code=False, output_loading_info=True
    )
    # transformers fills missing weights at random. A classifier's checkpoint has no pooler, which can be left out.
    if missing := sorted(
        name for name in report["missing_keys"] if not name.startswith("pooler.") and "mask_token" not in name
    ):
        raise InputError(f"{location} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    if any(name.startswith("pooler.") for name in report["missing_keys"]):
        network.pooler = None
    if hasattr(network.config, "mask_ratio"):  # a masked autoencoder would drop patches at random
        network.config.mask_ratio = 0

    def transform(image: Image.Image) -> Tensor:
        return processor(image, return_tensors="pt").pixel_values[0]

    if hasattr(network, "get_text_features"):
        return TransformersClip(network, transform, AutoTokenizer.from_pretrained(location, trust_remote_code=False))
    return TransformersBackbone(network, transform)


def _with_scheme(location: str) -> str:
    return f"{'local-dir' if os.path.isabs(location) else 'hf-hub'}:{location}"
