"""Entropic transport by ascent of the dual, for back ends that supply one round. Twin of csrc/transport.h.

Sinkhorn's rounds are cheap, but slow to move mass between parts of the problem that the plan barely links. Two things
cut their number to a few dozen at any eps:
- Stages. A small eps is reached through larger ones, each solved roughly, so that potentials never have far to go.
- Damped Newton steps on the short side take over once the rounds have slowed down.
"""

import math

import torch
from torch import Tensor

from sota_fast.backends.dual import Dual, Point, WeightedSweep
from sota_fast.backends.transport import Answers, Problems, Status

FIRST_STAGE = 100  # the first eps is at least the cost's range over this
STAGE_RATIO = 4
STAGE_ERROR = 0.05
WARM_ERROR = 0.2  # a warm start that is this close needs no stages
FIRST_DAMPING = 0.1  # times the error, as a share of the Hessian's diagonal
LONGEST_STEP = 10  # in units of eps; the quadratic model of an exponential holds no further
VALUE_ROUNDING = 1e-14  # of the sums that make up the dual
PATIENCE = 6  # steps without progress, with the error at rounding's level; five times as many above it
MOST_NEWTON_COLUMNS = 8192  # the Hessian is dense here


def ascend(problems: Problems, sweep: WeightedSweep) -> Answers:
    return Ascent(Dual(problems, sweep)).answers()


class Ascent:
    point: Point

    def __init__(self, dual: Dual) -> None:
        self.dual, self.status = dual, dual.inspect()
        self.rounds, self.sweeps = torch.zeros_like(self.status), 0  # each problem's, and the batch's
        self.damping, self.reach = torch.full_like(self.status, FIRST_DAMPING), torch.zeros_like(self.status)
        self.newton = False

    def answers(self) -> Answers:
        if self.status.max() < Status.NOT_A_NUMBER:
            self._run()
        if (worst := int(self.status.max())) >= Status.NOT_A_NUMBER:
            given = self.dual.problems.cost
            return Answers(given, given, given, self.status.T.expand(5, -1), worst)
        plan, f, g, cost, value = self.dual.answer(self.point)
        return Answers(plan, f, g, torch.cat([cost, value, self.point.error, self.rounds, self.status], 1).T, worst)

    def _run(self) -> None:
        dual, (*_, start, eps, _, _, tolerance, limit) = self.dual, self.dual.problems
        g = torch.zeros_like(dual.b) if start is None else start.to(dual.b.dtype)
        if start is not None:
            self._enter_stage(eps, g)
            if self.point.error.max() <= WARM_ERROR or limit == 1:
                return self._climb(tolerance, limit)
        stages = math.ceil(math.log(max(float(dual.range.max()) / (FIRST_STAGE * eps), 1), STAGE_RATIO))
        for stage in range(stages, 0, -1):
            if self.sweeps + 1 < limit:  # the last round is kept for the eps that was asked for
                self._enter_stage(eps * STAGE_RATIO**stage, g)
                self._climb(max(STAGE_ERROR, tolerance), limit - 1)
                if self.status.max() == Status.NO_SOLUTION:
                    return None
                g = self.point.u * dual.eps
        self._enter_stage(eps, g)
        return self._climb(tolerance, limit)

    def _enter_stage(self, eps: float, g: Tensor) -> None:
        self.dual.set_eps(eps)
        self.point = self.dual.evaluate(g / eps)
        self.rounds += 1
        self.sweeps += 1

    def _climb(self, tolerance: float, limit: int) -> None:
        best, idle = self.point.error, torch.zeros_like(self.status)
        while True:
            old = self.point
            stalled = (idle >= PATIENCE * torch.where(old.error > 4 * old.noise, 5, 1)) | ~old.error.isfinite()
            self.status = torch.where(stalled, Status.STALLED, Status.UNFINISHED).to(idle.dtype)
            self.status.masked_fill_(self.dual.is_infeasible(old), Status.NO_SOLUTION)
            active = self.status.masked_fill_(old.error <= tolerance, Status.SOLVED) == Status.UNFINISHED
            if self.sweeps >= limit or not active.any():
                return
            self.point = (self._newton_step() if self.newton else self._sinkhorn_step(tolerance)).where(active, old)
            self.rounds += active
            self.sweeps += 1
            error = self.point.error
            progress = (error < 0.9 * best) | ((error > 4 * old.noise) & (self.point.value > old.value))
            best, idle = best.minimum(error), (idle + 1).masked_fill_(progress, 0)

    def _sinkhorn_step(self, tolerance: float) -> Point:
        old = self.dual.translated(self.point)
        new = self.dual.evaluate(old.u + (old.targets / old.masses).log() / (1 + self.dual.column_slack))
        # Newton takes over if as many more such rounds as it costs would not be enough.
        columns = old.u.shape[1]
        expected = new.error * (new.error / old.error) ** (10 + columns / 32)
        self.newton = columns <= MOST_NEWTON_COLUMNS and bool((expected > tolerance).any())
        return new

    def _newton_step(self) -> Point:
        dual, old = self.dual, self.dual.translated(self.point)
        residual, damping = old.targets - old.masses, (self.damping * old.error).clamp(min=100 * dual.rounding)
        # With the logarithmic mean on the diagonal, a starved column gets Sinkhorn's step and not a far longer one.
        means = (residual / (old.targets / old.masses).log()).where(old.targets > 1.01 * old.masses, old.masses)
        diagonal = means * (1 + damping) + dual.column_slack * old.targets
        factor, failed = torch.linalg.cholesky_ex(diagonal.diag_embed().sub_(dual.curvature(old)))
        halfway = torch.linalg.solve_triangular(factor, residual[..., None], upper=False)
        step = torch.linalg.solve_triangular(factor.mT, halfway, upper=True)[..., 0]
        longest = self.reach.clamp(min=LONGEST_STEP)
        step = step.where(failed[:, None] == 0, 0).clamp(-longest, longest)

        new = dual.evaluate(old.u + step)
        gain, slope = new.value - old.value, (step * residual).sum(1, keepdim=True)
        noise = old.noise + VALUE_ROUNDING * (1 + old.value.abs())
        better = (gain > noise) | ((gain > -noise) & (new.error < old.error))
        self.damping = (self.damping / torch.where(gain > 0.4 * slope, 3, 1)).where(better, 16 * damping / old.error)
        self.reach = (gain > 0.9 * slope) * 2 * step.abs().amax(1, keepdim=True)  # the dual is still a straight line
        return new.where(better, self.point)
