"""One Gaussian mixture for each model, with one covariance shared by its classes, and the M-step that fits it.

All models are held in one padded batch, so that a step is a few tensor operations whatever their number.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from sota_fast.backends.block import Block, padded_width
from sota_fast.solver.presets import Preset
from sota_fast.solver.rows import Rows
from sota_fast.tensors import slices

START_ROWS = 8  # a class's first mean is taken from this many of its surest images
LEAST_VARIANCE = 1e-6  # over the width
RIDGE = 1e-4  # times the mean variance, added to the diagonal of a full covariance
LEAST_COUNT = 1e-6  # a class with less of the plan's mass is empty, and keeps its mean
# Added where rounding has left a full covariance indefinite, as happens with about one image a class.
RESCUE_RIDGE = 1e-5


@dataclass(frozen=True)
class Mixtures:
    means: Tensor  # [V, K, W]
    covariance: Tensor  # variances [V, W], or matrices [V, W, W]
    widths: tuple[int, ...]

    @classmethod
    def stack(cls, means: Sequence[Tensor], covariances: Sequence[Tensor]) -> "Mixtures":
        """From each model's means [K, D] and covariance [D] or [D, D]."""
        widths = tuple(mean.shape[1] for mean in means)
        width = padded_width(widths)
        covariance = covariances[0].new_ones(len(widths), width)
        if covariances[0].ndim == 2:
            covariance = covariance.diag_embed()
        for padded, given in zip(covariance, covariances, strict=True):
            padded[(slice(len(given)),) * given.ndim] = given
        return cls(torch.stack([pad(mean, (0, width - mean.shape[1])) for mean in means]), covariance, widths)

    def unstack(self) -> tuple[list[Tensor], list[Tensor]]:
        means = [mean[:, :width] for mean, width in zip(self.means, self.widths, strict=True)]
        return means, [c[(slice(width),) * c.ndim] for c, width in zip(self.covariance, self.widths, strict=True)]

    def linear_form(self, temperature: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Slopes [V, K, W] and intercepts [V, K] of the log-likelihood over `temperature`, less its terms in x alone.

        With d = mean - centre, that is (x - centre - d / 2)' inverse(covariance) d. Taking the centre out keeps the
        slopes short, and with them the rounding error of a 16-bit product.
        """
        centre = self.means.mean(1, keepdim=True)
        offsets = self.means - centre
        if self.covariance.ndim == 2:
            slopes = offsets / (self.covariance * temperature)[:, None]
        else:
            slopes = _solve_positive(self.covariance, offsets.to(self.covariance.dtype)) / temperature
        intercepts = torch.add(-centre, offsets, alpha=-0.5, out=offsets).mul_(slopes).sum(2)
        return slopes.to(dtype), intercepts.to(dtype)


class Estimator:
    """Fits mixtures to plans over `rows`. The features' second moments never change, so they are taken once."""

    def __init__(self, rows: Rows, preset: Preset) -> None:
        self.rows, self.preset, layout = rows, preset, rows.layout
        self.inverse_widths = torch.tensor([[1 / width] for width in layout.widths], dtype=layout.dtype)
        self.inverse_widths = self.inverse_widths.to(layout.device)  # [V, 1]
        self.least_variance = LEAST_VARIANCE * self.inverse_widths
        if preset.covariance == "diagonal":
            self.squares = rows.sum(lambda block: block.squares).to(layout.dtype)
        else:
            moments = rows.sum(_moments)
            self.centre = moments[:, -1:] / rows.count  # [V, 1, W]
            self.scatter = moments[:, :-1] - rows.count * self.centre.mT * self.centre

    def start(self) -> Mixtures:
        """Each mean is the weighted sum of its class's surest rows, at unit length. Every variance is 1 / width."""
        values, numbers = self.rows.top(START_ROWS)
        values = values + torch.finfo(values.dtype).tiny  # a class that no row favours still gets a mean
        sums = self.rows.sum(partial(_weighted_sums, numbers=numbers, weights=values / values[0]))
        return Mixtures(_unit_length(sums), self.inverse_widths.expand(-1, sums.shape[2]), self.rows.layout.widths)

    def update(self, old: Mixtures, counts: Tensor, sums: Tensor) -> Mixtures:
        """The M-step, from the plan T's column sums [K] and T'X [V, K, W]."""
        if self.preset.covariance == "full":
            counts, sums = counts.to(self.scatter.dtype), sums.to(self.scatter.dtype)
        counts = counts[:, None]
        means = _unit_length(sums) if self.preset.unit_means else sums / counts
        means = means.where(counts >= LEAST_COUNT, old.means)
        covariance = self._variances if self.preset.covariance == "diagonal" else self._full_covariance
        return Mixtures(means, covariance(means, counts, sums), old.widths)

    def _variances(self, means: Tensor, counts: Tensor, sums: Tensor) -> Tensor:
        """sum_ik T_ik (x_i - m_k)^2 / N, expanded."""
        spread = (means * counts).sub_(sums, alpha=2).mul_(means).sum(1).add_(self.squares)
        return spread.div_(self.rows.count).clamp_(min=self.least_variance)

    def _full_covariance(self, means: Tensor, counts: Tensor, sums: Tensor) -> Tensor:
        """sum_ik T_ik (x_i - m_k)(x_i - m_k)' / N, expanded about the features' centre, where least cancels."""
        offsets = means - self.centre
        cross = offsets.mT @ (sums - counts * (self.centre + offsets / 2))
        covariance = (self.scatter - cross - cross.mT) / self.rows.count
        variances = covariance.diagonal(dim1=1, dim2=2)
        variances += (RIDGE * variances.sum(1, keepdim=True) * self.inverse_widths).clamp(min=self.least_variance)
        return covariance


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_(min=1e-18)


def _weighted_sums(block: Block, numbers: Tensor, weights: Tensor) -> Tensor:
    """sum_r weights[r, k] X_v[numbers[r, k]] as [V, K, W], over the rows that `block` holds."""
    local = (numbers - block.start).clamp(0, block.rows - 1)
    weights = weights * (local == numbers - block.start)
    sums = weights.new_zeros(len(block.features), numbers.shape[1], block.squares.shape[1])
    for v, width in enumerate(block.layout.widths):
        for classes in slices(0, numbers.shape[1], block.load_elements // (len(numbers) * width)):
            sums[v, classes, :width] = (block.unit_rows(v, local[:, classes]) * weights[:, classes, None]).sum(0)
    return sums


def _moments(block: Block) -> Tensor:
    """X'X above the column sums of X, [V, W + 1, W]. In float64, as the ridge is near float32's rounding."""
    models, padded = block.squares.shape
    moments = block.squares.new_zeros(models, padded + 1, padded)
    for v, width in enumerate(block.layout.widths):
        for rows in slices(0, block.rows, block.load_elements // width):
            x = block.unit_rows(v, rows).to(moments.dtype)
            moments[v, :width, :width] += x.T @ x
            moments[v, -1, :width] += x.sum(0)
    return moments


def _solve_positive(covariance: Tensor, rows: Tensor) -> Tensor:
    """rows [V, K, W] times the inverse of covariance [V, W, W]."""
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if not failed.is_cpu or failed.any():  # asking a GPU would wait for it
        ridge = RESCUE_RIDGE * torch.eye(factor.shape[1], dtype=factor.dtype, device=factor.device)
        factor = factor.where(failed[:, None, None] == 0, torch.linalg.cholesky_ex(covariance + ridge).L)
    whitened = torch.linalg.solve_triangular(factor.mT, rows, upper=True, left=False)
    return torch.linalg.solve_triangular(factor, whitened, upper=False, left=False)
