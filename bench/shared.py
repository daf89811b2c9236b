"""Optional material that lies outside the repository: real feature sets, and the yardstick solver."""

import importlib.util
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType

from safetensors.torch import load_file
from torch import Tensor

from bench.workloads import LOGIT_SCALE, Problem

FOLDER = Path(os.environ.get("SOTA_FAST_SHARED", Path(__file__).parents[2] / "shared"))
SET_NAMES = ("whu_rs19", "eurosat", "caltech101", "flowers102")


@dataclass(frozen=True)
class FeatureSet:
    problem: Problem
    scenarios: dict[str, list[Tensor | slice]]  # the row numbers of each draw
    tensors: dict[str, Tensor]


def set_path(name: str) -> Path:
    return FOLDER / "data" / f"{name}.safetensors"


@cache
def feature_set(path: Path, models: tuple[str, ...] | None = None) -> FeatureSet:
    """Reads `features.MODEL`, `text.MODEL`, `labels` and any `subset.SCENARIO.DRAW`; of all models, or of `models`."""
    tensors = load_file(path)

    def named(group: str) -> list[str]:
        return sorted(key.removeprefix(f"{group}.") for key in tensors if key.startswith(f"{group}."))

    chosen = models or named("features")
    vlms = [m for m in chosen if m in named("text")]
    features = [tensors[f"features.{m}"].float() for m in vlms + [m for m in chosen if m not in vlms]]
    logits = [LOGIT_SCALE * x @ tensors[f"text.{m}"].float().T for x, m in zip(features, vlms, strict=False)]
    scenarios: dict[str, list[Tensor | slice]] = {"all": [slice(None)]}
    for subset in named("subset"):
        scenarios.setdefault(subset.split(".")[0], []).append(tensors[f"subset.{subset}"].long())
    return FeatureSet(Problem(features, logits, tensors["labels"].long()), scenarios, tensors)


@cache
def yardstick() -> ModuleType | None:
    """The module `yardstick.py`, where it is present."""
    spec = importlib.util.spec_from_file_location("yardstick", FOLDER / "yardstick.py")
    if not (FOLDER / "yardstick.py").exists() or spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
