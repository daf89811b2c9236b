"""What `solve` returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sota_fast.errors import InputError
from sota_fast.solver.driver import Fit
from sota_fast.solver.model import Model
from sota_fast.solver.rows import Rows
from sota_fast.solver.rule import Weights


@dataclass(frozen=True)
class Iteration:
    weights: Weights  # as this iteration left them
    rounds: int  # of Sinkhorn
    changed: int  # labels that differ from the previous iteration's; at first, from the argmax of logits[0]
    objective: float | None  # with solve(..., objective=True)


class Top(NamedTuple):
    probabilities: Tensor  # [N, k], largest first
    classes: Tensor  # [N, k]


class Solution:
    """Labels and all that goes with them, on the inputs' device."""

    def __init__(self, rows: Rows, fit: Fit, confidence: Tensor, backend: str, home: torch.device) -> None:
        self.backend = backend
        self.labels = rows.gather(lambda block: block.labels).to(home, torch.int64)
        self.confidence = confidence.to(home)
        self.proportions = (fit.columns.masses / rows.count).to(home)
        self.history = [
            Iteration(
                Weights(step.rule.alpha.to(home), step.rule.beta.to(home)),
                int(step.rounds),
                int(step.changed),
                None if step.objective is None else float(step.objective),
            )
            for step in fit.steps
        ]
        self.weights = self.history[-1].weights
        means, covariances = ([x.to(home) for x in group] for group in fit.mixtures.unstack())
        self.model = Model(means, covariances, fit.steps[-1].rule.to(home), self.proportions)
        # Only the scores outlive the solve, not the blocks' features.
        self._scores = [block.scores[:, : rows.layout.classes] for block in rows.blocks]
        self._potentials = fit.columns.potentials

    @cached_property
    def probabilities(self) -> Tensor:
        """The transport plan [N, K]; its rows sum to 1."""
        plans = [self._plan(scores).to(self.labels.device) for scores in self._scores]
        return plans[0] if len(plans) == 1 else torch.cat(plans)

    def top(self, k: int) -> Top:
        """Each image's `k` most probable classes. The first is its label."""
        classes = len(self._potentials)
        if not 1 <= k <= classes:
            raise InputError(f"k must be between 1 and the number of classes, {classes}, not {k}")
        pieces = [piece for scores in self._scores for piece in scores.split(max(1, (1 << 22) // classes))]
        found = []
        for scores, labels in zip(pieces, self.labels.split([len(piece) for piece in pieces]), strict=True):
            # Ranked in the log domain, where the runners-up do not underflow into ties.
            ranks = (scores + self._potentials).scatter_(1, labels.to(scores.device)[:, None], torch.inf)
            best = ranks.topk(k).indices
            found.append((self._plan(scores).gather(1, best), best))
        return Top(*(torch.cat(parts).to(self.labels.device) for parts in zip(*found, strict=True)))

    def _plan(self, scores: Tensor) -> Tensor:
        return (scores + self._potentials).softmax(1)

    def __repr__(self) -> str:
        return f"Solution({len(self.labels)} images, {len(self._potentials)} classes, backend={self.backend!r})"
