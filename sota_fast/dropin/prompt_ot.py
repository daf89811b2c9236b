"""The loss module of the Prompt-OT authors' code, with its spelling, argument order and results."""

import math

import torch
from torch import Tensor

from sota_fast.errors import InputError
from sota_fast.transport import checks
from sota_fast.transport.losses import TOLERANCES, class_numbers, prompt_features
from sota_fast.transport.points import Settings, Tables, transport
from sota_fast.transport.sinkhorn import MAX_ROUNDS


class miniBatchOT(torch.nn.Module):
    """<plan, C> with C = eta1 |z - z0|^2 between joined image and text features. The plan is a constant in backward.

    "jdot" is balanced: exact at `epsilon` 0, and otherwise entropic. "jumbot" relaxes both marginals with penalty
    `tau`. As in the original, `iteration`, `eta2` and `logits` have no effect.
    """

    def __init__(
        self,
        tau: float = 0.1,
        epsilon: float = 0,
        iteration: int = 10,
        eta1: float = 0.5,
        eta2: float = 0.5,
        methods: str = "jdot",
    ) -> None:
        super().__init__()
        if methods not in ("jdot", "jumbot"):
            raise InputError(
                f"methods must be 'jdot' or 'jumbot', not {methods!r} ('jpmbot' fails in the original too)"
            )
        self.epsilon, self.eta1 = (
            checks.entropy_weight(epsilon, "epsilon", allow_zero=True),
            checks.number(eta1, "eta1"),
        )
        if methods == "jumbot" and self.epsilon == 0:
            raise InputError("methods='jumbot' needs an epsilon above 0")
        self.tau = checks.number(tau, "tau") if methods == "jumbot" else tau
        self.iteration, self.eta2, self.methods = iteration, eta2, methods

    def forward(
        self,
        feature: Tensor,
        zero_feature: Tensor,
        text: Tensor,
        zero_text: Tensor,
        groundtruth: Tensor,
        logits: Tensor | None = None,
    ) -> Tensor:
        if zero_feature.ndim == 3:
            zero_feature = zero_feature.squeeze(1)
        tuned, frozen, text, zero_text = prompt_features(feature, zero_feature, text, zero_text)
        # Scaling the cost gives the same plan as scaling eps and the penalty the other way.
        penalty = self.tau / self.eta1 if self.methods == "jumbot" else math.inf
        settings = Settings(self.epsilon / self.eta1, penalty, TOLERANCES[tuned.dtype], MAX_ROUNDS, True, "auto")
        return transport(tuned, frozen, settings, self.eta1, Tables(text, zero_text, class_numbers(groundtruth, tuned)))
