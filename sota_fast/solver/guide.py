"""What steers the MM loop: the rule that scores images, and the column sums that the plan is pulled to."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sota_fast.backends import BackendName
from sota_fast.backends.block import Block, Bonuses
from sota_fast.backends.columns import Columns
from sota_fast.backends.transport import Problems
from sota_fast.solver.knowledge import PRIOR_TOLERANCE, Knowledge
from sota_fast.solver.presets import Preset
from sota_fast.solver.rows import Rows
from sota_fast.solver.rule import Rule
from sota_fast.transport.sinkhorn import MAX_ROUNDS, solve_problems

LEAST_TARGET = 1e-12  # stands in for a proportion of 0, whose logarithm the loop needs


class Guide:
    """The published method: only the weights change, and the classes are taken to be even unless the user says more."""

    penalties: Tensor | None = None  # for `Scoring`

    def __init__(self, rows: Rows, knowledge: Knowledge, preset: Preset, eps: float, backend: BackendName) -> None:
        self.rows, self.knowledge, self.preset, self.eps, self.backend = rows, knowledge, preset, eps, backend
        even = rows.full(rows.count / rows.layout.classes, rows.layout.classes)
        self.log_targets = (even if knowledge.targets is None else knowledge.targets).clamp(min=LEAST_TARGET).log()
        self.tolerance = preset.tolerance + preset.tolerance_per_row * rows.count
        visual, semantic = len(rows.layout.widths), len(rows.blocks[0].semantic)
        temperatures = rows.full(preset.temperature or 1.0, visual)
        self.rule = Rule(rows.full(1 / visual, visual), rows.full(1 / semantic, semantic), temperatures)
        # More than any score and any potential can make up for: each model adds at most 2, and so do the neighbours.
        self.span = 2 * (visual + semantic + 1) / eps + 50
        self.pins = self.extra = None
        if len(knowledge.rows):
            classes = knowledge.spread(knowledge.classes, rows.full(0, rows.count).int())
            amounts = knowledge.spread(4 * self.span + 100 * preset.rounds, rows.full(0, rows.count))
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
        unknown = knowledge.spread(0, torch.ones(rows.count, dtype=torch.bool, device=room.device))
        potentials = torch.zeros_like(room)
        if unknown.any():
            cost = rows.gather(lambda block: block.scores)[unknown, : len(room)].neg_()
            limits = 1.0, math.inf, math.inf, PRIOR_TOLERANCE / 4, MAX_ROUNDS
            problems = Problems(cost[None], None, None, (room / room.sum())[None], near.potentials[None], *limits)
            answers = solve_problems(problems, self.backend)
            answers.warn_unless_solved(problems.tolerance, stacklevel=5)
            potentials = answers.g[0] + room.log()
            potentials = (potentials - potentials.max()).nan_to_num(neginf=-3 * self.span)
        return rows.pull(potentials, self.log_targets, rows.unbounded, 0, self.tolerance)

    def update(self, columns: Columns, alpha: Tensor, beta: Tensor) -> None:
        """Take in an iteration's plan, and the models' weights that follow from it."""
        self.rule = replace(self.rule, alpha=alpha, beta=beta)

    def confidence(self, columns: Columns) -> Tensor:
        """[N]: the label's share of all models' weighted posteriors."""
        shares = self.rows.gather(
            lambda block: block.scores.gather(1, block.labels[:, None].long())[:, 0] / block.scores.sum(1)
        )
        return self.knowledge.spread(1, shares)
