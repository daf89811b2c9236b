"""The column side of the classifier's Sinkhorn, which all blocks of rows share."""

import math

from torch import Tensor

# A column's mass counts as at least this, so that its logarithm is finite.
LEAST_MASS = 1e-30


class Columns:
    """Log-domain potentials g, under which the plan is softmax(scores + g) by rows, and the state of the stop rule.

    This class keeps the stop rule on the host. A back end that must not wait for its device overrides `rescale`.
    """

    def __init__(self, log_sums: Tensor, log_targets: Tensor, rows: int, limit: int, tolerance: float) -> None:
        """Scale the columns of exp(scores - row maximum), whose sums are exp(`log_sums`) [K], to their targets."""
        self.log_targets, self.limit, self.tolerance = log_targets, limit, tolerance
        self.potentials = log_targets - log_sums
        # The first round's movement is measured from that kernel, scaled to a total of `rows`.
        self.previous = (math.log(rows) - log_sums.exp().sum().log()).expand_as(log_sums).contiguous()
        self.masses = log_sums  # [K]; from the first round on, the plan's column sums
        self.round = 0
        self.moved = False  # set by any block in which an entry moved by `tolerance` in this round

    def rescale(self, masses: Tensor) -> bool:
        """End a round, whose column sums are the sum of `masses` [parts, K]. Return whether to run another."""
        self.masses = masses.sum(0)
        self.round += 1
        if not self.moved or self.round == self.limit:
            return False
        self.moved = False
        self.previous = self.potentials
        self.potentials = self.potentials + self.log_targets - self.masses.clamp(min=LEAST_MASS).log_()
        return True

    def rounds_run(self) -> int | Tensor:
        return self.round
