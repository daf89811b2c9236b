"""The `adaptive` preset's guide: it measures how even the classes are as the loop runs, and balances only that far.

Evenness is exp(entropy of the class counts) / K: the share of the classes that is in effect present. Near 1, the
plan's columns are pulled to equal sums. As it falls that pull ends, and rare classes are made less likely instead.
Every choice is a formula on the device, so the loop never waits for one.
"""

import math

import torch
from torch import Tensor

from sota_fast.backends.block import Bonuses
from sota_fast.backends.columns import Columns
from sota_fast.solver.confidence import estimate_confidence
from sota_fast.solver.guide import Guide, Outcome, Setting
from sota_fast.solver.knowledge import KNOWN_WEIGHT
from sota_fast.solver.neighbours import Graph
from sota_fast.solver.rule import Rule
from sota_fast.solver.survey import START_ROWS

UNEVEN, EVEN = 0.70, 0.95  # between these the balance rises from 0 to 1
MOST_PULL = 0.5  # bound on a column's potential at full balance, in units of S
ROWS_A_CLASS = 8  # with this many images a class the pull is halved: small batches are uneven by chance
SHARPNESS = 11.6  # temperature = width / sharpness, so that models of any width are equally sharp
SHARPNESS_PER_LOG = 3.0  # at full balance it is at least this x log K: a class must stand out from K rivals
DEBIAS, PRIOR_DEBIAS = 0.4, 0.6  # share of a class's log zero-shot mass that is taken from its logits
RARE_IN_MIXTURES = 5.0  # rare classes are penalised this much more there, as mixtures confirm their own images
LEAVE_OUT = 3.0  # an image gains about sharpness / count from being in its class's mean; this offsets two fades
NEIGHBOUR_WEIGHT = 2.2  # times the square of the share of edges whose ends agree, so that a noisy graph counts less
TEXT_ROWS = 2.0  # with this many known images in every class, the logits' weight is halved
EMPTY = 0.1  # added to counts, which keeps logarithms finite
ALL_ROWS = 48  # up to START_ROWS images all classes start alike and only the logits vote; by this many, all is on


def evenness(counts: Tensor) -> Tensor:
    return torch.special.entr(counts / counts.sum()).sum().exp() / len(counts)


class AdaptiveGuide(Guide):
    def __init__(self, setting: Setting, graph: Graph) -> None:
        super().__init__(setting)
        rows, knowledge, survey = setting.rows, setting.knowledge, setting.survey
        self.graph, images, classes = graph, rows.count, rows.layout.classes
        self.widths = torch.tensor(rows.layout.widths).to(self.log_targets)
        self.log_masses, counts = (survey.masses + EMPTY).log(), survey.masses.mean(0)  # of zero-shot
        self.trust = survey.trust  # how sure zero-shot is
        self.enough = images / (images + ROWS_A_CLASS * classes)
        self.coverage = float((knowledge.counts > 0).sum()) / classes  # the share of classes with a known image
        self.fade = max(min((images - START_ROWS) / (ALL_ROWS - START_ROWS), 1.0), self.coverage)
        self.text_weight = (TEXT_ROWS / (TEXT_ROWS + knowledge.counts)).mean()
        self.potentials, even = torch.zeros_like(counts), evenness(counts)
        # The size of a present class. If it followed the plan, the penalty on rare classes would feed on itself.
        self.typical = images / (classes * even)

        voters = knowledge.spread(1, rows.full(0, rows.local))  # at first only known images vote as neighbours
        self._listen(survey.favourites, graph.weights * graph.at_neighbours(voters))
        self._steer(counts, even, self.rule.alpha, self.rule.beta)
        # On clearly even data the logits go first: a wrong first mean would swap two classes for good.
        self.rule.alpha.mul_(1 - self.balanced**4 / 2)
        self.penalties = None

    def balance(self) -> Columns:
        # Known images anchor the classes, which makes a pull over several iterations safe.
        start = (self.potentials * self.coverage).clamp_(-self.bound, self.bound)
        return self.rows.pull(start, self.log_targets, self.bound, self.preset.rounds, self.tolerance)

    def demand(self) -> Tensor:
        favourites = self.rows.collect(lambda block: block.favourites(), dtype=torch.int32)
        demand = torch.zeros_like(self.log_targets, dtype=favourites.dtype)
        return self.rows.team.sum(
            demand.index_add_(0, favourites, torch.ones_like(favourites)).to(self.log_targets.dtype)
        )

    def update(self, outcome: Outcome) -> None:
        self.potentials = outcome.potentials - (0 if self.knowledge.targets is None else outcome.potentials.max())
        self._listen(self.rows.labels(), self.graph.weights)
        self._steer(outcome.masses, evenness(outcome.demand), outcome.alpha, outcome.beta)

    def confidence(self, columns: Columns) -> Tensor:
        folder = self.log_masses, self.typical, self.agreement * self.enough, self.fade
        return estimate_confidence(self.rows, self.knowledge, self.graph, columns, self.eps, *folder)

    def _listen(self, labels: Tensor, weights: Tensor) -> None:
        """Each image's neighbours vote for their own labels."""
        votes = self.graph.at_neighbours(labels)
        agreeing = self.rows.team.sum((votes == labels[:, None]).sum())
        self.agreement = agreeing.to(weights.dtype) / max(self.rows.count * votes.shape[1], 1)
        self.extra = Bonuses(votes, weights * (self.agreement.square() * (self.fade * NEIGHBOUR_WEIGHT / self.eps)))
        if self.pins is not None:
            self.extra = Bonuses(*(torch.cat(pair, 1) for pair in zip(self.extra, self.pins, strict=True)))

    def _steer(self, counts: Tensor, even: Tensor, alpha: Tensor, beta: Tensor) -> None:
        """The next iteration's rule and bound, from the classes' estimated sizes or from the user's."""
        fade, prior = self.fade, self.knowledge.targets
        if prior is None:
            self.balanced = balanced = ((even - UNEVEN) / (EVEN - UNEVEN)).clamp_(0, 1) * fade
            self.bound = balanced * (MOST_PULL * self.enough / self.eps)
            # It levels off at the typical size, so that no class takes over.
            rarity = (self.typical / (counts + EMPTY)).log1p_() * ((even - 1) * fade)
            mixture_bias, logit_bias = RARE_IN_MIXTURES * rarity, rarity - self.log_masses * (DEBIAS * balanced)
        else:
            self.balanced = balanced = evenness(prior)
            self.bound = self.rows.unbounded
            mixture_bias, logit_bias = self.log_targets, self.log_targets - PRIOR_DEBIAS * self.log_masses
        sharpness = SHARPNESS + balanced * max(SHARPNESS_PER_LOG * math.log(len(counts)) - SHARPNESS, 0)
        if prior is None:  # a class of one image is usually real, unless classes are absent and zero-shot is unsure
            doubt = LEAVE_OUT * sharpness * (1 - even) ** 2 * (1 - self.trust)
            sizes = counts + self.knowledge.counts * (KNOWN_WEIGHT - 1)
            self.penalties = (doubt / (sizes + EMPTY)).expand(len(alpha), -1)
        # Noisy features count less unless balance holds them, and unsure logits less where balance can stand in.
        alpha = alpha * (fade * self.agreement ** ((1 - balanced) / 2))
        beta = (fade * beta + (1 - fade) / len(beta)) * (self.trust ** (even / 2) * self.text_weight)
        self.rule = Rule(alpha, beta, self.widths / sharpness, mixture_bias, logit_bias)
