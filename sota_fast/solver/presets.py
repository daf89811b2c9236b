"""The presets: values of one config. docs/solver.md and docs/adaptive.md explain the fields."""

from dataclasses import dataclass
from typing import Literal

from sota_fast.errors import InputError


@dataclass(frozen=True)
class Preset:
    covariance: Literal["diagonal", "full"] = "diagonal"  # about means of unit length, or about plain means
    temperature: float | None = 50.0  # None: the rule is set in each iteration, from how even the classes look
    weighting: Literal["agreement", "overlap"] = "agreement"
    # Sinkhorn stops after `rounds`, or once no entry of the plan moved by tolerance + tolerance_per_row x N.
    rounds: int = 15
    tolerance: float = 0.0
    tolerance_per_row: float = 1e-5
    # The first variances lie this far from 1 / width towards the data's own.
    data_variance: float = 0.0
    # The first means and variances stay in the later ones with the weight of this many rows.
    mean_rows: float = 0.0
    variance_rows: float = 0.0


PRESETS = {
    "adaptive": Preset(
        temperature=None, tolerance=1e-4, tolerance_per_row=0.0, data_variance=0.5, mean_rows=0.1, variance_rows=20.0
    ),
    "released": Preset(),
    "paper": Preset(covariance="full", temperature=1.0, weighting="overlap"),
}


def find_preset(preset: str | Preset) -> Preset:
    if isinstance(preset, Preset):
        return preset
    if preset not in PRESETS:
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    return PRESETS[preset]
