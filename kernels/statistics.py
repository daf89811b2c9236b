"""The M-step: the plan T = softmax(scores + g) by rows, its argmax, and T'X for every model on tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .blocks import load_potentials, load_tile, model_features, multiply_add, row_softmax, store_tile, tile_rows
from .tiles import M_STEP, STRIPS, cdiv, narrowest, row_parts

PLAN_SCALE = tl.constexpr(2.0**15)  # keeps entries down to 2e-9 among float16's normal numbers


@triton.jit
def _plan(
    scores: tl.tensor,
    g: tl.tensor,
    plan: tl.tensor,  # [N, stride]
    labels: tl.tensor,
    tie: float,
    rows: int,
    classes: int,
    stride: int,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    row = tile_rows(tl.program_id(0), ROWS)
    peak, total = row_softmax(scores, g, row, rows, classes, stride, CLASSES)
    best = tl.full((ROWS, CLASSES), -float("inf"), tl.float32)  # the largest score among tied entries, lane by lane
    best_class = tl.zeros((ROWS, CLASSES), tl.int32)
    for first in range(0, classes, CLASSES):
        column = first + tl.arange(0, CLASSES)
        score = load_tile(scores, row, column, rows, stride)
        exponential = tl.exp(score + load_potentials(g, column, classes) - peak[:, None])
        store_tile(plan, row, column, rows, stride, exponential * (1 / total * PLAN_SCALE)[:, None])
        better = (exponential >= 1 - tie) & (score > best)
        best, best_class = tl.where(better, score, best), tl.where(better, column[None, :], best_class)
    label = tl.min(tl.where(best == tl.max(best, 1, keep_dims=True), best_class, classes), 1)
    tl.store(labels + row, label, row < rows)


@triton.jit(do_not_specialize=["steps"])
def _weighted_sums(
    features: tl.tensor,
    offsets: tl.tensor,
    plan: tl.tensor,
    parts: tl.tensor,  # [programs, V, K, padded_width]
    steps: int,  # of DEPTH rows, for each program
    rows: int,
    classes: int,
    stride: int,
    padded_width: int,
    FEATURES: tl.constexpr,
    CLASSES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    model, part, tiles = tl.program_id(1), tl.program_id(2), tl.cdiv(classes, CLASSES)
    column = tl.program_id(0) % tiles * CLASSES + tl.arange(0, CLASSES)
    first_feature = tl.program_id(0) // tiles * FEATURES
    feature = first_feature + tl.arange(0, FEATURES)
    x, width = model_features(features, offsets, model, rows)
    sums = tl.zeros((FEATURES, CLASSES), tl.float32)
    if first_feature < width:
        for step in range(part * steps, tl.minimum((part + 1) * steps, tl.cdiv(rows, DEPTH))):
            row = tile_rows(step, DEPTH)
            transposed = tl.trans(load_tile(x, row, feature, rows, width))
            sums = multiply_add(transposed, load_tile(plan, row, column, rows, stride), sums)
    out = parts + (part * tl.num_programs(1) + model).to(tl.int64) * classes * padded_width
    store_tile(out, column.to(tl.int64), feature, classes, padded_width, tl.trans(sums) * (1 / PLAN_SCALE))


def statistics(
    features: Tensor, offsets: Tensor, scores: Tensor, g: Tensor, tie: float, padded_width: int
) -> tuple[Tensor, Tensor]:
    """Labels [N] and T'X [V, K, padded_width]. Entries within `tie` of a row's largest tie; the larger score wins."""
    (rows, stride), classes, models = scores.shape, len(g), len(offsets) - 1
    plan, labels = features.new_empty(scores.shape), scores.new_empty(rows, dtype=torch.int32)
    strip = narrowest(STRIPS, classes)
    _plan[cdiv(rows, strip.rows),](
        scores, g, plan, labels, tie, rows, classes, stride, strip.rows, strip.columns, num_warps=strip.warps
    )
    tile = narrowest(M_STEP[features.dtype], classes)
    tiles, steps = cdiv(classes, tile.columns) * (padded_width // tile.rows), cdiv(rows, tile.depth)
    parts = scores.new_empty(row_parts(scores.device, cdiv(steps, 4), tiles * models, 6), models, classes, padded_width)
    _weighted_sums[tiles, models, len(parts)](
        *(features, offsets, plan, parts, cdiv(steps, len(parts))),
        *(rows, classes, stride, padded_width, tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return labels, parts.sum(0)
