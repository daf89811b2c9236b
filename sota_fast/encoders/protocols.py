"""What the encoding loops ask of a model."""

from collections.abc import Sequence
from typing import Protocol

from PIL import Image
from torch import Tensor


class ImageEncoder(Protocol):
    def preprocess(self, image: Image.Image) -> Tensor:
        """An RGB image -> [3, H, W] on the CPU. Several threads call this at once, and share the image."""

    def encode_images(self, pixels: Tensor) -> Tensor:
        """[B, 3, H, W] on the model's device -> [B, D], of any length."""


class VisionLanguageEncoder(ImageEncoder, Protocol):
    @property
    def logit_scale(self) -> float:
        """The factor that turns cosine similarities into logits."""

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """B texts -> [B, D], of any length."""
