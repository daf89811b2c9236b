"""The solver's inputs: taking them in any form, and saying what is wrong with them."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from sota_fast.backends.staging import fetch
from sota_fast.errors import InputError
from sota_fast.matrices import Features, ShardedMatrix, take_rows
from sota_fast.tensors import as_real_tensor, slices, to_unit_length


class ZeroShot:
    """Stands in for the logits `scale` x cosine(image, text), which are computed a few rows at a time."""

    def __init__(self, image_features: Any, text_features: Any, scale: float = 100.0) -> None:
        self.image_features = _features(image_features, "image_features")
        text = _matrix(text_features, "text_features", least_rows=1)
        self.scale = float(scale.detach() if isinstance(scale, Tensor) else scale)
        if text.shape[1] != self.image_features.shape[1]:
            raise InputError(
                f"image_features have width {self.image_features.shape[1]} but text_features {text.shape[1]}; "
                "pass [images, width] and [classes, width] from the same model"
            )
        if not 0 < self.scale < math.inf:
            raise InputError(f"scale must be a positive number (100 for CLIP), not {self.scale}")
        self.dtype = torch.float64 if self.image_features.dtype == torch.float64 else torch.float32
        self.device = self.image_features.device
        self.shape = len(self.image_features), len(text)
        _check_values(text, "text_features", self.dtype, True, slice(0, len(text)))
        self.text_features = to_unit_length(text.to(self.device, self.dtype))

    def __getitem__(self, rows: slice) -> Tensor:
        """The logits of those rows. In int16 they would move up to 0.7% of the labels where classes are many."""
        images = to_unit_length(fetch(self.image_features[rows], self.device, self.dtype))
        return (images * self.scale) @ self.text_features.T

    def to(self, device: torch.device) -> "ZeroShot":
        """The same logits, computed on `device`. The image features stay where they are."""
        moved = copy.copy(self)
        moved.device, moved.text_features = device, self.text_features.to(device)
        return moved


@dataclass(frozen=True)
class Inputs:
    """Matrices whose shapes fit together. Their values are checked as blocks load them."""

    features: list[Features]
    logits: list[Tensor | ZeroShot]

    @classmethod
    def of(cls, features: Any, logits: Any, may_be_empty: bool = False) -> "Inputs":
        inputs = cls(
            [_features(x, f"features[{v}]") for v, x in enumerate(_per_model(features, "features"))],
            [
                y if isinstance(y, ZeroShot) else _matrix(y, f"logits[{u}]")
                for u, y in enumerate(_per_model(logits, "logits"))
            ],
        )
        for name, matrix in inputs.named():
            if not (matrix.shape[0] or may_be_empty):
                raise _bad_shape(name, matrix.shape)
            if matrix.shape[0] != inputs.rows:
                raise InputError(
                    f"{name} has {matrix.shape[0]} rows but features[0] has {inputs.rows}; "
                    "give every matrix one row an image, in the same order"
                )
        for u, matrix in enumerate(inputs.logits):
            if matrix.shape[1] != inputs.classes:
                raise InputError(
                    f"logits[{u}] has {matrix.shape[1]} classes but logits[0] has {inputs.classes}; "
                    "score the same classes with every model"
                )
            if isinstance(matrix, Tensor) and _are_probabilities(matrix):
                raise InputError(
                    f"logits[{u}] holds probabilities (each row sums to 1); "
                    "pass the values from before the softmax (100 x cosine for CLIP), or their logarithm"
                )
        return inputs

    @property
    def rows(self) -> int:
        return len(self.features[0])

    @property
    def classes(self) -> int:
        return self.logits[0].shape[1]

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(x.shape[1] for x in self.features)

    @property
    def device(self) -> torch.device:
        return self.features[0].device

    def dtype_on(self, backend: str) -> torch.dtype:
        """The type to compute in. Only the reference back end has float64."""
        in_float64 = backend == "reference" and any(matrix.dtype == torch.float64 for _, matrix in self.named())
        return torch.float64 if in_float64 else torch.float32

    def named(self) -> list[tuple[str, Features | ZeroShot]]:
        named: list[tuple[str, Features | ZeroShot]] = [(f"features[{v}]", x) for v, x in enumerate(self.features)]
        return named + [(f"logits[{u}]", y) for u, y in enumerate(self.logits)]

    def unit_rows(self, model: int, rows: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        return to_unit_length(take_rows(self.features[model], rows).to(device).to(dtype))

    def explain_bad_values(self, dtype: torch.dtype, span: slice) -> NoReturn:
        """Raise the error for the values that the block of those rows has refused."""
        for name, matrix in self.named():
            if isinstance(matrix, ZeroShot):
                _check_values(matrix.image_features, f"{name}.image_features", dtype, True, span)
            else:
                _check_values(matrix, name, dtype, name.startswith("features"), span)
        raise InputError(f"features or logits are too small or too large for {dtype}; rescale them")


def _per_model(value: Any, name: str) -> list[Any]:
    """A lone matrix counts as one model; a stack of matrices as several."""
    matrices = list(value) if isinstance(value, Sequence) or getattr(value, "ndim", 0) == 3 else [value]
    if value is None or not matrices:
        raise InputError(f"{name} is empty; pass one matrix for each model, and at least one")
    return matrices


def _features(value: Any, name: str) -> Features:
    return value if isinstance(value, ShardedMatrix) else _matrix(value, name)


def _matrix(value: Any, name: str, least_rows: int = 0) -> Tensor:
    matrix = as_real_tensor(value, name).detach()
    if matrix.ndim != 2 or len(matrix) < least_rows or not matrix.shape[1]:
        raise _bad_shape(name, matrix.shape)
    return matrix


def _bad_shape(name: str, shape: Sequence[int]) -> InputError:
    return InputError(f"{name} has shape {list(shape)}; pass a matrix with at least one row and one column")


def _are_probabilities(matrix: Tensor) -> bool:
    def holds(rows: slice) -> bool:
        values = matrix[rows].float()
        return bool(values.min() >= 0) and bool(((values.sum(1) - 1).abs() < 0.01).all())  # bfloat16's rounding fits

    if matrix.shape[1] == 1 or not len(matrix):
        return False
    return holds(slice(16)) and all(map(holds, slices(16, len(matrix), (1 << 22) // matrix.shape[1])))


def _check_values(matrix: Features, name: str, dtype: torch.dtype, are_features: bool, span: slice) -> None:
    for rows in slices(span.start, span.stop, (1 << 22) // matrix.shape[1]):
        values = matrix[rows].to(dtype)
        faults = {
            "holds NaN; remove that image, or encode it again in higher precision": values.isnan().any(1),
            f"holds infinity, or a value too large for {dtype}; use finite values": values.isinf().any(1),
            "is all zeros, so it has no direction; remove it or encode it again": ~values.any(1) & are_features,
        }
        for fault, found in faults.items():
            if found.any():
                raise InputError(f"{name}: row {rows.start + int(found.nonzero()[0])} {fault}")
