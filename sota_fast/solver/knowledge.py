"""What the user knows beforehand: some images' classes, and the classes' proportions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sota_fast.backends.block import Block, Layout
from sota_fast.errors import InputError
from sota_fast.tensors import as_real_tensor

PRIOR_TOLERANCE = 1e-3  # L1 distance of the plan's column sums from the prior, at total mass 1
KNOWN_WEIGHT = 16  # a known image counts as this many in its class's mixture


@dataclass(frozen=True)
class Knowledge:
    rows: Tensor  # [L], the numbers of the known images, in order
    classes: Tensor  # [L]
    counts: Tensor  # [K], known images in each class
    targets: Tensor | None  # [K], images in each class under the prior, the known ones among them

    @classmethod
    def of(cls, known_labels: Any, class_prior: Any, images: int, layout: Layout) -> "Knowledge":
        labels = torch.empty(0).long() if known_labels is None else _known_labels(known_labels, images, layout.classes)
        rows = (labels >= 0).nonzero()[:, 0]
        counts = torch.bincount(labels[rows], minlength=layout.classes)
        targets = None if class_prior is None else _targets(class_prior, counts, images).to(layout.device, layout.dtype)
        return cls(
            rows.to(layout.device), labels[rows].to(layout.device), counts.to(layout.device, layout.dtype), targets
        )

    def spread(self, values: Tensor | float, into: Tensor) -> Tensor:
        """Writes `values` to the known rows of `into`."""
        if isinstance(values, Tensor):
            return into.index_copy_(0, self.rows, values.to(into.dtype))
        return into.index_fill_(0, self.rows, values)

    def within(self, block: Block) -> tuple[Tensor, Tensor]:
        """The block's known rows, numbered from its start, and their classes."""
        inside = (block.start <= self.rows) & (self.rows < block.start + block.rows)
        return self.rows[inside] - block.start, self.classes[inside]

    def correct_zero_shot(self, block: Block) -> None:
        """Make every Y_u certain of the known labels, so that the first means are taken from those images."""
        if len(self.rows):
            local, classes = self.within(block)
            doubt = (1 + (local + block.start) / (self.rows[-1] + 1)) * 1e-30  # orders a class's known images
            block.semantic[:, local, : block.layout.classes] = doubt[:, None].to(block.layout.dtype)
            block.semantic[:, local, classes] = 1


def _known_labels(value: Any, images: int, classes: int) -> Tensor:
    labels = as_real_tensor(value, "known_labels").detach().cpu()
    if labels.shape != (images,):
        raise InputError(f"known_labels has shape {list(labels.shape)}; pass [{images}], with -1 for unknown")
    numbers = labels.long()
    if labels.dtype == torch.bool or (bad := (numbers != labels) | (numbers < -1) | (numbers >= classes)).any():
        found = "true or false" if labels.dtype == torch.bool else f"{labels[bad][0]} in row {int(bad.nonzero()[0])}"
        raise InputError(f"known_labels holds {found}; use class numbers from 0 to {classes - 1}, and -1 for unknown")
    return numbers


def _targets(value: Any, known: Tensor, images: int) -> Tensor:
    classes = len(known)
    if isinstance(value, str):
        if value != "uniform":
            raise InputError(f"class_prior must be 'uniform' or {classes} proportions, not {value!r}")
        value = torch.full((classes,), 1 / classes)
    prior = as_real_tensor(value, "class_prior").detach().cpu().double()
    if prior.shape != (classes,):
        raise InputError(
            f"class_prior has shape {list(prior.shape)}; pass one proportion for each of {classes} classes"
        )
    if not (prior.min() >= 0 and 0 < prior.sum() < torch.inf):
        raise InputError("class_prior must hold finite proportions of 0 or more, and not only zeros")
    targets = images * prior / prior.sum()
    excess = (known - targets).clamp(min=0)
    # What one class has too much, the others have too little. Half of the tolerance is left for the solver.
    if 2 * excess.sum() > images * PRIOR_TOLERANCE / 2 or known[prior == 0].any():
        worst = int(excess.argmax())
        raise InputError(
            f"known_labels put {known[worst]} images in class {worst}, but class_prior allows {targets[worst]:.4g}; "
            "correct one of them, or leave class_prior out"
        )
    return targets
