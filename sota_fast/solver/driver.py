"""The MM loop: Algorithm 1 of the SOTA paper, for every preset and back end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sota_fast.backends.block import Block
from sota_fast.backends.columns import Columns
from sota_fast.solver.guide import Guide
from sota_fast.solver.mixtures import Estimator, Mixtures
from sota_fast.solver.presets import Preset
from sota_fast.solver.rows import Rows
from sota_fast.solver.rule import Rule


@dataclass(frozen=True)
class Step:
    """What one iteration leaves. It stays on the device, so that the loop never waits for it."""

    rule: Rule
    rounds: int | Tensor
    changed: Tensor
    objective: Tensor | None


@dataclass(frozen=True)
class Fit:
    mixtures: Mixtures
    columns: Columns
    steps: list[Step]


def fit(rows: Rows, guide: Guide, estimator: Estimator, iterations: int, with_objective: bool) -> Fit:
    mixtures, steps = estimator.first, []
    for left in reversed(range(iterations)):
        scoring = guide.rule.scoring(mixtures, 1 / guide.eps, guide.penalties)
        for block in rows.blocks:
            block.score(scoring, guide.bonuses(block))
        columns = guide.balance()
        if not left and guide.knowledge.targets is not None:
            columns = guide.meet_prior(columns)
        old_labels = {block: block.labels for block in rows.blocks}
        counts, sums = rows.statistics(columns)
        guide.update(columns, *_model_weights(rows, columns, guide.preset))
        mixtures = estimator.update(mixtures, counts, sums)
        objective = _objective(rows, columns, guide.eps) if with_objective else None
        steps.append(Step(guide.rule, columns.rounds_run(), _changed(rows, old_labels), objective))
    return Fit(mixtures, columns, steps)


def _model_weights(rows: Rows, columns: Columns, preset: Preset) -> tuple[Tensor, Tensor]:
    """alpha and beta."""
    visual = len(rows.layout.widths)
    if preset.weighting == "overlap":
        overlaps = rows.sum(lambda block: block.overlaps(columns.potentials)) * (2 / rows.count)
        return overlaps[:visual], overlaps[visual:]
    votes = rows.sum(lambda block: block.agreements()).to(rows.layout.dtype) + 1e-20  # with no vote, all weigh the same
    alpha, beta = votes[:visual], votes[visual:]
    return alpha / alpha.sum(), beta / beta.sum()


def _changed(rows: Rows, old_labels: dict[Block, Tensor]) -> Tensor:
    return rows.sum(lambda block: (block.labels != old_labels[block]).sum())


def _objective(rows: Rows, columns: Columns, eps: float) -> Tensor:
    """The sum of <T, P>^2 / N over all models, plus eps H(T)."""
    overlaps = rows.sum(lambda block: block.overlaps(columns.potentials))
    entropy = rows.sum(lambda block: torch.special.entr(block.plan(columns.potentials)).sum())
    return overlaps.square().sum() / rows.count + eps * entropy
