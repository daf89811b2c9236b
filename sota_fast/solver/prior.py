"""The potentials under which a plan's columns meet a prior: Sinkhorn to convergence, on the fused scores."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sota_fast.backends import BackendName
from sota_fast.backends.ascent import Ascent
from sota_fast.backends.dual import Dual, Point
from sota_fast.backends.reference import LEAST_EXPONENT
from sota_fast.backends.transport import Problems
from sota_fast.solver.knowledge import PRIOR_TOLERANCE, Knowledge
from sota_fast.solver.rows import Rows
from sota_fast.tensors import widest_float
from sota_fast.transport.sinkhorn import MAX_ROUNDS, solve_problems

TOLERANCE = PRIOR_TOLERANCE / 4


def prior_potentials(
    rows: Rows, knowledge: Knowledge, room: Tensor, start: Tensor, span: float, backend: BackendName | None
) -> Tensor:
    """For the images whose class is not known, which are to fill `room` [K]. No row's scores span more than `span`.

    With a `backend`, all scores are copied into one matrix for it.
    """
    unknown = knowledge.spread(0, rows.full(1, rows.local, dtype=torch.bool))
    settings = None, None, (room / room.sum())[None], start[None], 1.0, math.inf, math.inf, TOLERANCE, MAX_ROUNDS
    if backend is not None:
        cost = rows.collect(lambda block: block.scores)[unknown, : len(room)].neg_()
        answers = solve_problems(Problems(cost[None], *settings), backend)
    else:
        coarse = 4 * span * torch.finfo(room.dtype).eps > TOLERANCE
        cost = rows.full(0, 1, 1, len(room), dtype=widest_float(room.device) if coarse else None)
        answers = Ascent(
            _DualOfBlocks(Problems(cost, *settings), rows, unknown, rows.count - knowledge.count, span)
        ).answers()
    answers.warn_unless_solved(TOLERANCE, stacklevel=6)
    return answers.g[0].to(room.dtype) + room.log()


class _DualOfBlocks(Dual):
    """To `Dual` it is a problem with one row, whose sums are the means over all blocks' unknown rows."""

    def __init__(self, problems: Problems, rows: Rows, unknown: Tensor, count: int, span: float) -> None:
        super().__init__(problems, self._sweep)
        self.rows, self.unknown, self.count = rows, unknown, count
        self.range.fill_(span)

    def _plans(self, offsets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each block's rows of the plan [B, K], and their log-sum-exp [B] less a constant."""
        for block in self.rows:
            scores = block.scores[self.unknown[block.start : block.start + block.rows], : offsets.shape[1]].to(
                offsets.dtype
            )
            exponents = scores.sub_(scores.amax(1, keepdim=True)).div_(self.eps).add_(offsets)
            peaks = exponents.amax(1, keepdim=True)
            plan = exponents.sub_(peaks).clamp_(min=LEAST_EXPONENT).exp_()
            sums = plan.sum(1, keepdim=True)
            yield plan.div_(sums), (peaks.to(self.b.dtype) + sums.log())[:, 0]

    def _sweep(self, scores: Tensor, offsets: Tensor, log_weights: Tensor, slack: float) -> tuple[Tensor, Tensor]:
        totals = self.b.new_zeros(1 + offsets.shape[1])
        for plan, log_sums in self._plans(offsets):
            totals[0] += log_sums.sum()
            totals[1:] += plan.sum(0)
        means = self.rows.team.sum(totals)[None] / self.count
        return means[:, :1], means[:, 1:].where(self.b > 0, 0)

    def curvature(self, point: Point) -> Tensor:
        total = self.b.new_zeros(self.b.shape[1], self.b.shape[1])
        for plan, _ in self._plans(self._offsets(point.u)[0]):
            soft = torch.threshold_(plan, 1e-18, 0)
            total += soft.T @ soft
        return self.rows.team.sum(total)[None] / self.count
