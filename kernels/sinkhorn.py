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
    active: tl.tensor | None,
    number: int,
    rows: int,
    columns: int,
    stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first half of a round, for rows too long to hold. Its arguments are `_sweep`'s."""
    if _runs(active, number):
        row_tiles = tl.cdiv(rows, ROWS)
        problem, row = (tl.program_id(0) // row_tiles).to(tl.int64), tile_rows(tl.program_id(0) % row_tiles, ROWS)
        scores += problem * rows * stride
        peak, total = row_softmax(scores, g + problem * columns, row, rows, columns, stride, COLUMNS)
        tl.store(f + (problem * 2 + (number + 1) % 2) * rows + row, -peak - tl.log(total), row < rows)


@triton.jit
def _runs(active: tl.tensor | None, number: int) -> tl.tensor:
    return tl.load(active + number) != 0 if active is not None else number >= 0


@triton.jit(do_not_specialize=["number", "part_count"])
def _sweep(
    scores: tl.tensor,  # [B, N, stride]
    g: tl.tensor,  # [B, K]
    f: tl.tensor,  # [B, 2, N]: a round reads one half and writes the other
    parts: tl.tensor,  # [B, part_count, K]
    log_weights: tl.tensor | None,  # [B, N]; row i is scaled to exp(log_weights_i - slack f_i), not to 1
    slack: tl.tensor | None,
    old_g: tl.tensor | None,  # these three and `tolerance` are the classifier's stop rule
    active: tl.tensor | None,
    number: int,
    tolerance: float,
    part_count: int,
    rows: int,
    columns: int,
    stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HOLDS_ROWS: tl.constexpr,
) -> None:
    if _runs(active, number):
        problem = (tl.program_id(0) // part_count).to(tl.int64)
        scores += problem * rows * stride
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        offset = load_potentials(g + problem * columns, column, columns)
        old_f, new_f = f + (problem * 2 + number % 2) * rows, f + (problem * 2 + (number + 1) % 2) * rows
        masses = tl.zeros((ROWS, COLUMNS), scores.dtype.element_ty)
        if old_g is not None:
            old_offset, moved = load_potentials(old_g, column, columns), tl.zeros_like(masses)
        for tile in range(tl.program_id(0) % part_count, tl.cdiv(rows, ROWS), part_count):
            row = tile_rows(tile, ROWS)
            at, inside = row[:, None], row[:, None] < rows
            score = load_tile(scores, row, column, rows, stride)
            if HOLDS_ROWS:
                peak = tl.maximum(tl.max(score + offset, 1, keep_dims=True), LOWEST)
                plan = tl.exp(score + offset - peak)
                total = tl.sum(plan, 1, keep_dims=True)
                potential, factor = -peak - tl.log(total), 1 / total
                tl.store(new_f + at, potential, inside)
            else:
                potential, factor = tl.load(new_f + at, inside, other=0), 1
                plan = tl.exp(score + offset + tl.minimum(potential, -LOWEST))
            if log_weights is not None:
                factor *= tl.exp(tl.load(log_weights + problem * rows + at, inside, 0) - tl.load(slack) * potential)
            plan = tl.where(inside & (potential < float("inf")), plan * factor, 0)  # a row may allow no column
            masses += plan
            if old_g is not None:
                old_plan = tl.exp(score + old_offset + tl.load(old_f + at, inside, other=-float("inf")))
                moved = tl.maximum(moved, tl.abs(plan - old_plan))
        tl.store(parts + tl.program_id(0).to(tl.int64) * columns + column, tl.sum(masses, 0), column < columns)
        if active is not None:
            tl.store(active + number + 1, 1, tl.max(moved) >= tolerance)  # all that write here write the same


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
    """Rounds on scores of one shape [B, N, stride]. `parts` keeps the column sums of the last round that ran."""

    def __init__(self, scores: Tensor, f: Tensor, columns: int) -> None:
        (self.count, rows, stride), self.f = scores.shape, f
        self.holds_rows = columns <= WHOLE_ROWS[scores.dtype][-1].columns
        tile = narrowest(WHOLE_ROWS[scores.dtype], columns) if self.holds_rows else WHOLE_ROWS[scores.dtype][2]
        self.row_tiles, self.column_tiles = cdiv(rows, tile.rows), cdiv(columns, tile.columns)
        self.part_count = row_parts(scores.device, self.row_tiles, self.column_tiles * self.count, 5)
        self.parts = scores.new_empty(self.count * self.part_count, columns)
        self.shape, self.warps = (rows, columns, stride, tile.rows, tile.columns), tile.warps

    def __call__(
        self,
        scores: Tensor,
        g: Tensor,
        old_g: Tensor | None = None,
        active: Tensor | None = None,
        number: int = 0,
        tolerance: float = 0.0,
        weighting: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    ) -> Tensor:
        if not self.holds_rows:
            _row_potentials[self.count * self.row_tiles,](
                scores, g, self.f, active, number, *self.shape, num_warps=self.warps
            )
        _sweep[self.count * self.part_count, self.column_tiles](
            *(scores, g, self.f, self.parts, *weighting, old_g, active, number, tolerance, self.part_count),
            *(*self.shape, self.holds_rows),
            num_warps=self.warps,
            maxnreg=160,  # left to itself, the assembler can spill to stay at 128
        )
        return self.parts


def weighted_sweep(scores: Tensor, offsets: Tensor, log_weights: Tensor, slack: float) -> tuple[Tensor, Tensor]:
    """One round on a batch of stand-alone problems; see `WeightedSweep` in backends/ascent.py."""
    count, rows, columns = scores.shape
    sweep = Sweep(scores, scores.new_empty(count, 2, rows), columns)
    # As a tensor, since Triton would round a number to float32.
    parts = sweep(
        scores.contiguous(), offsets.contiguous(), weighting=(log_weights.contiguous(), scores.new_full((1,), slack))
    )
    return -sweep.f[:, 1], parts.view(count, -1, columns).sum(1)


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
