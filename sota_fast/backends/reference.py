"""The back end in plain PyTorch, for any device and float64. It is the twin that the kernels are tested against."""

import torch
from torch import Tensor

from sota_fast.backends.block import TIE, Block
from sota_fast.backends.columns import Columns

# Smaller entries are raised or dropped where that changes no sum: subnormal numbers are slow on many processors.
LEAST_EXPONENT = -80.0
LEAST_ENTRY = 1e-20


class ReferenceBlock(Block):
    last_plan: Tensor  # [N, K]

    def allocate_features(self) -> list[Tensor]:
        return [self.empty(self.rows, width) for width in self.layout.widths]

    def score(self, slopes: Tensor, intercepts: Tensor, weights: Tensor) -> None:
        self.scores.zero_()
        for v, x in enumerate(self.features):
            posterior = torch.addmm(intercepts[v], x, slopes[v, :, : x.shape[1]].T).softmax(1)
            self.votes[v] = posterior.max(1).indices
            self.scores.addcmul_(posterior, weights[v])
            if self.layout.keep_visual:
                self.visual[v] = posterior
        for posterior, weight in zip(self.semantic, weights[len(self.features) :], strict=True):
            self.scores.addcmul_(posterior, weight)

    def log_column_sums(self) -> Tensor:
        exponents = self.scores - self.scores.amax(1, keepdim=True)
        tops = exponents.amax(0)
        self.last_plan = exponents.sub_(tops).clamp_(min=LEAST_EXPONENT).exp_()
        log_sums = self.last_plan.sum(0).log() + tops
        self.last_plan *= tops.exp()
        return log_sums

    def sweep(self, columns: Columns) -> Tensor:
        previous, self.last_plan = self.last_plan, self.plan(columns.potentials)
        if columns.round == 0:
            previous *= columns.previous.exp()
        columns.moved |= bool(previous.sub_(self.last_plan).abs_().amax() >= columns.tolerance)
        return self.last_plan.sum(0, keepdim=True)

    def statistics(self, columns: Columns) -> tuple[Tensor, Tensor]:
        plan = torch.threshold_(self.last_plan, LEAST_ENTRY, 0)
        tied = plan >= plan.amax(1, keepdim=True) * (1 - TIE)
        self.labels = self.scores.where(tied, -torch.inf).max(1).indices.int()
        sums = plan.new_zeros(len(self.features), plan.shape[1], self.squares.shape[1])
        for v, x in enumerate(self.features):
            sums[v, :, : x.shape[1]] = plan.T @ x
        del self.last_plan
        return plan.sum(0), sums
