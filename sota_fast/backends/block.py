"""The protocol of a back end: a block of rows, and the fused steps that the driver runs on it.

Shapes: N rows, K classes, V models with features, U models with logits. Whatever has one entry for each feature
of each model is padded with zeros to the common width W = `padded_width(widths)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from sota_fast.backends.columns import Columns
from sota_fast.tensors import round_up, slices, to_unit_length, widest_float

# Entries of a plan's row within this share of its largest are tied: a few Sinkhorn rounds cannot order them.
TIE = 1e-3
LEAST_REST = 1e-35  # see `Block.top_rows`


def padded_width(widths: Sequence[int]) -> int:
    return round_up(max(widths), 128)


class Matrix(Protocol):
    """A tensor, or something that computes a tensor's rows on request."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


@dataclass(frozen=True)
class Layout:
    """What all blocks of one problem have in common."""

    widths: tuple[int, ...]
    classes: int
    device: torch.device
    dtype: torch.dtype  # of scores and statistics
    precise: bool  # keep the features in `dtype` rather than in 16 bits
    keep_visual: bool  # keep each mixture's posterior, for `overlaps`


class Scoring(NamedTuple):
    """The parameters of `Block.score` that all rows share."""

    slopes: Tensor  # [V, K, W]
    intercepts: Tensor  # [V, K]
    weights: Tensor  # [V + U]
    factors: Tensor | None = None  # [U, K], at most 1: each Y_u is multiplied by them and its rows rescaled to 1
    penalties: Tensor | None = None  # [V, K], taken from a mixture's logit at the row's present label


class Bonuses(NamedTuple):
    """Amounts that are added to a few of each row's scores."""

    classes: Tensor  # [N, J] int32; may repeat
    amounts: Tensor  # [N, J], not negative


class Block(ABC):
    """Rows `span` of the inputs. Subclasses supply the steps; what is not worth fusing is written here once."""

    columns_type: ClassVar[type[Columns]] = Columns
    load_elements: ClassVar[int] = 1 << 22  # inputs are converted this many numbers at a time
    class_step: ClassVar[int] = 1  # rows of N x K buffers are padded with zeros to a multiple of this

    def __init__(self, features: Sequence[Matrix], logits: Sequence[Matrix], span: slice, layout: Layout) -> None:
        self.layout, self.start, self.rows = layout, span.start, span.stop - span.start
        models, stride = len(features), round_up(layout.classes, self.class_step)
        self.unit = 1.0
        self.features = self.allocate_features()  # V x [N or more, width or more], rows of length `unit`
        self.squares = self.empty(models, padded_width(layout.widths), dtype=widest_float(layout.device)).zero_()
        kept = models * layout.keep_visual
        self.posteriors = self.empty(kept + len(logits), self.rows, stride)
        self.posteriors[..., layout.classes :] = 0
        self.visual, self.semantic = self.posteriors[:kept], self.posteriors[kept:]  # P_v and Y_u
        self.votes = self.empty(models + len(logits), self.rows, dtype=torch.int32)  # their argmax
        self.scores = self.empty(self.rows, stride)
        self.checks: list[bool | Tensor] = []  # all true if the inputs were finite, with no zero feature row
        for load, matrices in (self.load_features, features), (self.load_logits, logits):
            for model, matrix in enumerate(matrices):
                for rows in slices(0, self.rows, self.load_elements // matrix.shape[1]):
                    values = matrix[self.start + rows.start : self.start + rows.stop]
                    self.checks.append(load(model, rows, values.to(layout.device).to(layout.dtype)))
        self.labels = self.votes[models].clone()

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.layout.dtype, device=self.layout.device)

    @abstractmethod
    def allocate_features(self) -> list[Tensor]: ...

    @abstractmethod
    def score(self, scoring: Scoring, bonuses: Bonuses | None = None) -> None:
        """scores = sum_v weights[v] P_v + sum_u weights[V + u] Y_u, with P_v = softmax(X_v slopes[v]' + intercepts[v]).

        Also sets the first V rows of `votes`.
        """

    @abstractmethod
    def log_column_sums(self) -> Tensor:
        """The logarithms [K] of the column sums of exp(scores - row maximum), also where those underflow."""

    @abstractmethod
    def sweep(self, columns: Columns) -> Tensor:
        """Scale the rows to 1, tell `columns` if the plan moved, and return parts of its column sums [parts, K]."""

    @abstractmethod
    def statistics(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Set `labels` to the plan T's argmax, and return T's column sums [K] and T'X [V, K, W]."""

    def load_features(self, model: int, rows: slice, values: Tensor) -> bool | Tensor:
        """Store unit rows and add up their squares. Return whether all are finite and not zero."""
        stored = self.features[model][rows, : values.shape[1]].copy_(to_unit_length(values))
        squares = stored.to(values.dtype).square().sum(0)
        self.squares[model, : values.shape[1]] += squares
        return squares.sum().isfinite()

    def load_logits(self, model: int, rows: slice, values: Tensor) -> bool | Tensor:
        """Store the softmax and its argmax. Return whether all logits are finite."""
        self.semantic[model, rows, : values.shape[1]] = values.softmax(1)
        self.votes[len(self.features) + model, rows] = values.argmax(1)
        return torch.stack(values.aminmax()).isfinite().all()

    def top_rows(self, count: int) -> tuple[Tensor, Tensor]:
        """Keys and row numbers [any, K], among which are each class's `count` largest of Z = sum_u Y_u.

        Near its maximum U, rounding makes many rows tie. So above 0.6 U the key is 0.24 U^2 over the rest of the row,
        which ranks alike and keeps its digits.
        """
        keys, total = self.semantic[..., : self.layout.classes].sum(0), len(self.semantic)
        peaks, classes = keys.max(1, keepdim=True)
        rest = keys.scatter_(1, classes, 0).sum(1, keepdim=True).clamp_(min=LEAST_REST)
        keys.scatter_(1, classes, torch.where(peaks > 0.6 * total, 0.24 * total**2 / rest, peaks))
        return keys.topk(min(count, self.rows), dim=0)

    @staticmethod
    def nearest(points: Tensor, count: int) -> Tensor:
        """For points [groups, N, D]: the `count` of its group with the largest dot products, as [groups, N, count]."""
        return (points @ points.mT).topk(count).indices

    def favourites(self) -> Tensor:
        """The argmax [N] of the scores, before any column is scaled."""
        return self.scores[:, : self.layout.classes].max(1).indices

    def unit_rows(self, model: int, rows: Tensor | slice) -> Tensor:
        return self.features[model][: self.rows, : self.layout.widths[model]][rows].to(self.layout.dtype) / self.unit

    def plan(self, potentials: Tensor, rows: slice = slice(None)) -> Tensor:
        return (self.scores[rows, : self.layout.classes] + potentials).softmax(1)

    def agreements(self) -> Tensor:
        """For each model [V + U], the number of rows where its argmax is the label."""
        return (self.votes == self.labels).sum(1)

    def overlaps(self, potentials: Tensor) -> Tensor:
        """<T, P> for each model [V + U]."""
        total = self.empty(len(self.posteriors)).zero_()
        for rows in slices(0, self.rows, self.load_elements // self.posteriors[:, 0].numel()):
            total += (self.posteriors[:, rows, : self.layout.classes] * self.plan(potentials, rows)).sum((1, 2))
        return total
