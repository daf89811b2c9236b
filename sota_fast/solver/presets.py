"""The presets: values of one config. docs/method.md explains each field."""

from dataclasses import dataclass
from typing import Literal

from sota_fast.errors import InputError


@dataclass(frozen=True)
class Preset:
    covariance: Literal["diagonal", "full"]
    unit_means: bool
    temperature: float
    weighting: Literal["agreement", "overlap"]
    rounds: int = 15  # of Sinkhorn in an iteration, at most
    tolerance: float = 1e-5  # Sinkhorn stops once no entry of the plan moved by this times N


PRESETS = {
    "released": Preset(covariance="diagonal", unit_means=True, temperature=50.0, weighting="agreement"),
    "paper": Preset(covariance="full", unit_means=False, temperature=1.0, weighting="overlap"),
}


def find_preset(preset: str | Preset) -> Preset:
    if isinstance(preset, Preset):
        return preset
    if preset not in PRESETS:
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    return PRESETS[preset]
