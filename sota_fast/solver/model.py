"""The fitted model: it classifies new images one by one, and lives in a versioned safetensors file."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sota_fast.backends import choose
from sota_fast.backends.block import Layout
from sota_fast.errors import InputError
from sota_fast.files import Format
from sota_fast.solver.inputs import Inputs
from sota_fast.solver.mixtures import Mixtures
from sota_fast.solver.rows import load_blocks
from sota_fast.solver.rule import Rule
from sota_fast.tensors import plain_arithmetic

FORMAT = Format("sota-fast-model", "1", "a sota-fast model")


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    means: list[Tensor]  # for each model, [K, D]
    covariances: list[Tensor]  # for each model, variances [D] or a matrix [D, D]
    rule: Rule  # the models' weights, and the biases that carry the classes' proportions
    proportions: Tensor  # [K], in the images that it was fitted on

    def predict(
        self, features: Any, logits: Any, backend: str = "auto", device: torch.device | str | None = None
    ) -> Tensor:
        """The class [N] of each new image. Pass the models in the order that `solve` was given."""
        return self._map_scores(features, logits, backend, device, lambda scores: scores.argmax(1))

    def predict_proba(
        self, features: Any, logits: Any, backend: str = "auto", device: torch.device | str | None = None
    ) -> Tensor:
        """The weighted mean [N, K] of all models' posteriors for each new image."""
        return self._map_scores(features, logits, backend, device, lambda scores: scores)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. An earlier file at `path` is replaced only once the new one is whole."""
        tensors = self.rule.tensors() | {"proportions": self.proportions}
        for v, (means, covariance) in enumerate(zip(self.means, self.covariances, strict=True)):
            tensors |= {f"means.{v}": means, f"covariance.{v}": covariance}
        FORMAT.write(path, {name: value.cpu().numpy() for name, value in tensors.items()})

    def __repr__(self) -> str:
        return f"Model({self._describe()})"

    def _describe(self) -> str:
        return _describe([means.shape[1] for means in self.means], len(self.rule.beta), len(self.means[0]))

    def _map_scores(
        self, features: Any, logits: Any, backend: str, device: torch.device | str | None, keep: Callable[..., Tensor]
    ) -> Tensor:
        inputs = Inputs.of(features, logits)
        given = _describe(list(inputs.widths), len(inputs.logits), inputs.classes)
        if given != self._describe():
            raise InputError(
                f"the model was fitted on {self._describe()}, but got {given}; pass the same models in the same order"
            )
        name, place = choose(backend, device, inputs.device)
        precise = self.covariances[0].ndim == 2
        layout = Layout(inputs.widths, inputs.classes, place, inputs.dtype_on(name), precise, keep_visual=False)
        results = []
        with plain_arithmetic(place):
            mixtures = Mixtures.stack([m.to(place) for m in self.means], [c.to(place) for c in self.covariances])
            rule = self.rule.to(place, layout.dtype)
            scoring = rule.scoring(mixtures, 1 / (rule.alpha.sum() + rule.beta.sum()))
            for block in load_blocks(inputs, name, layout):
                block.score(scoring)
                results.append(keep(block.scores[:, : inputs.classes]).to(inputs.device))
        return torch.cat(results)


def load(path: str | os.PathLike[str]) -> Model:
    """Read a file that `Model.save` wrote."""
    with FORMAT.reading(path) as (arrays, _):
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        models = range(len(tensors["alpha"]))
        means, covariances = ([tensors.pop(f"{name}.{v}") for v in models] for name in ("means", "covariance"))
        proportions = tensors.pop("proportions")
        model = Model(means, covariances, Rule(**tensors), proportions)
    if not _is_sound(model):
        raise InputError(f"{path} is damaged: its tensors do not make a model; save the model again")
    return model


def _describe(widths: list[int], semantic_models: int, classes: int) -> str:
    return f"features of widths {widths} and {semantic_models} set(s) of logits over {classes} classes"


def _is_sound(model: Model) -> bool:
    if not model.means or any(means.ndim != 2 for means in model.means):
        return False
    classes, visual, semantic = model.proportions.numel(), len(model.means), model.rule.beta.numel()
    shapes = {"beta": (semantic,), "mixture_bias": (classes,), "logit_bias": (semantic, classes)}
    expected = [(value, shapes.get(name, (visual,))) for name, value in model.rule.tensors().items()]
    for means, covariance in zip(model.means, model.covariances, strict=True):
        width = means.shape[1]
        expected += [(means, (classes, width)), (covariance, (width,) * min(model.covariances[0].ndim, 2))]
    return all(value.shape == shape and value.isfinite().all() for value, shape in expected)
