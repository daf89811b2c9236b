"""The fitted model: it classifies new images one by one, and lives in a versioned safetensors file."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sota_fast.backends import choose
from sota_fast.backends.block import Layout, Scoring
from sota_fast.errors import InputError
from sota_fast.files import atomic_write
from sota_fast.solver.inputs import Inputs
from sota_fast.solver.mixtures import Mixtures
from sota_fast.solver.rows import load_blocks
from sota_fast.tensors import plain_arithmetic

FORMAT = "sota-fast-model"
VERSION = "1"


class Weights(NamedTuple):
    alpha: Tensor  # [V], one for each entry of `features`
    beta: Tensor  # [U], one for each entry of `logits`


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    means: list[Tensor]  # for each model, [K, D]
    covariances: list[Tensor]  # for each model, variances [D] or a matrix [D, D]
    weights: Weights
    temperature: float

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
        tensors = self.weights._asdict()
        for v, (means, covariance) in enumerate(zip(self.means, self.covariances, strict=True)):
            tensors |= {f"means.{v}": means, f"covariance.{v}": covariance}
        tensors = {name: value.cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
        metadata = {"format": FORMAT, "version": VERSION, "temperature": repr(self.temperature)}
        with atomic_write(path) as temporary:
            temporary.write_bytes(safetensors.torch.save(tensors, metadata))

    def __repr__(self) -> str:
        return f"Model({self._describe()})"

    def _describe(self) -> str:
        return _describe([means.shape[1] for means in self.means], len(self.weights.beta), len(self.means[0]))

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
            slopes, intercepts = mixtures.linear_form(self.temperature, layout.dtype)
            weights = torch.cat(self.weights).to(place, layout.dtype)
            for block in load_blocks(inputs, name, layout):
                block.score(Scoring(slopes, intercepts, weights / weights.sum()))
                results.append(keep(block.scores[:, : inputs.classes]).to(inputs.device))
        return torch.cat(results)


def load(path: str | os.PathLike[str]) -> Model:
    """Read a file that `Model.save` wrote."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise InputError(f"{path} is not a sota-fast model; pass a file that model.save wrote")
            if metadata.get("version") != VERSION:
                raise InputError(f"{path} has format version {metadata.get('version')}; upgrade sota-fast to read it")
            weights = Weights(file.get_tensor("alpha").clone(), file.get_tensor("beta").clone())
            means, covariances = (
                [file.get_tensor(f"{name}.{v}").clone() for v in range(len(weights.alpha))]
                for name in ("means", "covariance")
            )
            model = Model(means, covariances, weights, float(metadata["temperature"]))
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged or is not a sota-fast model ({error}); save the model again") from None
    if not _is_sound(model):
        raise InputError(f"{path} is damaged: its tensors do not make a model; save the model again")
    return model


def _describe(widths: list[int], semantic_models: int, classes: int) -> str:
    return f"features of widths {widths} and {semantic_models} set(s) of logits over {classes} classes"


def _is_sound(model: Model) -> bool:
    fitting = all(
        means.ndim == 2
        and len(means) == len(model.means[0])
        and covariance.shape == (means.shape[1],) * min(model.covariances[0].ndim, 2)
        for means, covariance in zip(model.means, model.covariances, strict=True)
    )
    finite = all(x.isfinite().all() for x in (*model.means, *model.covariances, *model.weights))
    return bool(model.means) and fitting and finite and model.temperature > 0
