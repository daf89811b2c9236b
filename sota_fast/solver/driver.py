"""The MM loop: Algorithm 1 of the SOTA paper, for every preset and back end."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sota_fast.backends.block import Block, Scoring
from sota_fast.backends.columns import Columns
from sota_fast.solver.mixtures import Estimator, Mixtures
from sota_fast.solver.presets import Preset
from sota_fast.solver.rows import Rows


@dataclass(frozen=True)
class Step:
    """What one iteration leaves. It stays on the device, so that the loop never waits for it."""

    weights: Tensor  # [V + U]
    rounds: int | Tensor
    changed: Tensor
    objective: Tensor | None


@dataclass(frozen=True)
class Fit:
    mixtures: Mixtures
    columns: Columns
    steps: list[Step]


def fit(rows: Rows, estimator: Estimator, preset: Preset, eps: float, iterations: int, with_objective: bool) -> Fit:
    layout, first = rows.layout, rows.blocks[0]
    log_targets = first.empty(layout.classes).fill_(math.log(rows.count / layout.classes))
    mixtures = estimator.start()
    weights = _each_group_to_one(first.empty(len(first.votes)).fill_(1), len(layout.widths))
    steps = []
    for _ in range(iterations):
        slopes, intercepts = mixtures.linear_form(preset.temperature, layout.dtype)
        for block in rows.blocks:
            block.score(Scoring(slopes, intercepts, weights / eps))
        columns = rows.balance(log_targets, preset.rounds, preset.tolerance * rows.count)
        old_labels = {block: block.labels for block in rows.blocks}
        counts, sums = rows.statistics(columns)
        weights = _model_weights(rows, columns, preset)
        mixtures = estimator.update(mixtures, counts, sums)
        objective = _objective(rows, columns, eps) if with_objective else None
        steps.append(Step(weights, columns.rounds_run(), _changed(rows, old_labels), objective))
    return Fit(mixtures, columns, steps)


def _model_weights(rows: Rows, columns: Columns, preset: Preset) -> Tensor:
    if preset.weighting == "overlap":
        return rows.sum(lambda block: block.overlaps(columns.potentials)) * (2 / rows.count)
    agreements = rows.sum(lambda block: block.agreements()).to(rows.layout.dtype)
    return _each_group_to_one(agreements, len(rows.layout.widths))


def _each_group_to_one(votes: Tensor, visual_models: int) -> Tensor:
    """The mixtures' weights sum to 1, and so do the logits'. A group with no vote at all is weighted equally."""
    groups = votes.clamp(min=1e-20).tensor_split([visual_models])
    return torch.cat([group / group.sum() for group in groups])


def _changed(rows: Rows, old_labels: dict[Block, Tensor]) -> Tensor:
    return rows.sum(lambda block: (block.labels != old_labels[block]).sum())


def _objective(rows: Rows, columns: Columns, eps: float) -> Tensor:
    """The sum of <T, P>^2 / N over all models, plus eps H(T)."""
    overlaps = rows.sum(lambda block: block.overlaps(columns.potentials))
    entropy = rows.sum(lambda block: torch.special.entr(block.plan(columns.potentials)).sum())
    return overlaps.square().sum() / rows.count + eps * entropy
