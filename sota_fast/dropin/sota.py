"""The two functions of the SOTA authors' code, with their spelling, argument order and results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sota_fast.errors import InputError
from sota_fast.solver.api import solve
from sota_fast.solver.inputs import Inputs
from sota_fast.solver.model import Model
from sota_fast.solver.presets import PRESETS
from sota_fast.solver.rule import Rule
from sota_fast.tensors import as_real_tensor


@dataclass
class Gaussian:
    mu: Tensor  # [K, 1, D]
    std: Tensor  # [D]; variances, despite the name


def OptimalTrans(
    all_features: Any, true_labels: Any = None, y_hats: Any = None, cfg: Mapping[str, Any] | None = None
) -> tuple[Tensor, list[Tensor]] | tuple[list[Gaussian], Tensor, Tensor]:
    """Run the `released` preset on features and logits (`y_hats`), and print the accuracy if given labels.

    Returns (plan, each y_hat's softmax), or (mixtures, alpha, beta) where cfg["setting"] is "Inductive".
    """
    cfg = cfg or {}
    device, inputs = _device(cfg), Inputs.of(all_features, y_hats)
    truth = None if true_labels is None else _labels(true_labels, "true_labels", inputs.rows)
    solution = solve(inputs.features, inputs.logits, "released", eps=cfg.get("eps", 0.01), device=device)
    if truth is not None:
        _report(solution.labels, truth)
    if cfg.get("setting") != "Inductive":
        return solution.probabilities.to(device), [y[:].to(device, torch.float32).softmax(1) for y in inputs.logits]
    parameters = zip(solution.model.means, solution.model.covariances, strict=True)
    mixtures = [Gaussian(means[:, None].to(device), variances.to(device)) for means, variances in parameters]
    return mixtures, solution.weights.alpha.to(device), solution.weights.beta.to(device)


def evalute_test(
    cfg: Mapping[str, Any] | None,
    test_features: Any,
    test_labels: Any,
    y_hats: Any,
    mixtures: Sequence[Gaussian],
    alpha: Any,
    beta: Any,
) -> float:
    """Classify new images with what `OptimalTrans` fitted; print the accuracy and return it, in percent."""
    alpha, beta = (torch.tensor([float(weight) for weight in group]) for group in (alpha, beta))
    rule = Rule(alpha, beta, torch.tensor([PRESETS["released"].temperature] * len(alpha)))
    means, variances = [mixture.mu[:, 0] for mixture in mixtures], [mixture.std for mixture in mixtures]
    model = Model(means, variances, rule, torch.full((len(means[0]),), 1 / len(means[0])))
    labels = model.predict(test_features, y_hats, device=_device(cfg or {}))
    return _report(labels, _labels(test_labels, "test_labels", len(labels)))


def _device(cfg: Mapping[str, Any]) -> Any:
    device = cfg.get("device")
    return device if device is not None else "cuda" if torch.cuda.is_available() else "cpu"


def _labels(value: Any, name: str, rows: int) -> Tensor:
    labels = as_real_tensor(value, name).flatten()
    if len(labels) != rows:
        raise InputError(f"{name} has {len(labels)} entries for {rows} images; pass one class number an image")
    return labels


def _report(labels: Tensor, truth: Tensor) -> float:
    accuracy = 100 * int((labels == truth.to(labels.device)).sum()) / len(labels)
    print(f"Accuracy: {accuracy:.2f}%")
    return accuracy
