"""The back end on the Triton kernels of kernels/. No step of a block waits for the device."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from sota_fast.backends import choose, load, reference
from sota_fast.backends.ascent import ascend
from sota_fast.backends.block import TIE, Block, Bonuses, Layout, Matrix, Scoring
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

    def rounds_run(self) -> Tensor:
        return self.active[:-1].sum()


class TritonBlock(Block):
    columns_type = DeviceColumns
    load_elements = 1 << 26
    class_step = tiles.CLASS_STEP

    def __init__(self, features: Sequence[Matrix], logits: Sequence[Matrix], span: slice, layout: Layout) -> None:
        super().__init__(features, logits, span, layout)
        self.row_potentials = self.empty(2, self.rows)
        self.sweeps = sinkhorn.Sweep(self.scores[None], self.row_potentials, layout.classes)

    def allocate_features(self) -> list[Tensor]:
        widths = [round_up(width, tiles.WIDTH_STEP) for width in self.layout.widths]
        self.offsets = torch.tensor([0, *accumulate(widths)], dtype=torch.int32, device=self.layout.device)
        self.packed = self.empty(self.rows * sum(widths), dtype=torch.float32 if self.layout.precise else torch.float16)
        if tuple(widths) != self.layout.widths:
            self.packed.zero_()
        return [part.view(self.rows, -1) for part in self.packed.split([self.rows * width for width in widths])]

    def score(self, scoring: Scoring, bonuses: Bonuses | None = None) -> None:
        tiled = score.gaussian_tiles(self.packed, self.offsets, *scoring[:2], scoring.penalties, self.labels)
        outputs = self.scores, self.row_potentials, self.votes, self.visual if self.layout.keep_visual else None
        score.fuse(tiled, self.semantic, scoring.weights, scoring.factors, *(bonuses or (None, None)), *outputs)

    def log_column_sums(self) -> Tensor:
        return sinkhorn.log_column_sums(self.scores, self.row_potentials, self.layout.classes)

    def sweep(self, columns: Columns) -> Tensor:
        assert isinstance(columns, DeviceColumns)
        return self.sweeps(columns.potentials, columns.previous, columns.active, columns.round, columns.tolerance)

    def statistics(self, columns: Columns) -> tuple[Tensor, Tensor]:
        self.labels, sums = statistics.statistics(
            self.packed, self.offsets, self.scores, columns.potentials, TIE, self.squares.shape[1]
        )
        return self.sweeps.parts.sum(0), sums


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
