"""The back end in plain PyTorch, for any device and float64. It is the twin that the kernels are tested against."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sota_fast.backends.block import TIE, Block, Bonuses, Scoring
from sota_fast.backends.columns import Columns

# Smaller entries are raised or dropped where that changes no sum: subnormal numbers are slow on many processors.
LEAST_EXPONENT = -80.0
LEAST_ENTRY = 1e-20


class ReferenceBlock(Block):
    last_plan: Tensor | None = None  # [N, K], between the steps of one iteration
    row_potentials: Tensor  # [N, 1], under which the rows of `last_plan` sum to 1

    def allocate_features(self) -> list[Tensor]:
        return [self.empty(self.rows, width) for width in self.layout.widths]

    def score(self, scoring: Scoring, bonuses: Bonuses | None = None) -> None:
        self.scores.zero_()
        for v, x in enumerate(self.features):
            logits = torch.addmm(scoring.intercepts[v], x, scoring.slopes[v, :, : x.shape[1]].T)
            if scoring.penalties is not None:
                own = self.labels[:, None].long()
                logits.scatter_add_(1, own, -scoring.penalties[v, own])
            posterior = logits.softmax(1)
            self.votes[v] = posterior.max(1).indices
            self.scores.addcmul_(posterior, scoring.weights[v])
            if self.layout.keep_visual:
                self.visual[v] = posterior
        for u, posterior in enumerate(self.semantic):
            if scoring.factors is not None:
                posterior = normalize(posterior * scoring.factors[u], p=1, eps=1e-30)
            self.scores.addcmul_(posterior, scoring.weights[len(self.features) + u])
        if bonuses is not None:
            for classes, amounts in zip(bonuses.classes.T, bonuses.amounts.T, strict=True):  # a fixed order of additions
                self.scores.scatter_add_(1, classes[:, None].long(), amounts[:, None])
        self.last_plan = None

    def log_column_sums(self) -> Tensor:
        exponents = self.scores - self.scores.amax(1, keepdim=True)
        tops = exponents.amax(0)
        return exponents.sub_(tops).clamp_(min=LEAST_EXPONENT).exp_().sum(0).log() + tops

    def sweep(self, columns: Columns) -> Tensor:
        exponents, previous = self.scores + columns.potentials, self.last_plan
        if previous is None or columns.round == 0:
            previous = (self.scores - self.scores.amax(1, keepdim=True)).add_(columns.previous)
            previous.clamp_(min=LEAST_EXPONENT).exp_()
            self.row_potentials = -exponents.amax(1, keepdim=True)
        # A round moves no potential by more than log(target / LEAST_MASS), so the last round's rows keep this in range.
        plan = exponents.add_(self.row_potentials).clamp_(min=LEAST_EXPONENT).exp_()
        sums = (plan @ plan.new_ones(plan.shape[1]))[:, None]
        self.last_plan = plan.div_(sums)
        self.row_potentials -= sums.log()
        columns.moved |= float(previous.sub_(plan).abs_().amax()) >= columns.tolerance
        return (plan.new_ones(len(plan)) @ plan)[None]

    def statistics(self, columns: Columns) -> tuple[Tensor, Tensor]:
        self.last_plan = None
        plan = torch.threshold_(self.plan(columns.potentials), LEAST_ENTRY, 0)
        tied = plan >= plan.amax(1, keepdim=True) * (1 - TIE)
        self.labels = self.scores.where(tied, -torch.inf).max(1).indices.int()
        sums = plan.new_zeros(len(self.features), plan.shape[1], self.squares.shape[1])
        for v, x in enumerate(self.features):
            sums[v, :, : x.shape[1]] = plan.T @ x
        return plan.sum(0), sums


block_type = ReferenceBlock
