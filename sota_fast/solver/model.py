"""The fitted model: it classifies new images one by one, and lives in a versioned safetensors file."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sota_fast.backends import choose
from sota_fast.backends import load as load_backend
from sota_fast.backends.block import Layout
from sota_fast.errors import InputError
from sota_fast.files import Format
from sota_fast.solver.heap import Heap
from sota_fast.solver.inputs import Inputs
from sota_fast.solver.memory import plan_one_pass
from sota_fast.solver.mixtures import Mixtures
from sota_fast.solver.rule import Rule
from sota_fast.solver.survey import load_blocks
from sota_fast.tensors import plain_arithmetic

FORMAT = Format("sota-fast-model", "1", "a sota-fast model")


class Texts(NamedTuple):
    """The classes as one vision-language model sees them."""

    model: int  # its place among the features
    features: Tensor  # [K, D]
    scale: float  # of its logits


class Origin(NamedTuple):
    """What the commands keep with a model, so that `predict` needs only the new images."""

    classes: list[str]
    models: list[str]
    keys: list[str] | None  # the models' keys in a feature store, if they can be loaded by name
    texts: list[Texts]


class Top(NamedTuple):
    probabilities: Tensor  # [N, k], largest first
    classes: Tensor  # [N, k]


def check_top(k: int, classes: int) -> None:
    if not 1 <= k <= classes:
        raise InputError(f"k must be between 1 and the number of classes, {classes}, not {k}")


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    means: list[Tensor]  # for each model, [K, D]
    covariances: list[Tensor]  # for each model, variances [D] or a matrix [D, D]
    rule: Rule  # the models' weights, and the biases that carry the classes' proportions
    proportions: Tensor  # [K], in the images that it was fitted on
    origin: Origin | None = None

    def predict(
        self, features: Any, logits: Any, backend: str = "auto", device: torch.device | str | None = None
    ) -> Tensor:
        """The class [N] of each new image. Pass the models in the order that `solve` was given."""
        return torch.cat(
            [scores.argmax(1).to(home) for scores, home in self._scores(features, logits, backend, device)]
        )

    def predict_proba(
        self, features: Any, logits: Any, backend: str = "auto", device: torch.device | str | None = None
    ) -> Tensor:
        """The weighted mean [N, K] of all models' posteriors for each new image."""
        return torch.cat([scores.to(home) for scores, home in self._scores(features, logits, backend, device)])

    def predict_top(
        self, features: Any, logits: Any, k: int, backend: str = "auto", device: torch.device | str | None = None
    ) -> Top:
        """The `k` largest entries of `predict_proba`, without its [N, K] matrix."""
        check_top(k, len(self.proportions))
        parts = [
            [x.to(home) for x in scores.topk(k)] for scores, home in self._scores(features, logits, backend, device)
        ]
        return Top(*map(torch.cat, zip(*parts, strict=True)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. An earlier file at `path` is replaced only once the new one is whole."""
        tensors = self.rule.tensors() | {"proportions": self.proportions}
        for v, (means, covariance) in enumerate(zip(self.means, self.covariances, strict=True)):
            tensors |= {f"means.{v}": means, f"covariance.{v}": covariance}
        metadata = {}
        if self.origin:
            tensors |= {f"text.{u}": text.features.float() for u, text in enumerate(self.origin.texts)}
            texts = [(text.model, text.scale) for text in self.origin.texts]
            metadata["origin"] = json.dumps(self.origin._asdict() | {"texts": texts})
        FORMAT.write(path, {name: value.cpu().numpy() for name, value in tensors.items()}, **metadata)

    def __repr__(self) -> str:
        return f"Model({self._describe()})"

    def _describe(self) -> str:
        return _describe([means.shape[1] for means in self.means], len(self.rule.beta), len(self.means[0]))

    def _scores(
        self, features: Any, logits: Any, backend: str, device: torch.device | str | None
    ) -> Iterator[tuple[Tensor, torch.device]]:
        """A block at a time, with the inputs' device."""
        inputs = Inputs.of(features, logits)
        given = _describe(list(inputs.widths), len(inputs.logits), inputs.classes)
        if given != self._describe():
            raise InputError(
                f"the model was fitted on {self._describe()}, but got {given}; pass the same models in the same order"
            )
        name, place = choose(backend, device, inputs.device)
        precise = self.covariances[0].ndim == 2
        layout = Layout(inputs.widths, inputs.classes, place, inputs.dtype_on(name), precise, keep_visual=False)
        with plain_arithmetic(place):
            mixtures = Mixtures.stack([m.to(place) for m in self.means], [c.to(place) for c in self.covariances])
            rule = self.rule.to(place, layout.dtype)
            scoring = rule.scoring(mixtures, 1 / (rule.alpha.sum() + rule.beta.sum()))
            block_type = load_backend(name).block_type
            scoring = block_type.prepare(scoring, layout)
            plan = plan_one_pass(layout, inputs.rows)
            for block in load_blocks(inputs, block_type, layout, plan, Heap(plan.allowance)):
                block.score(scoring)
                yield block.scores[:, : inputs.classes], inputs.device


def load(path: str | os.PathLike[str]) -> Model:
    """Read a file that `Model.save` wrote."""
    with FORMAT.reading(path) as (arrays, metadata):
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        models = range(len(tensors["alpha"]))
        means, covariances = ([tensors.pop(f"{name}.{v}") for v in models] for name in ("means", "covariance"))
        proportions = tensors.pop("proportions")
        origin = None
        if "origin" in metadata:
            origin = Origin(**(facts := json.loads(metadata["origin"])))
            texts = [
                Texts(int(m), tensors.pop(f"text.{u}"), float(scale)) for u, (m, scale) in enumerate(facts["texts"])
            ]
            origin = origin._replace(texts=texts)
            if (len(origin.classes), len(origin.models)) != (len(proportions), len(means)):
                raise ValueError("its names do not fit its tensors")
        model = Model(means, covariances, Rule(**tensors), proportions, origin)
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
