"""The column side of the classifier's Sinkhorn, which all blocks of rows share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# A column's mass counts as at least this, so that its logarithm is finite.
LEAST_MASS = 1e-30


@dataclass(eq=False)
class Columns:
    """Log-domain potentials g, under which the plan is softmax(scores + g) by rows, and the state of the stop rule.

    This class keeps the stop rule on the host. A back end that must not wait for its device overrides `rescale`.
    """

    potentials: Tensor  # [K], updated in place
    previous: Tensor  # [K]; the first round's movement is measured from exp(scores - row maximum + previous)
    log_targets: Tensor  # [K]
    bound: Tensor  # []; potentials stay within it on either side
    limit: int  # of rounds
    tolerance: float  # the loop stops once no entry of the plan moved by this much

    def __post_init__(self) -> None:
        self.masses = self.potentials.new_empty(self.potentials.shape)  # the plan's column sums
        self.round = 0
        self.moved = False  # set by any block whose plan moved in this round

    def merge(self, parts: Tensor, over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
        """All ranks' column sums [1, K]. Whether any rank's plan moved travels in the same sum."""
        merged = over_ranks(torch.cat([parts.sum(0), parts.new_full((1,), self.moved)]))
        self.moved = bool(merged[-1])
        return merged[None, :-1]

    def has_stopped(self) -> bool:
        """For a back end whose `rescale` does not know. It waits for the device."""
        return False

    def rescale(self, parts: Tensor) -> bool:
        """End a round, whose column sums are the sum of `parts` [any, K]. Return whether to run another."""
        self.round += 1
        goes_on, self.moved = self.moved and self.round < self.limit, False
        self.update(parts, goes_on)
        return goes_on

    def update(self, parts: Tensor, goes_on: bool) -> None:
        self.masses = parts.sum(0)
        if goes_on:
            self.previous.copy_(self.potentials)
            self.potentials += self.log_targets - self.masses.clamp(min=LEAST_MASS).log_()
            self.potentials.clamp_(-self.bound, self.bound)

    def rounds_run(self) -> int | Tensor:
        return self.round
