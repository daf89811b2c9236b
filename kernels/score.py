"""The E-step: scores = sum_v weight_v softmax(X_v W_v' + b_v) + sum_u weight_u Y_u.

A row's softmax spans several tiles of the product. So the first kernel finishes each tile on its own, as
exp(logit - tile's maximum), and the second scales the tiles to their share of the row while it adds up the models.
In between, the exponentials are 16-bit fixed point: scores are sums, so only their absolute error counts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from .blocks import LOWEST, load_potentials, load_tile, model_features, multiply_add, store_tile, tile_rows
from .tiles import CLASS_STEP, E_STEP, cdiv, narrowest

INT16_ONE = tl.constexpr(32767)
FUSED_ELEMENTS = 1024  # in a tile of the second kernel


@triton.jit
def _gaussian_tiles(
    features: tl.tensor,
    offsets: tl.tensor,  # [V + 1], where each model's features start in a row of all of them
    slopes: tl.tensor,  # [V, K, padded_width], each row over its scale
    scales: tl.tensor,  # [V, K]
    intercepts: tl.tensor,  # [V, K]
    penalties: tl.tensor | None,  # [V, K], at each row's label
    labels: tl.tensor,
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
    if penalties is not None:
        label = tl.load(labels + tl.minimum(row, rows - 1))[:, None]
        logits -= tl.where(label == column[None, :], tl.load(penalties + model * classes + label), 0)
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


@triton.jit(do_not_specialize=["visual_models", "semantic_models", "bonus_count"])
def _fuse(
    exponentials: tl.tensor,
    summaries: tl.tensor,
    semantic: tl.tensor,  # [U, N, stride]
    weights: tl.tensor,
    factors: tl.tensor | None,  # [U, stride]
    totals: tl.tensor | None,  # [U, N], the rows' sums under those factors
    bonus_classes: tl.tensor | None,  # [N, bonus_count]
    bonuses: tl.tensor | None,
    scores: tl.tensor,  # [N, stride]
    row_potentials: tl.tensor,  # [N], minus each row's largest score
    votes: tl.tensor,  # [V, N]
    visual: tl.tensor | None,  # [V, N, stride]
    rows: int,
    classes: int,
    stride: int,
    visual_models: int,
    semantic_models: int,
    bonus_count: int,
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
            if factors is not None:
                total = tl.load(totals + u * long_rows + row[:, None], row[:, None] < rows, 1)
                posterior *= tl.load(factors + u * stride + column[None, :], column[None, :] < stride, 0)
                posterior *= 1 / tl.maximum(total, 1e-30)
            fused += posterior * tl.load(weights + visual_models + u)
        if bonuses is not None:
            for j in range(bonus_count):
                at, inside = row[:, None] * bonus_count + j, row[:, None] < rows
                here = tl.load(bonus_classes + at, inside, 0) == column[None, :]
                fused += tl.where(here, tl.load(bonuses + at, inside, 0), 0)
        store_tile(scores, row, column, rows, stride, fused)
        peaks = tl.maximum(peaks, fused)
    tl.store(row_potentials + row, -tl.max(peaks, 1), row < rows)


class Tiled(NamedTuple):
    """The mixtures' posteriors, each tile still on its own scale."""

    exponentials: Tensor
    summaries: Tensor
    classes: int
    tile_classes: int


def gaussian_tiles(
    features: Tensor, offsets: Tensor, slopes: Tensor, intercepts: Tensor, penalties: Tensor | None, labels: Tensor
) -> Tiled:
    (models, classes, width), rows = slopes.shape, len(labels)
    tile, stride = narrowest(E_STEP[features.dtype], classes), cdiv(classes, CLASS_STEP) * CLASS_STEP
    tiles = cdiv(classes, tile.columns)
    # Each class's slopes are scaled to a largest value of 1, well inside float16's range.
    scales = torch.linalg.vector_norm(slopes, torch.inf, dim=2, keepdim=True).clamp_(min=1e-30)
    operands = torch.div(slopes, scales, out=features.new_empty(slopes.shape))
    storage = torch.int16 if features.dtype == torch.float16 else torch.float32
    exponentials = slopes.new_empty((models, rows, stride), dtype=storage)
    summaries = slopes.new_empty(models, tiles, 3, rows)
    penalties = None if penalties is None else penalties.contiguous()
    _gaussian_tiles[cdiv(rows, tile.rows) * tiles, models](
        *(features, offsets, operands, scales, intercepts.contiguous(), penalties, labels, exponentials, summaries),
        *(rows, classes, stride, width, tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return Tiled(exponentials, summaries, classes, tile.columns)


def fuse(
    tiled: Tiled,
    semantic: Tensor,
    weights: Tensor,
    factors: Tensor | None,
    bonus_classes: Tensor | None,
    bonuses: Tensor | None,
    scores: Tensor,
    row_potentials: Tensor,
    votes: Tensor,
    visual: Tensor | None,
) -> None:
    (models, rows, stride), strip_rows = tiled.exponentials.shape, FUSED_ELEMENTS // tiled.tile_classes
    totals = None
    if factors is not None:
        factors = pad(factors, (0, stride - tiled.classes))
        totals = torch.stack([posterior @ factor for posterior, factor in zip(semantic, factors, strict=True)])
    _fuse[cdiv(rows, strip_rows),](
        *(tiled.exponentials, tiled.summaries, semantic, weights, factors, totals, bonus_classes, bonuses),
        *(scores, row_potentials, votes, visual, rows, tiled.classes, stride, models, len(semantic)),
        *(0 if bonuses is None else bonuses.shape[1], strip_rows, tiled.tile_classes),
        maxnreg=96,  # left to itself, the assembler spills a few registers to fit one more block
    )
