"""The dual of a batch of entropic transport problems, as a function of the column potentials. Twin of csrc/dual.h.

The plan is a_i b_j exp((f_i + g_j - cost_ij) / eps), with f the best answer to g. Potentials are in units of eps here:
u = g / eps. A marginal with KL penalty rho is met only in part; an infinite penalty makes it a constraint.
Matrices keep the cost's type, and vectors are float64.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sota_fast.backends.transport import Problems, Status
from sota_fast.tensors import widest_float

# (scores [B, N, M], offsets [B, M], log_weights [B, N], slack) -> (log_sums [B, N], masses [B, M]), where log_sums are
# the rows' log-sum-exp of scores + offsets, and masses the column sums once each row is scaled to
# exp(log_weights + slack log_sums).
WeightedSweep = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]


class Point(NamedTuple):
    u: Tensor  # [B, M]
    masses: Tensor  # [B, M], the plan's column sums
    targets: Tensor  # [B, M], what they are at the optimum for this u
    log_sums: Tensor  # [B, N], of b_j exp(u_j - (cost_ij - least_i) / eps) over j
    value: Tensor  # [B, 1], over eps and less a constant
    error: Tensor  # [B, 1], L1 as a share of the targets' total
    noise: Tensor  # [B, 1], how far rounding may move an exponent

    def where(self, keep: Tensor, other: "Point") -> "Point":
        return Point(*(ours.where(keep, theirs) for ours, theirs in zip(self, other, strict=True)))


class Dual:
    def __init__(self, problems: Problems, sweep: WeightedSweep) -> None:
        self.problems, self.sweep = problems, sweep
        self.cost = problems.cost if problems.which is None else problems.cost[problems.which]
        self.rounding = torch.finfo(self.cost.dtype).eps
        self.least_mass = 1e-30 if self.cost.dtype == torch.float32 else 1e-290
        self.balanced = math.isinf(problems.row_penalty) and math.isinf(problems.column_penalty)
        a, b = self._weights(problems.a, self.cost.shape[1]), self._weights(problems.b, self.cost.shape[2])
        self.mass = a.sum(1, keepdim=True)
        self.a, self.b = a / self.mass, b / (b.sum(1, keepdim=True) if self.balanced else self.mass)
        self.log_a, self.log_b = self.a.log(), (self.b * self.mass).log()
        # Each row's least cost is taken off before scaling, so that a large common cost loses no digits.
        self.least = self.cost.amin(2)
        self.range = (self.cost.amax(2) - self.least).amax(1, keepdim=True)
        self.forbids = not self.range.isfinite().all()

    def inspect(self) -> Tensor:
        """Each problem's status [B, 1]: UNFINISHED, unless its cost rules out a solution."""
        status = torch.full_like(self.mass, Status.UNFINISHED)
        if not self.forbids:
            return status
        sound = (self.least > -math.inf).all(1, keepdim=True)
        self.least = self.least.nan_to_num(posinf=0)
        self.range = (self.cost.nan_to_num(posinf=-math.inf).amax(2) - self.least).amax(1, keepdim=True).clamp(min=0)
        allowed = (self.cost < math.inf) & (self.a > 0)[..., None] & (self.b > 0)[:, None]
        for penalty, weights, axis in (self.problems.row_penalty, self.a, 2), (self.problems.column_penalty, self.b, 1):
            if math.isinf(penalty):
                status[((weights > 0) & ~allowed.any(axis)).any(1)] = Status.NO_SOLUTION
        return status.where(sound, Status.NOT_A_NUMBER)

    def set_eps(self, eps: float) -> None:
        self.eps = eps
        self.row_slack, self.column_slack = eps / (self.problems.row_penalty + eps), eps / self.problems.column_penalty
        self.scores = (self.least[..., None] - self.cost).mul_(1 / eps)
        self.shifts = self.least.to(self.a.dtype) / eps

    def evaluate(self, u: Tensor) -> Point:
        offsets, lift = self._offsets(u)
        log_weights = self.log_a + self.row_slack * (lift - self.shifts) if self.row_slack else self.log_a
        log_sums, masses = self.sweep(self.scores, offsets, log_weights.to(offsets.dtype), self.row_slack)
        log_sums, masses = log_sums + lift, masses.to(u.dtype).clamp(min=self.least_mass)
        # A constrained row's least cost would only add a constant to the value.
        gains = _softened(log_sums - self.shifts, self.row_slack) if self.row_slack else log_sums
        value = _weighted_sum(self.b, _softened(u, -self.column_slack)) - _weighted_sum(self.a, gains)
        targets = self.b * (-self.column_slack * u).exp() if self.column_slack else self.b
        targets = targets.clamp(min=self.least_mass)
        error = (targets - masses).abs().sum(1, keepdim=True) / targets.sum(1, keepdim=True)
        return Point(u, masses, targets, log_sums, value, error, self.rounding * (1 + offsets.amax(1, keepdim=True)))

    def translated(self, point: Point) -> Point:
        """With the best constant added to u, which needs no pass. Rounds find it slowly where a penalty is large."""
        if self.balanced:
            return point
        shift = (point.targets.sum(1, keepdim=True) / point.masses.sum(1, keepdim=True)).log()
        shift /= self.row_slack + self.column_slack
        masses, targets = (
            point.masses * (self.row_slack * shift).exp(),
            point.targets * (-self.column_slack * shift).exp(),
        )
        return point._replace(u=point.u + shift, masses=masses, targets=targets, log_sums=point.log_sums + shift)

    def is_infeasible(self, point: Point) -> Tensor:
        """No plan costs more than this, so a dual above it proves that there is none."""
        if not (self.forbids and self.balanced):
            return torch.zeros_like(point.value, dtype=torch.bool)
        entropy = -_weighted_sum(self.b, self.log_b)
        return point.value > self.range / self.eps + entropy + 1 + point.noise

    def rows_and_masses(self, point: Point) -> tuple[Tensor, Tensor]:
        """The plan's rows, each scaled to 1 [B, N, M], and their masses [B, N] as shares of a's total."""
        rows = (self.scores + self._offsets(point.u)[0][:, None]).softmax(2)
        masses = self.a * (self.row_slack * (point.log_sums - self.shifts)).exp() if self.row_slack else self.a
        return rows.nan_to_num_() if self.forbids else rows, masses

    def curvature(self, point: Point) -> Tensor:
        """[B, M, M]: the part of the dual's Hessian that couples the columns."""
        rows, masses = self.rows_and_masses(point)
        rows *= ((1 - self.row_slack) * masses).sqrt().to(rows.dtype)[..., None]
        rows = torch.threshold_(rows, 1e-18, 0)  # keeps subnormal numbers out of the product
        return rows.mT @ rows

    def answer(self, point: Point) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The plan, f, g, <plan, cost> [B, 1] and the regularised value [B, 1]."""
        rows, masses = self.rows_and_masses(point)
        plan = rows.mul_((masses * self.mass).to(rows.dtype)[..., None])
        spent = plan * (self.cost.nan_to_num(posinf=0) if self.forbids else self.cost)
        value = point.value - 1 + self.mass * self.b.sum(1, keepdim=True)
        if not self.row_slack:
            value = value + _weighted_sum(self.a, self.shifts)
        f, g = (1 - self.row_slack) * self.eps * (self.shifts - point.log_sums), self.eps * point.u
        cost = spent.sum(2).sum(1, keepdim=True, dtype=value.dtype)
        return plan, f.to(plan.dtype), g.to(plan.dtype), cost, value * self.eps * self.mass

    def _weights(self, given: Tensor | None, size: int) -> Tensor:
        dtype = widest_float(self.cost.device)
        return self.cost.new_full((len(self.cost), size), 1 / size, dtype=dtype) if given is None else given.to(dtype)

    def _offsets(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """u + log b in the matrices' type, less what its entries have in common; and that part."""
        offsets = u + self.log_b
        lift = (offsets.amax(1, keepdim=True) + offsets.nan_to_num(neginf=math.inf).amin(1, keepdim=True)) / 2
        return (offsets - lift).to(self.cost.dtype), lift


def _softened(x: Tensor, k: float) -> Tensor:
    """(e^(k x) - 1) / k, which is x at k = 0: what a relaxed marginal puts in the place of a potential."""
    return (k * x).expm1() / k if k else x


def _weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    return (weights * values).where(weights > 0, 0).sum(1, keepdim=True)
