"""Turning what users pass into tensors."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sota_fast.errors import InputError

# A unit vector that was stored in float16 is this close to unit length. Such rows are used as they are, which keeps
# them exact in 16 bits and gives the results of the authors' code.
UNIT_SLACK = 2.0**-11


def as_real_tensor(value: Any, name: str) -> Tensor:
    """A tensor of real numbers that shares `value`'s memory wherever torch can. It must not be written to."""
    try:
        if not isinstance(value, Tensor):
            array = np.asarray(value)
            if not array.dtype.isnative or any(step < 0 or step % array.itemsize for step in array.strides):
                array = array.astype(array.dtype.newbyteorder("="), order="C")  # layouts that torch cannot view
            with warnings.catch_warnings(action="ignore"):  # read-only arrays, such as memory maps
                value = torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor or a NumPy array of real numbers: {error}") from None
    if value.is_complex() or value.layout != torch.strided:
        raise InputError(f"{name} must be dense and real, not {value.layout} {value.dtype}; convert it first")
    return value


@contextmanager
def plain_arithmetic(device: torch.device, with_autograd: bool = False) -> Iterator[None]:
    """No autocast and no autograd, whatever the caller has switched on, with `device` as the current one."""
    no_autocast = (
        torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
    )
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with torch.set_grad_enabled(with_autograd), no_autocast, current:
        yield


def row_lengths(rows: Tensor) -> Tensor:
    """[N, 1]. A row that is zero or not finite gets NaN."""
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True) if rows.is_cpu else None  # a GPU would have to wait
    if lengths is None or not 1e-15 < lengths.min() <= lengths.max() < 1e15:
        peaks = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True)
        lengths = torch.linalg.vector_norm(rows / peaks, dim=1, keepdim=True) * peaks  # keeps the squares in range
    return lengths.masked_fill_((lengths - 1).abs() <= UNIT_SLACK, 1)


def to_unit_length(rows: Tensor) -> Tensor:
    return rows / row_lengths(rows)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def slices(start: int, stop: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
