"""The E-step: scores = sum_v weight_v softmax(X_v W_v' + b_v) + sum_u weight_u Y_u.

A row's softmax spans several tiles of the product. So the first kernel finishes each tile on its own, as
exp(logit - tile's maximum), and the second scales the tiles to their share of the row while it adds up the models.
In between, the exponentials are 16-bit fixed point: scores are sums, so only their absolute error counts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .blocks import LOWEST, load_potentials, load_tile, model_features, multiply_add, store_tile, tile_rows
from .tiles import E_STEP, cdiv, narrowest

INT16_ONE = tl.constexpr(32767)
FUSED_ELEMENTS = 1024  # in a tile of the second kernel


@triton.jit
def _gaussian_tiles(
    features: tl.tensor,
    offsets: tl.tensor,  # [V + 1], where each model's features start in a row of all of them
    slopes: tl.tensor,  # [V, K, padded_width], each row over its scale
    scales: tl.tensor,  # [V, K]
    intercepts: tl.tensor,  # [V, K]
    exponentials: tl.tensor,  # [V, N, stride]
    summaries: tl.tensor,  # [V, tiles, 3, N]: each tile's maximum, sum and argmax
    rows: int,
    classes: int,
    stride: int,
    padded_width: int,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    model, tiles = tl.program_id(1).to(tl.int64), tl.cdiv(classes, CLASSES)
    tile = tl.program_id(0) % tiles  # neighbouring programs share their rows of X through the cache
    row = tile_rows(tl.program_id(0) // tiles, ROWS)
    column = tile * CLASSES + tl.arange(0, CLASSES)
    x, width = model_features(features, offsets, model, rows)
    # Rows and classes past the end repeat the last one, so that the loop needs no mask.
    mixture_class = model * classes + tl.minimum(column, classes - 1)
    x += tl.minimum(row, rows - 1)[:, None] * width + tl.arange(0, DEPTH)[None, :]
    w = slopes + mixture_class[None, :] * padded_width + tl.arange(0, DEPTH)[:, None]
    product = tl.zeros((ROWS, CLASSES), tl.float32)
    for _ in range(0, width, DEPTH):
        product = multiply_add(tl.load(x), tl.load(w), product)
        x += DEPTH
        w += DEPTH

    logits = product * tl.load(scales + mixture_class)[None, :]
    logits += load_potentials(intercepts + model * classes, column, classes)
    peak = tl.max(logits, 1)
    exponential = tl.exp(logits - peak[:, None])
    vote = tl.min(tl.where(logits == peak[:, None], column[None, :], classes), 1)
    summary = summaries + (model * tiles + tile) * 3 * rows + row
    tl.store(summary, peak, row < rows)
    tl.store(summary + rows, tl.sum(exponential, 1), row < rows)
    tl.store(summary + rows + rows, vote.to(tl.float32), row < rows)
    if exponentials.dtype.element_ty == tl.int16:
        exponential = exponential * INT16_ONE + 0.5
    store_tile(exponentials + model * rows * stride, row, column, rows, stride, exponential)


@triton.jit
def _merge_tiles(summary: tl.tensor, row: tl.tensor, rows: int, tiles: tl.tensor) -> tl.tensor:
    """Puts each tile's share of the softmax in the place of its sum, and returns the rows' argmax."""
    peak = tl.full(row.shape, LOWEST, tl.float32)
    total, vote = tl.zeros(row.shape, tl.float32), tl.zeros(row.shape, tl.float32)
    at = summary
    for _ in range(tiles):
        tile_peak = tl.load(at, row < rows, other=0)
        vote = tl.where(tile_peak > peak, tl.load(at + rows + rows, row < rows, other=0), vote)
        higher = tl.maximum(peak, tile_peak)
        total = total * tl.exp(peak - higher) + tl.load(at + rows, row < rows, other=1) * tl.exp(tile_peak - higher)
        peak = higher
        at += 3 * rows
    tl.debug_barrier()  # several threads read each sum
    at = summary
    for _ in range(tiles):
        tl.store(at + rows, tl.exp(tl.load(at, row < rows, other=0) - peak) / total, row < rows)
        at += 3 * rows
    return vote.to(tl.int32)


@triton.jit(do_not_specialize=["visual_models", "semantic_models"])
def _fuse(
    exponentials: tl.tensor,
    summaries: tl.tensor,
    semantic: tl.tensor,  # [U, N, stride]
    weights: tl.tensor,
    scores: tl.tensor,  # [N, stride]
    row_potentials: tl.tensor,  # [N], minus each row's largest score
    votes: tl.tensor,  # [V, N]
    visual: tl.tensor | None,  # [V, N, stride]
    rows: int,
    classes: int,
    stride: int,
    visual_models: int,
    semantic_models: int,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    row, tiles = tile_rows(tl.program_id(0), ROWS), tl.cdiv(classes, CLASSES)
    long_rows = tl.cast(rows, tl.int64)
    for v in range(visual_models):
        vote = _merge_tiles(summaries + v * tiles * 3 * long_rows + row, row, rows, tiles)
        tl.store(votes + v * long_rows + row, vote, row < rows)
    tl.debug_barrier()  # other threads read the shares

    peaks = tl.zeros((ROWS, CLASSES), tl.float32)  # no score is negative, and the padding is 0
    for tile in range(tiles):
        column = tile * CLASSES + tl.arange(0, CLASSES)
        fused = tl.zeros((ROWS, CLASSES), tl.float32)
        for v in range(visual_models):
            share = tl.load(summaries + ((v * tiles + tile) * 3 + 1) * long_rows + row[:, None], row[:, None] < rows, 0)
            if exponentials.dtype.element_ty == tl.int16:
                share *= 1 / INT16_ONE
            posterior = load_tile(exponentials + v * long_rows * stride, row, column, rows, stride) * share
            fused += posterior * tl.load(weights + v)
            if visual is not None:
                store_tile(visual + v * long_rows * stride, row, column, rows, stride, posterior)
        for u in range(semantic_models):
            posterior = load_tile(semantic + u * long_rows * stride, row, column, rows, stride)
            fused += posterior * tl.load(weights + visual_models + u)
        store_tile(scores, row, column, rows, stride, fused)
        peaks = tl.maximum(peaks, fused)
    tl.store(row_potentials + row, -tl.max(peaks, 1), row < rows)


def score(
    features: Tensor,
    offsets: Tensor,
    slopes: Tensor,
    intercepts: Tensor,
    weights: Tensor,
    semantic: Tensor,
    scores: Tensor,
    row_potentials: Tensor,
    votes: Tensor,
    visual: Tensor | None,
) -> None:
    (models, classes, width), (rows, stride) = slopes.shape, scores.shape
    tile = narrowest(E_STEP[features.dtype], classes)
    tiles = cdiv(classes, tile.columns)
    # Each class's slopes are scaled to a largest value of 1, well inside float16's range.
    scales = torch.linalg.vector_norm(slopes, torch.inf, dim=2, keepdim=True).clamp_(min=1e-30)
    operands = torch.div(slopes, scales, out=features.new_empty(slopes.shape))
    storage = torch.int16 if features.dtype == torch.float16 else torch.float32
    exponentials = scores.new_empty((models, rows, stride), dtype=storage)
    summaries = scores.new_empty(models, tiles, 3, rows)
    _gaussian_tiles[cdiv(rows, tile.rows) * tiles, models](
        *(features, offsets, operands, scales, intercepts.contiguous(), exponentials, summaries),
        *(rows, classes, stride, width, tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    fused_rows = FUSED_ELEMENTS // tile.columns
    _fuse[cdiv(rows, fused_rows),](
        *(exponentials, summaries, semantic, weights, scores, row_potentials, votes, visual),
        *(rows, classes, stride, models, len(semantic), fused_rows, tile.columns),
    )
