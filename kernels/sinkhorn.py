"""Log-domain Sinkhorn steps on a matrix of scores: the plan is exp(scores_ij + f_i + g_j).

A round is one pass over the scores and two launches. `sweep` scales each row to 1 and adds it to partial column sums;
`rescale` adds those up in a fixed order and moves g. Round r runs only if active[r] is set, and sets active[r + 1] if
the plan moved, so the host launches every round and never has to ask whether the loop has stopped.
"""

import triton
import triton.language as tl
from torch import Tensor

from .blocks import LOWEST, load_potentials, load_tile, row_softmax, tile_rows
from .tiles import STRIPS, WHOLE_ROWS, cdiv, narrowest, row_parts

RESCALE_PARTS, RESCALE_COLUMNS = 256, 16


@triton.jit
def _log_column_sums(
    scores: tl.tensor,
    f: tl.tensor,
    parts: tl.tensor,  # [programs, K]
    rows: int,
    columns: int,
    stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    peaks = tl.full((ROWS, COLUMNS), LOWEST, scores.dtype.element_ty)
    totals = tl.zeros((ROWS, COLUMNS), scores.dtype.element_ty)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tile_rows(tile, ROWS)
        shift = tl.load(f + row[:, None], row[:, None] < rows, other=-float("inf"))
        exponent = load_tile(scores, row, column, rows, stride) + shift
        ratio = tl.exp(-tl.abs(exponent - peaks))  # one exponential serves whichever is the larger
        totals = tl.where(exponent > peaks, totals * ratio + 1, totals + ratio)
        peaks = tl.maximum(peaks, exponent)
    peak = tl.max(peaks, 0)
    total = tl.sum(totals * tl.exp(peaks - peak[None, :]), 0)
    tl.store(parts + tl.program_id(0).to(tl.int64) * columns + column, peak + tl.log(total), column < columns)


@triton.jit(do_not_specialize=["number"])
def _row_potentials(
    scores: tl.tensor,
    g: tl.tensor,
    f: tl.tensor,
    active: tl.tensor,
    number: int,
    rows: int,
    columns: int,
    stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first half of a round, for rows too long to hold."""
    if tl.load(active + number) != 0:
        row = tile_rows(tl.program_id(0), ROWS)
        peak, total = row_softmax(scores, g, row, rows, columns, stride, COLUMNS)
        tl.store(f + (number + 1) % 2 * rows + row, -peak - tl.log(total), row < rows)


@triton.jit(do_not_specialize=["number"])
def _sweep(
    scores: tl.tensor,
    g: tl.tensor,
    old_g: tl.tensor,
    f: tl.tensor,  # [2, N]: a round reads one half and writes the other
    parts: tl.tensor,  # [programs, K]
    active: tl.tensor,
    number: int,
    tolerance: float,
    rows: int,
    columns: int,
    stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HOLDS_ROWS: tl.constexpr,
) -> None:
    if tl.load(active + number) != 0:
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        offset, old_offset = load_potentials(g, column, columns), load_potentials(old_g, column, columns)
        old_f, new_f = f + number % 2 * rows, f + (number + 1) % 2 * rows
        masses = tl.zeros((ROWS, COLUMNS), scores.dtype.element_ty)
        moved = tl.zeros((ROWS, COLUMNS), scores.dtype.element_ty)
        for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
            row = tile_rows(tile, ROWS)
            at, inside = row[:, None], row[:, None] < rows
            score = load_tile(scores, row, column, rows, stride)
            old_plan = tl.exp(score + old_offset + tl.load(old_f + at, inside, other=-float("inf")))
            if HOLDS_ROWS:
                peak = tl.max(score + offset, 1, keep_dims=True)
                plan = tl.exp(score + offset - peak)
                total = tl.sum(plan, 1, keep_dims=True)
                plan *= tl.where(inside, 1 / total, 0)
                tl.store(new_f + at, -peak - tl.log(total), inside)
            else:
                plan = tl.exp(score + offset + tl.load(new_f + at, inside, other=-float("inf")))
            masses += plan
            moved = tl.maximum(moved, tl.abs(plan - old_plan))
        tl.store(parts + tl.program_id(0).to(tl.int64) * columns + column, tl.sum(masses, 0), column < columns)
        if tl.max(moved) >= tolerance:
            tl.store(active + number + 1, 1)  # every program that writes here writes the same


@triton.jit(do_not_specialize=["number", "limit", "count"])
def _rescale(
    parts: tl.tensor,
    log_targets: tl.tensor,
    bound: tl.tensor,
    g: tl.tensor,
    old_g: tl.tensor,
    masses: tl.tensor,
    active: tl.tensor,
    number: int,
    limit: int,
    count: int,
    columns: int,
    least_mass: float,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if tl.load(active + number) != 0:
        column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        inside = column < columns
        totals = tl.zeros((PARTS, COLUMNS), parts.dtype.element_ty)
        for tile in range(tl.cdiv(count, PARTS)):
            totals += load_tile(parts, tile_rows(tile, PARTS), column, count, columns)
        potential = tl.load(g + column, inside, other=0)
        mass = tl.sum(totals, 0)
        tl.store(masses + column, mass, inside)
        tl.debug_barrier()  # several threads read each potential
        if (tl.load(active + number + 1) != 0) & (number + 1 < limit):
            step = tl.load(log_targets + column, inside, other=0) - tl.log(tl.maximum(mass, least_mass))
            tl.store(old_g + column, potential, inside)
            tl.store(g + column, tl.clamp(potential + step, -tl.load(bound), tl.load(bound)), inside)


def log_column_sums(scores: Tensor, f: Tensor, columns: int) -> Tensor:
    """log sum_i exp(scores_ij + f_i) as [K], exact for a column whose entries would all underflow."""
    (rows, stride), tile = scores.shape, narrowest(STRIPS, columns)
    tiles = cdiv(columns, tile.columns)
    parts = scores.new_empty(row_parts(scores.device, cdiv(rows, tile.rows), tiles, 6), columns)
    _log_column_sums[len(parts), tiles](
        scores, f, parts, rows, columns, stride, tile.rows, tile.columns, num_warps=tile.warps
    )
    return parts.logsumexp(0)


class Sweep:
    """The rounds on one matrix. `parts` keeps the column sums of the last round that ran."""

    def __init__(self, scores: Tensor, f: Tensor, columns: int) -> None:
        self.scores, self.f, self.sizes = scores, f, (len(scores), columns, scores.shape[1])
        self.holds_rows = columns <= WHOLE_ROWS[-1].columns
        self.tile = narrowest(WHOLE_ROWS if self.holds_rows else STRIPS, columns)
        self.row_tiles, tiles = cdiv(len(scores), self.tile.rows), cdiv(columns, self.tile.columns)
        self.grid = row_parts(scores.device, self.row_tiles, tiles, 5), tiles
        self.parts = scores.new_empty(self.grid[0], columns)

    def __call__(self, g: Tensor, old_g: Tensor, active: Tensor, number: int, tolerance: float) -> Tensor:
        shape = *self.sizes, self.tile.rows, self.tile.columns
        if not self.holds_rows:
            _row_potentials[self.row_tiles,](self.scores, g, self.f, active, number, *shape, num_warps=self.tile.warps)
        _sweep[self.grid](
            *(self.scores, g, old_g, self.f, self.parts, active, number, tolerance, *shape, self.holds_rows),
            num_warps=self.tile.warps,
        )
        return self.parts


def rescale(
    parts: Tensor,
    log_targets: Tensor,
    bound: Tensor,
    g: Tensor,
    old_g: Tensor,
    masses: Tensor,
    active: Tensor,
    number: int,
    least_mass: float,
) -> None:
    """End round `number` of len(active) - 1: add `parts` up into `masses` and, if another round follows, move g."""
    _rescale[cdiv(len(g), RESCALE_COLUMNS),](
        *(parts, log_targets, bound, g, old_g, masses, active, number, len(active) - 1, *parts.shape, least_mass),
        *(RESCALE_PARTS, RESCALE_COLUMNS),
    )
