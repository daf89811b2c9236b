"""The back end in plain PyTorch, for any device and float64. It is the twin that the kernels are tested against."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sota_fast.backends.ascent import ascend
from sota_fast.backends.block import TIE, Block, Bonuses, Scoring, Totals
from sota_fast.backends.columns import Columns
from sota_fast.backends.transport import Answers, Gaussians, Problems

# Smaller entries are raised or dropped where that changes no sum: subnormal numbers are slow on many processors.
LEAST_EXPONENT = -80.0
LEAST_ENTRY = 1e-27
MOST_DRIFT = 12.0


class ReferenceBlock(Block):
    feature_bytes, held_copies = None, 2
    caches = "last_plan", "kernel"
    last_plan: Tensor | None = None  # [N, K], between the steps of one iteration
    absorbed: Tensor  # [K], the potentials under which `kernel` is the plan
    kernel: Tensor

    def allocate_features(self) -> list[Tensor]:
        return [self.empty(self.rows, width) for width in self.layout.widths]

    def fuse(self, scoring: Scoring, bonuses: Bonuses | None) -> None:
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
            for classes, amounts in zip(
                bonuses.classes.T, bonuses.amounts.T, strict=True
            ):  # a fixed order of additions
                self.scores.scatter_add_(1, classes[:, None].long(), amounts[:, None])
        self.last_plan = None

    def log_column_sums(self) -> Tensor:
        exponents = self.scores - self.scores.amax(1, keepdim=True)
        tops = exponents.amax(0)
        return exponents.sub_(tops).clamp_(min=LEAST_EXPONENT).exp_().sum(0).log() + tops

    def sweep(self, columns: Columns) -> Tensor:
        if columns.round:
            previous = self.plan(columns.previous) if self.last_plan is None else self.last_plan
        else:
            previous = (self.scores - self.scores.amax(1, keepdim=True)).add_(columns.previous)
            previous.clamp_(min=LEAST_EXPONENT).exp_()
        # Rounds only scale the kernel, until the potentials have moved far enough for its dropped entries to count.
        if (
            columns.round == 0
            or self.last_plan is None
            or float((columns.potentials - self.absorbed).abs().max()) > MOST_DRIFT
        ):
            self.absorbed = columns.potentials.clone()
            self.kernel = torch.threshold_(self.plan(self.absorbed), LEAST_ENTRY, 0)
        on_columns = (columns.potentials - self.absorbed).exp()
        on_rows = 1 / (self.kernel @ on_columns)
        self.last_plan = (self.kernel * on_columns).mul_(on_rows[:, None])
        columns.moved |= float(previous.sub_(self.last_plan).abs_().amax()) >= columns.tolerance
        return (on_rows @ self.kernel * on_columns)[None]

    def statistics(self, columns: Columns, totals: Totals) -> None:
        plan = torch.threshold_(
            self.plan(columns.potentials) if self.last_plan is None else self.last_plan, LEAST_ENTRY, 0
        )
        self._forget(*self.caches)
        tied = plan >= plan.amax(1, keepdim=True) * (1 - TIE)
        self.labels = self.scores.where(tied, -torch.inf).max(1).indices.int()
        sums = plan.new_zeros(totals.shape)
        for v, x in enumerate(self.features):
            sums[v, :, : x.shape[1]] = plan.T @ x
        totals.add(plan.sum(0), sums)


block_type = ReferenceBlock


def weighted_sweep(scores: Tensor, offsets: Tensor, log_weights: Tensor, slack: float) -> tuple[Tensor, Tensor]:
    exponents = scores + offsets[:, None]
    peaks = exponents.amax(2, keepdim=True).nan_to_num_()  # finite even where a row allows no column
    kernel = exponents.sub_(peaks).exp_()
    sums = kernel.sum(2)
    log_sums = peaks[..., 0] + sums.log()
    factors = ((log_weights + slack * log_sums).exp() / sums).where(sums > 0, 0)
    return log_sums, (factors[:, None] @ kernel)[:, 0]


def solve_transport(problems: Problems) -> Answers:
    return ascend(problems, weighted_sweep)


def assign(cost: Tensor) -> Tensor:
    """Shortest augmenting paths (Jonker and Volgenant). The steps depend on each other, so they run on the host."""
    costs = cost.cpu().double().nan_to_num(0, 0, 0).numpy()
    size = len(costs)
    prices, owners, partners = costs.min(0), np.full(size, -1), np.full(size, -1)
    for start in range(size):
        distances, came_from, closed = np.full(size, np.inf), np.full(size, start), np.zeros(size, bool)
        row, offset = start, 0.0
        while True:  # Dijkstra from row `start`, until it reaches a free column
            through = costs[row] - prices + offset
            shorter = (through < distances) & ~closed
            distances[shorter], came_from[shorter] = through[shorter], row
            column = np.lexsort((owners, distances, closed))[0]  # the nearest open column, and a free one if it can be
            if owners[column] < 0:
                break
            closed[column], row = True, owners[column]
            offset = distances[column] - (costs[row, column] - prices[column])
        prices[closed] += distances[closed] - distances[column]
        while column >= 0:  # each row on the path moves on to the column that it led to
            row = owners[column] = came_from[column]
            partners[row], column = column, partners[row]
    return torch.from_numpy(partners).to(cost.device)


def log_densities(x: Tensor, gaussians: Gaussians) -> Tensor:
    _, precisions, offsets, bias, _ = gaussians
    z, slopes = gaussians.whiten(x), offsets * precisions[:, None]
    intercepts = bias[:, None] - (slopes * offsets).sum(2) / 2
    return torch.baddbmm(intercepts[:, None] - z.square() @ precisions[..., None] / 2, z, slopes.mT)
