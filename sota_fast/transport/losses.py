"""Optimal-transport losses between sets of features, among them the two of Prompt-OT."""

import math
from typing import Any

import torch
from torch import Tensor

from sota_fast.errors import InputError
from sota_fast.tensors import as_real_tensor
from sota_fast.transport import checks
from sota_fast.transport.points import Settings, transport

# The default marginal error: gradients are then good to about as many digits as the type can keep through a solve.
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9}


def ot_loss(
    x: Any,
    y: Any,
    eps: float = 0.0,
    debias: bool = False,
    *,
    tol: float | None = None,
    max_iter: int = 10_000,
    backend: str = "auto",
) -> Tensor:
    """The cost of moving the points x [N, D] onto y [M, D], under |x - y|^2 and uniform weights.

    With eps 0 it is the mean cost of the exact one-to-one matching, so N must equal M. Above 0 it is `sinkhorn`'s
    regularised value, and with `debias` the Sinkhorn divergence, OT(x, y) - (OT(x, x) + OT(y, y)) / 2.
    It is computed in float64 if an input is, and otherwise in float32. NaN in gives NaN out.
    """
    eps = checks.entropy_weight(eps, "eps", allow_zero=True)
    x, y = matching_points(x, y, "x", "y", same_count=eps == 0)
    tol = TOLERANCES[x.dtype] if tol is None else checks.number(tol, "tol", allow_zero=True)
    settings = Settings(eps, math.inf, tol, checks.count(max_iter, "max_iter"), False, backend)
    value = transport(x, y, settings)
    if debias and eps > 0:
        value = value - (transport(x, x, settings) + transport(y, y, settings)) / 2
        value = value.masked_fill(value < 0, 0)  # unlike clamp, it lets a NaN through to the gradient
    return value


def matching_points(x: Any, y: Any, x_name: str, y_name: str, same_count: bool) -> tuple[Tensor, Tensor]:
    """Two matrices of one width, in the type to compute in."""
    x, y = as_real_tensor(x, x_name), as_real_tensor(y, y_name)
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1] or x.numel() == 0 or y.numel() == 0:
        raise InputError(
            f"{x_name} has shape {list(x.shape)} and {y_name} {list(y.shape)}; pass two matrices of the same width, "
            "with one row a point"
        )
    if same_count and x.shape[0] != y.shape[0]:
        raise InputError(
            f"{x_name} has {x.shape[0]} rows and {y_name} {y.shape[0]}, but they must pair up one to one; "
            "ot_loss with eps above 0 takes any two sizes"
        )
    if x.device != y.device:
        raise InputError(f"{x_name} is on {x.device} and {y_name} on {y.device}; move them to one device")
    dtype = checks.working_dtype(x, y)
    return x if x.dtype == dtype else x.to(dtype), y if y.dtype == dtype else y.to(dtype)


def joint_points(image: Any, frozen_image: Any, text: Any, frozen_text: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """Each image's feature joined with its class's text feature: for the tuned model, and for the frozen one."""
    images = matching_points(image, frozen_image, "image", "frozen_image", same_count=True)
    texts = matching_points(text, frozen_text, "text", "frozen_text", same_count=True)
    labels = as_real_tensor(labels, "labels")
    if labels.shape != images[0].shape[:1] or labels.is_floating_point():
        raise InputError(f"labels must be {images[0].shape[0]} class numbers, not {labels.dtype} {list(labels.shape)}")
    labels = labels.to(images[0].device, torch.int64)
    try:
        tuned, frozen = (torch.cat([x, t.index_select(0, labels)], 1) for x, t in zip(images, texts, strict=True))
    except IndexError:
        raise InputError(f"labels must lie between 0 and {texts[0].shape[0] - 1}, the last row of text") from None
    return tuned, frozen


class _PromptLoss(torch.nn.Module):
    def __init__(self, eps: float = 0.0, debias: bool = False, backend: str = "auto") -> None:
        super().__init__()
        self.eps, self.debias, self.backend = checks.entropy_weight(eps, "eps", allow_zero=True), debias, backend

    def _between(self, tuned: Tensor, frozen: Tensor) -> Tensor:
        """Under Prompt-OT's cost |x - y|^2 / 2, which is `ot_loss` at twice the eps, halved."""
        return ot_loss(tuned, frozen, 2 * self.eps, self.debias, backend=self.backend) * 0.5


class JointOTLoss(_PromptLoss):
    """Prompt-OT's loss: transport between the tuned and the frozen model's (image, text of its class) pairs."""

    def forward(self, image: Tensor, frozen_image: Tensor, text: Tensor, frozen_text: Tensor, labels: Tensor) -> Tensor:
        """Image features are [B, D], text features [K, D] and labels [B]. Features are used as given: scale them first."""
        return self._between(*joint_points(image, frozen_image, text, frozen_text, labels))


class SeparateOTLoss(_PromptLoss):
    """Transport between the tuned and the frozen image features, plus that between the text features."""

    def forward(self, image: Tensor, frozen_image: Tensor, text: Tensor, frozen_text: Tensor) -> Tensor:
        images = matching_points(image, frozen_image, "image", "frozen_image", same_count=True)
        texts = matching_points(text, frozen_text, "text", "frozen_text", same_count=True)
        return self._between(*images) + self._between(*texts)
