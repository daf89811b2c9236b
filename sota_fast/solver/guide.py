"""What steers the MM loop: the rule that scores images, and the column sums that the plan is pulled to."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from sota_fast.backends import BackendName
from sota_fast.backends.block import Block, Bonuses
from sota_fast.backends.columns import Columns
from sota_fast.solver.knowledge import Knowledge
from sota_fast.solver.presets import Preset
from sota_fast.solver.prior import prior_potentials
from sota_fast.solver.rows import Rows
from sota_fast.solver.rule import Rule
from sota_fast.solver.survey import Survey

LEAST_TARGET = 1e-12  # stands in for a proportion of 0, whose logarithm the loop needs


@dataclass(frozen=True)
class Setting:
    rows: Rows
    survey: Survey
    knowledge: Knowledge
    preset: Preset
    eps: float
    prior_backend: BackendName | None  # for the stand-alone Sinkhorn, if one process has room for it


class Outcome(NamedTuple):
    """All that a guide takes from an iteration, beside the labels."""

    potentials: Tensor  # [K]
    masses: Tensor  # [K], the plan's column sums
    demand: Tensor  # see `Guide.demand`
    alpha: Tensor
    beta: Tensor


class Guide:
    """The published method: only the weights change, and the classes are taken to be even unless the user says more."""

    penalties: Tensor | None = None  # for `Scoring`

    def __init__(self, setting: Setting) -> None:
        rows, knowledge, preset, eps = setting.rows, setting.knowledge, setting.preset, setting.eps
        self.rows, self.knowledge, self.preset, self.eps = rows, knowledge, preset, eps
        self.prior_backend = setting.prior_backend
        even = rows.full(rows.count / rows.layout.classes, rows.layout.classes)
        self.log_targets = (even if knowledge.targets is None else knowledge.targets).clamp(min=LEAST_TARGET).log()
        self.tolerance = preset.tolerance + preset.tolerance_per_row * rows.count
        visual, semantic = len(rows.layout.widths), len(setting.survey.masses)
        self.models = visual + semantic
        temperatures = rows.full(preset.temperature or 1.0, visual)
        self.rule = Rule(rows.full(1 / visual, visual), rows.full(1 / semantic, semantic), temperatures)
        # More than any score and any potential can make up for: each model adds at most 2, and so do the neighbours.
        self.span = 2 * (visual + semantic + 1) / eps + 50
        self.pins = self.extra = None
        if len(knowledge.rows):
            classes = knowledge.spread(knowledge.classes, rows.full(0, rows.local).int())
            amounts = knowledge.spread(4 * self.span + 100 * preset.rounds, rows.full(0, rows.local))
            self.pins = self.extra = Bonuses(classes[:, None], amounts[:, None])

    def bonuses(self, block: Block) -> Bonuses | None:
        return self.extra and Bonuses(*(x[block.start : block.start + block.rows] for x in self.extra))

    def balance(self) -> Columns:
        return self.rows.balance(self.log_targets, self.preset.rounds, self.tolerance)

    def meet_prior(self, near: Columns) -> Columns:
        """The last plan: Sinkhorn to convergence, on the images and the classes that the known labels leave open."""
        rows, knowledge = self.rows, self.knowledge
        assert knowledge.targets is not None
        room = (knowledge.targets - knowledge.counts).clamp(min=0)
        potentials = torch.zeros_like(room)
        if knowledge.count < rows.count:
            potentials = prior_potentials(rows, knowledge, room, near.potentials, self.span, self.prior_backend)
            potentials = (potentials - potentials.max()).nan_to_num(neginf=-3 * self.span)
        return rows.pull(potentials, self.log_targets, rows.unbounded, 0, self.tolerance)

    def demand(self) -> Tensor:
        """How many images favour each class before any column is scaled; empty if `update` does not need it."""
        return self.log_targets[:0]

    def update(self, outcome: Outcome) -> None:
        self.rule = replace(self.rule, alpha=outcome.alpha, beta=outcome.beta)

    def confidence(self, columns: Columns) -> Tensor:
        """[N]: the label's share of all models' weighted posteriors."""
        shares = self.rows.collect(
            lambda block: block.scores.gather(1, block.labels[:, None].long())[:, 0] / block.scores.sum(1)
        )
        return self.knowledge.spread(1, shares)
