"""Users' own features: files of named tensors, and bare matrices. They are mapped, and no code is unpickled."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from sota_fast.errors import InputError
from sota_fast.labelling.problem import CLIP_SCALE, Problem, numbered
from sota_fast.solver.model import Texts
from sota_fast.tensors import as_real_tensor


def read_feature_files(features: Sequence[Path], texts: Sequence[Path], logits: Sequence[Path]) -> Problem:
    """One file of `features.MODEL` and `text.MODEL`, or one matrix a model. `texts` go with the first models."""
    content, metadata = read_tensors(features[0])
    if len(features) == 1 and any(name.startswith("features.") for name in content):
        problem = _named(features[0], content, metadata)
    else:
        problem = Problem(numbered(len(features)), list(map(read_matrix, features)))
    if texts:
        if len(texts) > len(problem.features):
            raise InputError(f"there are {len(texts)} --text files for {len(problem.features)} models' features.")
        problem = replace(problem, texts=[Texts(m, read_matrix(path), CLIP_SCALE) for m, path in enumerate(texts)])
    problem = replace(problem, logits=list(map(read_matrix, logits)))
    names = features if len(features) > 1 else [f"{features[0]} ({model})" for model in problem.models]
    for name, matrix in zip([*names, *logits], [*problem.features, *problem.logits], strict=True):
        if len(matrix) != problem.count:
            raise InputError(
                f"{name} has {len(matrix)} rows, and {names[0]} {problem.count}. Each needs one row an image."
            )
    return problem


def read_matrix(path: Path) -> Tensor:
    content, _ = read_tensors(path)
    if len(content) != 1:
        raise InputError(f"{path} holds {len(content)} tensors ({', '.join(content):.80}), but should hold one matrix.")
    return _matrix(path, *content.popitem())


def read_tensors(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """By name, and the metadata."""
    if not path.is_file():
        raise InputError(f"there is no file {path}.")
    try:
        match path.suffix.lower():
            case ".safetensors":
                with safetensors.safe_open(path, "pt") as file:
                    return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
            case ".npy":
                return {"its array": np.load(path, mmap_mode="r", allow_pickle=False)}, {}
            case ".pt" | ".pth":
                content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                return {str(k): v for k, v in content.items()} if isinstance(content, dict) else {
                    "its content": content
                }, {}
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, and loading that could run code. Save the tensors alone."
        ) from None
    except (safetensors.SafetensorError, RuntimeError, ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged or holds no plain arrays: {str(error).splitlines()[0]}") from None
    raise InputError(f"{path} is not a feature store, nor a .safetensors, .npy or .pt file.")


def _named(path: Path, content: dict[str, Any], metadata: dict[str, str]) -> Problem:
    def group(prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): _matrix(path, name, content[name])
            for name in sorted(content)
            if name.startswith(prefix)
        }

    features, texts = group("features."), group("text.")
    if strays := texts.keys() - features.keys():
        raise InputError(f"{path} has text.{min(strays)}, but no features.{min(strays)}.")
    models = [*texts, *(name for name in features if name not in texts)]
    try:
        classes = json.loads(metadata["classes"]) if "classes" in metadata else content.get("classes")
    except ValueError:
        classes = False
    if classes is not None and not (isinstance(classes, list) and all(isinstance(name, str) for name in classes)):
        raise InputError(f"the classes of {path} are not a list of names.")
    truth = as_real_tensor(content["labels"], f"{path}: labels") if "labels" in content else None
    if truth is not None and truth.shape != features[models[0]].shape[:1]:
        raise InputError(f"{path} has labels of shape {list(truth.shape)} for {len(features[models[0]])} images.")
    prompts = [Texts(m, text, CLIP_SCALE) for m, text in enumerate(texts.values())]
    return Problem(models, [features[name] for name in models], prompts, classes=classes, truth=truth)


def _matrix(path: Path, name: str, value: Any) -> Tensor:
    matrix = as_real_tensor(value, f"{path}: {name}").detach()
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise InputError(f"{path}: {name} has shape {list(matrix.shape)}, but should be a matrix.")
    return matrix
