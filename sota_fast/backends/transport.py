"""What the back ends' stand-alone operations take and return, for a batch of B problems."""

import warnings
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from sota_fast.errors import ConvergenceWarning


class Gaussians(NamedTuple):
    """A point's log-density is bias - sum_d precisions_d (z_d - offsets_kd)^2 / 2, where factor z = x - centre."""

    centre: Tensor  # [B, D]
    precisions: Tensor  # [B, D]
    offsets: Tensor  # [B, K, D]
    bias: Tensor  # [B]
    factor: Tensor | None  # [B, D, D], lower triangular; None for the identity

    def whiten(self, x: Tensor) -> Tensor:
        """z [B, N, D]."""
        z = x - self.centre[:, None]
        return z if self.factor is None else torch.linalg.solve_triangular(self.factor.mT, z, upper=True, left=False)


class Status(IntEnum):  # as in csrc/dual.h; a larger one is worse
    SOLVED = 0
    UNFINISHED = 1  # out of rounds
    STALLED = 2  # rounding hides any further progress
    NOT_A_NUMBER = 3
    NO_SOLUTION = 4


class Problems(NamedTuple):
    cost: Tensor  # [C, N, M]
    which: Tensor | None  # [B], each problem's cost; None where C = B and each has its own
    a: Tensor | None  # [B, N]; None for uniform
    b: Tensor | None  # [B, M]
    start: Tensor | None  # [B, M], column potentials
    eps: float
    row_penalty: float  # infinite for a constraint
    column_penalty: float
    tolerance: float
    max_rounds: int


class Answers(NamedTuple):
    """From NOT_A_NUMBER up, only the statuses are defined."""

    plan: Tensor  # [B, N, M]
    f: Tensor  # [B, N]
    g: Tensor  # [B, M]
    summary: Tensor  # [5, B]: <plan, cost>, regularised value, marginal error, rounds, status
    worst: int  # status

    def warn_unless_solved(self, tolerance: float, stacklevel: int) -> None:
        if self.worst != Status.SOLVED:
            cure = "raise max_iter" if self.worst == Status.UNFINISHED else "rounding allows no less, so raise tol"
            message = f"did not converge: the marginal error is {self.summary[2].max():.3g}, above {tolerance:g}"
            warnings.warn(f"Sinkhorn {message}; {cure} or eps", ConvergenceWarning, stacklevel=stacklevel)
