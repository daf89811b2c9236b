"""Synthetic features that behave like CLIP's and DINO's, at any size, a chunk at a time.

Classes are points in a latent space, in groups of look-alikes. An image is its class's point, faded by a random
amount, plus content of its own. Each model sees that through its own projection, with its own noise and a direction
that all its features share. A vision-language model also sees the class's point, imperfectly, as a text feature.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

LATENT = 112
LOOK_ALIKES = 6
LOGIT_SCALE = 100.0


class Shape(NamedTuple):
    images: int
    classes: int
    vlm_widths: tuple[int, ...]
    vfm_widths: tuple[int, ...] = ()


# The sizes of the data sets and models in the SOTA paper.
SHAPES = {
    "whu": Shape(1_005, 19, (512, 512, 512, 512)),
    "pathology": Shape(7_180, 9, (512, 512, 512, 1024)),
    "eurosat": Shape(27_000, 10, (512, 512, 512, 512)),
    "mlrsnet": Shape(109_161, 46, (512, 512, 512, 512)),
    "sun397": Shape(19_850, 397, (512,), (1024, 1024)),
    "imagenet": Shape(50_000, 1_000, (512,), (1024, 1024)),
}


@dataclass(frozen=True)
class Problem:
    features: list[Tensor]  # the vision-language models' come first
    logits: list[Tensor]
    labels: Tensor

    def rows(self, index: Tensor | slice) -> "Problem":
        return Problem([x[index] for x in self.features], [y[index] for y in self.logits], self.labels[index])

    def to(self, target: torch.device | torch.dtype | str) -> "Problem":
        return Problem([x.to(target) for x in self.features], [y.to(target) for y in self.logits], self.labels)

    def zero_shot(self) -> Tensor:
        """The mean [N, K] of the vision-language models' softmax."""
        return torch.stack([y.softmax(1) for y in self.logits]).mean(0)

    def accuracy(self, labels: Tensor) -> float:
        return 100 * (labels.cpu() == self.labels.cpu()).double().mean().item()


class Workload:
    def __init__(self, shape: Shape, seed: int = 0, device: torch.device | str = "cpu") -> None:
        self.shape, self.seed, self.device = shape, seed, device
        self.generator = torch.Generator(device).manual_seed(seed)
        self.strengths = normalize(1 / torch.arange(4.0, 4 + LATENT, device=device).sqrt(), dim=0)
        groups = self._latent(-(-shape.classes // LOOK_ALIKES)).repeat_interleave(LOOK_ALIKES, 0)[: shape.classes]
        self.points = normalize(groups + self._latent(shape.classes), dim=1)
        widths = shape.vlm_widths + shape.vfm_widths
        self.projections = [self._directions(LATENT, width) for width in widths]
        self.shared = [
            self._directions(1, w) * (2.4 if v < len(shape.vlm_widths) else 0.5) for v, w in enumerate(widths)
        ]
        self.texts = [self._texts(v) for v in range(len(shape.vlm_widths))]  # unit rows [K, D]

    def chunks(self, rows: int = 8192) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Each model's float16 unit rows and their true classes, `rows` images at a time."""
        self.generator.manual_seed(self.seed + 1)
        for first in range(0, self.shape.images, rows):
            count = min(rows, self.shape.images - first)
            order = torch.randperm(count, generator=self.generator, device=self.device)
            labels = (first + order) % self.shape.classes
            fading = 0.17 + 1.12 * torch.rand(count, 1, generator=self.generator, device=self.device)
            content = fading * self.points[labels] + 0.9 * self._latent(count)
            features = []
            for projection, shared in zip(self.projections, self.shared, strict=True):
                seen = (content + 0.45 * self._latent(count)) @ projection + shared
                features.append(normalize(seen + 0.75 * self._directions(*seen.shape), dim=1).half())
            yield features, labels

    def problem(self) -> Problem:
        """All rows at once, in float32."""
        features, labels = zip(*self.chunks(), strict=True)
        whole = [torch.cat(chunks).float() for chunks in zip(*features, strict=True)]
        logits = [LOGIT_SCALE * x @ text.T for x, text in zip(whole, self.texts, strict=False)]
        return Problem(whole, logits, torch.cat(labels))

    def _texts(self, model: int) -> Tensor:
        meaning = (self.points + 0.3 * self._latent(len(self.points))) @ self.projections[model]
        # Along the images' shared direction a text only biases its class. Real prompts have a little of that.
        shared = normalize(self.shared[model], dim=1)
        meaning -= 0.85 * (meaning @ shared.T) * shared
        return normalize(meaning + 1.9 * self._directions(1, meaning.shape[1]), dim=1)

    def _normal(self, rows: int, width: int) -> Tensor:
        return torch.randn(rows, width, generator=self.generator, device=self.device)

    def _latent(self, rows: int) -> Tensor:
        return self._normal(rows, LATENT) * self.strengths

    def _directions(self, rows: int, width: int) -> Tensor:
        return normalize(self._normal(rows, width), dim=1)
