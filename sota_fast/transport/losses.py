"""Optimal-transport losses between sets of features, among them the two of Prompt-OT."""

import math
from typing import Any

import torch
from torch import Tensor

from sota_fast.errors import InputError
from sota_fast.tensors import as_real_tensor
from sota_fast.transport import checks
from sota_fast.transport.points import Settings, Tables, transport
from sota_fast.transport.sinkhorn import MAX_ROUNDS

# The default marginal error: gradients are then good to about as many digits as the type can keep through a solve.
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9}


def ot_loss(
    x: Any,
    y: Any,
    eps: float = 0.0,
    debias: bool = False,
    *,
    tol: float | None = None,
    max_iter: int = MAX_ROUNDS,
    backend: str = "auto",
) -> Tensor:
    """The cost of moving the points x [N, D] onto y [M, D], under |x - y|^2 and uniform weights.

    With eps 0 it is the mean cost of the exact one-to-one matching, so N must equal M. Above 0 it is `sinkhorn`'s
    regularised value, and with `debias` the Sinkhorn divergence, OT(x, y) - (OT(x, x) + OT(y, y)) / 2.
    It is computed in float64 if an input is, and otherwise in float32. NaN in gives NaN out.
    """
    eps = checks.entropy_weight(eps, "eps", allow_zero=True)
    x, y = _alike(*_matching(x, y, "x", "y", same_count=eps == 0))
    tol = TOLERANCES[x.dtype] if tol is None else checks.number(tol, "tol", allow_zero=True)
    settings = Settings(eps, math.inf, tol, checks.count(max_iter, "max_iter"), False, backend)
    return _loss(x, y, settings, debias, 1.0, None)


def _loss(x: Tensor, y: Tensor, settings: Settings, debias: bool, scale: float, tables: Tables | None) -> Tensor:
    value = transport(x, y, settings, scale, tables)
    if debias and settings.eps > 0:
        value = value - transport(x, x, settings, scale / 2, tables and tables._replace(y=tables.x))
        value = value - transport(y, y, settings, scale / 2, tables and tables._replace(x=tables.y))
        value = value.masked_fill(value < 0, 0)  # unlike clamp, it lets a NaN through to the gradient
    return value


def _matching(x: Any, y: Any, x_name: str, y_name: str, same_count: bool = True) -> tuple[Tensor, Tensor]:
    x, y = as_real_tensor(x, x_name), as_real_tensor(y, y_name)
    ours, theirs = x.shape, y.shape
    if len(ours) != 2 or len(theirs) != 2 or ours[1] != theirs[1] or ours.numel() * theirs.numel() == 0:
        raise InputError(
            f"{x_name} has shape {list(ours)} and {y_name} {list(theirs)}; pass two matrices of the same width, "
            "with one row a point"
        )
    if same_count and ours[0] != theirs[0]:
        raise InputError(
            f"{x_name} has {ours[0]} rows and {y_name} {theirs[0]}, but they must pair up one to one; "
            "ot_loss with eps above 0 takes any two sizes"
        )
    return x, y


def _alike(*matrices: Tensor) -> list[Tensor]:
    """In the type to compute in."""
    kinds = {(x.dtype, x.device) for x in matrices}
    if len(kinds) == 1 and matrices[0].dtype in TOLERANCES:
        return list(matrices)
    if len({device for _, device in kinds}) > 1:
        raise InputError(f"the features lie on {', '.join(str(x.device) for x in matrices)}; move them to one device")
    return [x.to(checks.working_dtype(*matrices)) for x in matrices]


def prompt_features(image: Any, frozen_image: Any, text: Any, frozen_text: Any) -> list[Tensor]:
    return _alike(
        *_matching(image, frozen_image, "image", "frozen_image"), *_matching(text, frozen_text, "text", "frozen_text")
    )


def class_numbers(labels: Any, image: Tensor) -> Tensor:
    labels = as_real_tensor(labels, "labels")
    if labels.shape != image.shape[:1] or labels.is_floating_point():
        raise InputError(f"labels must be {image.shape[0]} class numbers, not {labels.dtype} {list(labels.shape)}")
    return labels.to(image.device, torch.int64)


class _PromptLoss(torch.nn.Module):
    def __init__(self, eps: float = 0.0, debias: bool = False, backend: str = "auto") -> None:
        super().__init__()
        self.eps, self.debias, self.backend = checks.entropy_weight(eps, "eps", allow_zero=True), debias, backend

    def _between(self, tuned: Tensor, frozen: Tensor, tables: Tables | None = None) -> Tensor:
        """Under Prompt-OT's cost |x - y|^2 / 2, which is `ot_loss` at twice the eps, halved."""
        settings = Settings(2 * self.eps, math.inf, TOLERANCES[tuned.dtype], MAX_ROUNDS, False, self.backend)
        return _loss(tuned, frozen, settings, self.debias, 0.5, tables)


class JointOTLoss(_PromptLoss):
    """Prompt-OT's loss: transport between the tuned and the frozen model's (image, text of its class) pairs."""

    def forward(self, image: Tensor, frozen_image: Tensor, text: Tensor, frozen_text: Tensor, labels: Tensor) -> Tensor:
        """Image features are [B, D], text features [K, D] and labels [B]. Scale the features to unit length first."""
        image, frozen_image, text, frozen_text = prompt_features(image, frozen_image, text, frozen_text)
        return self._between(image, frozen_image, Tables(text, frozen_text, class_numbers(labels, image)))


class SeparateOTLoss(_PromptLoss):
    """Transport between the tuned and the frozen image features, plus that between the text features."""

    def forward(self, image: Tensor, frozen_image: Tensor, text: Tensor, frozen_text: Tensor) -> Tensor:
        image, frozen_image, text, frozen_text = prompt_features(image, frozen_image, text, frozen_text)
        return self._between(image, frozen_image) + self._between(text, frozen_text)
