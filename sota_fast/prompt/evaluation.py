"""Using a prompted model as an encoder, and measuring its accuracy beside the frozen model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from sota_fast.encoders.datasets import LabelledImages
from sota_fast.encoders.encoding import encode_batches, encode_prompts, none_readable
from sota_fast.encoders.names import write_prompts
from sota_fast.encoders.precision import MixedPrecision
from sota_fast.prompt.model import PromptedCLIP
from sota_fast.tensors import slices

IMAGE_BATCH, TEXT_BATCH, SCORED_ROWS = 32, 256, 4096


@dataclass(frozen=True)
class PromptedEncoder:
    model: PromptedCLIP
    frozen: bool = False

    @property
    def logit_scale(self) -> float:
        return self.model.clip.logit_scale.exp().item()

    def preprocess(self, image: Image.Image) -> Tensor:
        return self.model.transform(image)

    def encode_images(self, pixels: Tensor) -> Tensor:
        return self.model.encode_image(pixels, self.frozen)

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        return self.model.encode_text(texts, self.frozen)


class Evaluator:
    """Accuracies in percent of one encoder. It encodes an image once, however many test sets hold it."""

    def __init__(self, encoder: PromptedEncoder, precision: MixedPrecision, progress: bool) -> None:
        self.encoder, self.precision, self.progress = encoder, precision, progress
        self.features: dict[Path, dict[str, Tensor | None]] = {}  # by folder and path; None if it cannot be read

    def accuracy(self, images: LabelledImages) -> float:
        known = self.features.setdefault(images.folder, {})
        if new := [path for path in images.paths if path not in known]:
            for batch in encode_batches(images.folder, new, [self.encoder], self.precision, IMAGE_BATCH, self.progress):
                known |= dict(zip(batch.paths, batch.features[0], strict=True))
            known |= {path: None for path in new if path not in known}
        pairs = [(x, k) for path, k in zip(images.paths, images.labels, strict=True) if (x := known[path]) is not None]
        if not pairs:
            raise none_readable(images.folder)
        text = encode_prompts(self.encoder, write_prompts(images.classes, [self.encoder.model.template]), TEXT_BATCH)
        right = 0
        for some in slices(0, len(pairs), SCORED_ROWS):
            features, labels = zip(*pairs[some], strict=True)
            right += int(((torch.stack(features) @ text.T).argmax(1) == torch.tensor(labels)).sum())
        return 100 * right / len(pairs)
