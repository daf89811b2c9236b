"""The back end on the Triton kernels of kernels/. No step of a block waits for the device."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from sota_fast.backends import choose, load, reference
from sota_fast.backends.ascent import ascend
from sota_fast.backends.block import TIE, Block, Bonuses, Scoring, Totals
from sota_fast.backends.columns import LEAST_MASS, Columns
from sota_fast.backends.transport import Answers, Gaussians, Problems
from sota_fast.kernels import assignment, gaussian, score, sinkhorn, statistics, tiles
from sota_fast.tensors import round_up


class DeviceColumns(Columns):
    """Keeps the stop rule on the device: every round is launched, and those after the last return at once."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.active = torch.zeros(self.limit + 1, dtype=torch.int32, device=self.potentials.device)
        self.active[:1].fill_(1)

    def rescale(self, parts: Tensor) -> bool:
        state = self.log_targets, self.bound, self.potentials, self.previous, self.masses, self.active
        sinkhorn.rescale(parts, *state, self.round, LEAST_MASS)
        self.round += 1
        return self.round < self.limit

    def merge(self, parts: Tensor, over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
        moved = self.active[self.round + 1 : self.round + 2]
        merged = over_ranks(torch.cat([parts.sum(0), moved.to(parts.dtype)]))
        moved.copy_(merged[-1:] > 0)
        return merged[None, :-1]

    def has_stopped(self) -> bool:
        return not self.active[self.round]

    def rounds_run(self) -> Tensor:
        return self.active[:-1].sum()


class TritonBlock(Block):
    columns_type = DeviceColumns
    load_elements = 1 << 26
    class_step = tiles.CLASS_STEP
    score_copies = 5
    caches = ("packed",)

    @cached_property
    def sweeps(self) -> sinkhorn.Sweep:
        return sinkhorn.Sweep(self.scores[None], self.row_scaling, self.layout.classes)

    def allocate_features(self) -> list[Tensor]:
        widths = [round_up(width, tiles.WIDTH_STEP) for width in self.layout.widths]
        if not hasattr(self, "offsets"):  # the copy waits for the device
            self.offsets = torch.tensor([0, *accumulate(widths)], dtype=torch.int32, device=self.layout.device)
        self.packed = self.empty(self.rows * sum(widths), dtype=torch.float32 if self.layout.precise else torch.float16)
        if tuple(widths) != self.layout.widths:
            self.packed.zero_()
        return [part.view(self.rows, -1) for part in self.packed.split([self.rows * width for width in widths])]

    def _packed(self) -> Tensor:
        _ = self.features
        return self.packed

    def fuse(self, scoring: Scoring, bonuses: Bonuses | None) -> None:
        tiled = score.gaussian_tiles(self._packed(), self.offsets, *scoring[:2], scoring.penalties, self.labels)
        outputs = self.scores, self.row_scaling, self.votes, self.visual if self.layout.keep_visual else None
        score.fuse(tiled, self.semantic, scoring.weights, scoring.factors, *(bonuses or (None, None)), *outputs)

    def log_column_sums(self) -> Tensor:
        return sinkhorn.log_column_sums(self.scores, self.row_scaling, self.layout.classes)

    def sweep(self, columns: Columns) -> Tensor:
        assert isinstance(columns, DeviceColumns)
        state = columns.potentials, columns.previous, columns.active, columns.round, columns.tolerance
        return self.sweeps(self.scores, *state)

    def statistics(self, columns: Columns, totals: Totals) -> None:
        plan = self.scores, columns.potentials, TIE
        self.labels, sums = statistics.statistics(self._packed(), self.offsets, *plan, totals.shape[2])
        totals.add(self.sweeps.parts.sum(0), sums)


block_type = TritonBlock


def solve_transport(problems: Problems) -> Answers:
    return ascend(problems, sinkhorn.weighted_sweep)


def assign(cost: Tensor) -> Tensor:
    if len(cost) <= assignment.MOST_POINTS:
        return assignment.assign(cost)
    host_backend, host = choose("auto", None, torch.device("cpu"))
    return load(host_backend).assign(cost.to(host)).to(cost.device)


def log_densities(x: Tensor, gaussians: Gaussians) -> Tensor:
    if x.dtype == torch.float64:
        return reference.log_densities(x, gaussians)
    if gaussians.factor is not None:
        x, gaussians = gaussians.whiten(x), gaussians._replace(centre=torch.zeros_like(gaussians.centre))
    return gaussian.log_densities(x, *gaussians[:4])
