"""Checks of the transport functions' arguments."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sota_fast.errors import InputError
from sota_fast.tensors import as_real_tensor

MASS_TOLERANCE = 1e-5  # totals that differ by this share count as equal: float32 marginals do


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """float64 if any input is, otherwise float32."""
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32


def number(value: Any, name: str, allow_zero: bool = False) -> float:
    if type(value) is not float:
        if not isinstance(value, Real) and getattr(value, "ndim", None) != 0:
            raise InputError(f"{name} must be a number, not {value!r}")
        value = float(value)
    if not (0 < value < math.inf or (allow_zero and value == 0)):
        raise InputError(f"{name} must be finite and {'at least' if allow_zero else 'above'} 0, not {value}")
    return value


def entropy_weight(value: Any, name: str, allow_zero: bool = False) -> float:
    eps = number(value, name, allow_zero)
    if eps and not 1e-30 <= eps <= 1e30:  # its inverse must fit float32
        raise InputError(f"{name} must be between 1e-30 and 1e30, not {eps}; rescale the cost")
    return eps


def count(value: Any, name: str, least: int = 1) -> int:
    if not (type(value) is int or isinstance(value, Integral)) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def penalties(penalty: Any) -> tuple[float, float]:
    """For the rows and the columns; infinite where the marginal is a constraint."""
    if penalty is None:
        return math.inf, math.inf
    pair = penalty if isinstance(penalty, tuple | list) else (penalty, penalty)
    if len(pair) != 2:
        raise InputError(f"penalty must be one number, or a pair for the rows and the columns, not {penalty!r}")
    rows, columns = (math.inf if side is None or side == math.inf else number(side, "penalty") for side in pair)
    return rows, columns


def vector(value: Any, name: str, size: int, cost: Tensor) -> Tensor:
    """`value` as [..., size], in the cost's type and on its device."""
    tensor = as_real_tensor(value, name)
    if tensor.shape[-1:] != (size,):
        raise InputError(f"{name} has shape {list(tensor.shape)}, but a cost of {list(cost.shape)} needs [..., {size}]")
    return tensor.to(cost)


def total_mass(weights: Tensor | None, name: str) -> Tensor | float:
    """The totals of a marginal that is fit to use."""
    if weights is None:
        return 1.0
    totals = weights.sum(-1, dtype=torch.float64 if weights.is_cpu else None)
    if not float(weights.min()) >= 0:
        raise InputError(
            f"{name} holds {'NaN' if weights.isnan().any() else 'a negative weight'}; weights must be 0 or more"
        )
    least, most = totals.aminmax()
    if not 0 < float(least) <= float(most) < math.inf:
        raise InputError(f"{name} must have a finite total above 0")
    return totals


def equal_masses(a: Tensor | float, b: Tensor | float) -> None:
    ratios = a / b
    if isinstance(ratios, Tensor) and float((ratios - 1).abs().max()) > MASS_TOLERANCE:
        raise InputError(
            f"a and b have unequal mass (a's total is {ratios.flatten()[(ratios - 1).abs().argmax()]:.7g} times b's); "
            "scale them to the same total, or pass a penalty to relax a marginal"
        )


def batch_shape(**shapes: torch.Size) -> torch.Size:
    if not any(shapes.values()):
        return torch.Size()
    try:
        return torch.Size(np.broadcast_shapes(*shapes.values()))
    except ValueError:
        listed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise InputError(f"the leading dimensions do not broadcast: {listed}") from None
