"""What the back ends take and return for a batch of B stand-alone transport problems."""

import warnings
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from sota_fast.errors import ConvergenceWarning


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
