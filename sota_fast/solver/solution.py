"""What `solve` returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sota_fast.solver.driver import Fit
from sota_fast.solver.model import Model, Top, check_top
from sota_fast.solver.rows import Rows
from sota_fast.solver.rule import Weights
from sota_fast.tensors import plain_arithmetic, slices


@dataclass(frozen=True)
class Iteration:
    weights: Weights  # as this iteration left them
    rounds: int  # of Sinkhorn
    changed: int  # labels that differ from the previous iteration's; at first, from the argmax of logits[0]
    objective: float | None  # with solve(..., objective=True)


class _Scores(NamedTuple):
    start: int
    scores: Tensor


class Solution:
    """Labels and all that goes with them, on the inputs' device. With a process group, the rows are this rank's."""

    def __init__(self, rows: Rows, fit: Fit, confidence: Tensor, backend: str, home: torch.device) -> None:
        self.backend = backend
        self.labels = rows.labels().to(home, torch.int64)
        self.confidence = confidence.to(home)
        self.proportions = (fit.columns.masses / rows.count).to(home)
        self.history = [
            Iteration(
                Weights(step.weights.alpha.to(home), step.weights.beta.to(home)),
                int(step.rounds),
                int(step.changed),
                None if step.objective is None else float(step.objective),
            )
            for step in fit.steps
        ]
        self.weights = self.history[-1].weights
        means, covariances = ([x.to(home) for x in group] for group in fit.mixtures.unstack())
        self.model = Model(means, covariances, fit.rule.to(home), self.proportions)
        rows.keep_only_scores()
        self._potentials, self._step = fit.columns.potentials, rows.block_type.load_elements // rows.layout.classes
        # Plain tensors where they can be, so that a solution can be pickled.
        kept = all(block.keeping.scores for block in rows.blocks)
        self._blocks = [_Scores(block.start, block.scores) for block in rows.blocks] if kept else rows

    @cached_property
    def probabilities(self) -> Tensor:
        """The transport plan [N, K]; its rows sum to 1."""
        plan = self.confidence.new_empty(len(self.labels), len(self._potentials))
        for rows, exponents in self._exponents():
            plan[rows] = exponents.softmax(1)
        return plan

    def top(self, k: int) -> Top:
        """Each image's `k` most probable classes. The first is its label."""
        check_top(k, len(self._potentials))
        top = Top(self.confidence.new_empty(len(self.labels), k), self.labels.new_empty(len(self.labels), k))
        for rows, exponents in self._exponents():
            plan = exponents.softmax(1)
            # Ranked in the log domain, where the runners-up do not underflow into ties.
            best = exponents.scatter_(1, self.labels[rows, None].to(plan.device), torch.inf).topk(k).indices
            top.probabilities[rows], top.classes[rows] = plan.gather(1, best), best
        return top

    def _exponents(self) -> Iterator[tuple[slice, Tensor]]:
        """A few rows at a time, and the logits of their plan."""
        classes = len(self._potentials)
        for block in self._blocks:
            with plain_arithmetic(self._potentials.device):
                scores = block.scores
            for rows in slices(0, len(scores), self._step):
                yield (
                    slice(block.start + rows.start, block.start + rows.stop),
                    scores[rows, :classes] + self._potentials,
                )

    def __repr__(self) -> str:
        return f"Solution({len(self.labels)} images, {len(self._potentials)} classes, backend={self.backend!r})"
