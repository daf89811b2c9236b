"""Gaussian log-densities under one diagonal covariance, with float32's precision on tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

from .blocks import load_tile, multiply_add, store_tile, tile_rows
from .tiles import LOG_DENSITIES, cdiv, narrowest


@triton.jit
def _log_densities(
    x: tl.tensor,  # [B, N, D]
    centre: tl.tensor,  # [B, D]
    precisions: tl.tensor,  # [B, D]
    slopes: tl.tensor,  # [B, K, D]
    intercepts: tl.tensor,  # [B, K]
    out: tl.tensor,  # [B, N, K]
    rows: int,
    classes: int,
    width: int,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    class_tiles, row_tiles = tl.cdiv(classes, CLASSES), tl.cdiv(rows, ROWS)
    problem = (tl.program_id(0) // class_tiles // row_tiles).to(tl.int64)
    row = tile_rows(tl.program_id(0) // class_tiles % row_tiles, ROWS)
    column = tile_rows(tl.program_id(0) % class_tiles, CLASSES)
    product, squares = tl.zeros((ROWS, CLASSES), tl.float32), tl.zeros((ROWS, DEPTH), tl.float32)
    for first in range(0, width, DEPTH):
        feature = first + tl.arange(0, DEPTH)
        at, inside = problem * width + feature[None, :], feature[None, :] < width
        centred = load_tile(x + problem * rows * width, row, feature, rows, width) - tl.load(centre + at, inside, 0)
        squares += centred * centred * tl.load(precisions + at, inside, 0)
        slope = load_tile(slopes + problem * classes * width, column, feature, classes, width)
        product = multiply_add(centred, tl.trans(slope), product)
    intercept = tl.load(intercepts + problem * classes + column, column < classes, 0)
    density = product - tl.sum(squares, 1)[:, None] / 2 + intercept[None, :]
    store_tile(out + problem * rows * classes, row, column, rows, classes, density)


def log_densities(x: Tensor, centre: Tensor, precisions: Tensor, offsets: Tensor, bias: Tensor) -> Tensor:
    """bias - sum_d precisions_d (x_nd - centre_d - offsets_kd)^2 / 2 as [B, N, K], with the square expanded."""
    (count, rows, width), classes = x.shape, offsets.shape[1]
    tile, slopes = narrowest(LOG_DENSITIES, classes), offsets * precisions[:, None]
    intercepts = bias[:, None] - (slopes * offsets).sum(2) / 2
    out = x.new_empty(count, rows, classes)
    _log_densities[count * cdiv(rows, tile.rows) * cdiv(classes, tile.columns),](
        *(tensor.contiguous() for tensor in (x, centre, precisions, slopes, intercepts)),
        *(out, rows, classes, width, tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
