"""Pieces that the kernels share."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3e38)  # starts a running maximum; unlike -inf, it can be subtracted from -inf


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Row numbers [ROWS], in 64 bits: times a row's length they may pass 2^31."""
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def load_tile(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: int, stride: int) -> tl.tensor:
    """matrix[row, column] of a contiguous [rows, stride] matrix, and 0 outside it."""
    inside = (row < rows)[:, None] & (column < stride)[None, :]
    return tl.load(matrix + row[:, None] * stride + column[None, :], inside, other=0)


@triton.jit
def store_tile(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: int, stride: int, tile: tl.tensor) -> None:
    inside = (row < rows)[:, None] & (column < stride)[None, :]
    tl.store(matrix + row[:, None] * stride + column[None, :], tile.to(matrix.dtype.element_ty), inside)


@triton.jit
def load_potentials(potentials: tl.tensor, column: tl.tensor, columns: int) -> tl.tensor:
    """[1, COLUMNS], with -inf past the last column, which takes those out of every softmax."""
    return tl.load(potentials + column, column < columns, other=-float("inf"))[None, :]


@triton.jit
def row_softmax(
    scores: tl.tensor,
    potentials: tl.tensor,
    row: tl.tensor,
    rows: int,
    columns: int,
    stride: int,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The maximum of each row of scores + potentials, and its sum of exp(entry - maximum), in one walk along it."""
    peak = tl.full(row.shape, LOWEST, scores.dtype.element_ty)
    total = tl.zeros(row.shape, scores.dtype.element_ty)
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        exponent = load_tile(scores, row, column, rows, stride) + load_potentials(potentials, column, columns)
        higher = tl.maximum(peak, tl.max(exponent, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(exponent - higher[:, None]), 1)
        peak = higher
    return peak, total


@triton.jit
def model_features(features: tl.tensor, offsets: tl.tensor, model: tl.tensor, rows: int) -> tuple[tl.tensor, tl.tensor]:
    """One model's matrix [rows, width] within the buffer of all features, and that width."""
    start, end = tl.load(offsets + model), tl.load(offsets + model + 1)
    # Dividing and multiplying tells the compiler of the alignment.
    return features + (start // 128).to(tl.int64) * rows * 128, (end - start) // 128 * 128


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """On tensor cores. float32 operands take three TF32 products, which keeps float32's precision."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)
