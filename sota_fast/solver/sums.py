"""Sums over a block's rows that a solve needs only once, and so are left to PyTorch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sota_fast.backends.block import Block
from sota_fast.solver.knowledge import Knowledge
from sota_fast.tensors import slices


def weighted_sums(block: Block, numbers: Tensor, weights: Tensor) -> Tensor:
    """sum_r weights[r, k] X_v[numbers[r, k]] as [V, K, W], over the rows that `block` holds."""
    local = (numbers - block.start).clamp(0, block.rows - 1)
    weights = weights * (local == numbers - block.start)
    sums = weights.new_zeros(len(block.features), numbers.shape[1], block.squares.shape[1])
    for v, width in enumerate(block.layout.widths):
        for classes in slices(0, numbers.shape[1], block.load_elements // (len(numbers) * width)):
            sums[v, classes, :width] = (block.unit_rows(v, local[:, classes]) * weights[:, classes, None]).sum(0)
    return sums


def known_sums(block: Block, knowledge: Knowledge) -> Tensor:
    """Each class's sum of its known rows, [V, K, W]."""
    sums = block.empty(len(block.features), block.layout.classes, block.squares.shape[1]).zero_()
    local, classes = knowledge.within(block)
    for v, some, x in _rows(block, local):
        if x.is_cpu:
            sums[v, :, : x.shape[1]].index_add_(0, classes[some], x)
        else:  # this one adds in a fixed order on a GPU
            sums[v, :, : x.shape[1]].index_put_((classes[some],), x, accumulate=True)
    return sums


def second_moments(block: Block, full: bool, knowledge: Knowledge | None = None) -> Tensor:
    """Of all rows, or of the known ones: the columns' squares [V, W], or X'X above the column sums [V, W + 1, W].

    In float64, as a full covariance's ridge is near float32's rounding.
    """
    models, padded = block.squares.shape
    moments = block.squares.new_zeros((models, padded + 1, padded) if full else (models, padded))
    local = torch.arange(block.rows, device=moments.device) if knowledge is None else knowledge.within(block)[0]
    for v, _, rows in _rows(block, local):
        x, width = rows.to(moments.dtype), rows.shape[1]
        if full:
            moments[v, :width, :width] += x.T @ x
            moments[v, -1, :width] += x.sum(0)
        else:
            moments[v, :width] += x.square().sum(0)
    return moments


def _rows(block: Block, local: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    """Each model's unit rows `local`, a few at a time."""
    for v, width in enumerate(block.layout.widths):
        for some in slices(0, len(local), block.load_elements // width):
            yield v, some, block.unit_rows(v, local[some])
