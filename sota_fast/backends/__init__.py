"""The back ends, the protocol that they share, and the choice between them."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Literal, Protocol, cast

import torch
from torch import Tensor

from sota_fast.backends.block import Block
from sota_fast.backends.transport import Answers, Gaussians, Problems
from sota_fast.errors import InputError
from sota_fast.options import BACKEND_NAMES

BackendName = Literal["reference", "cpu", "triton"]


class Backend(Protocol):
    """A module of this package. Its tensors are float32 or float64, and lie on its device."""

    block_type: type[Block]

    def solve_transport(self, problems: Problems) -> Answers: ...

    def assign(self, cost: Tensor) -> Tensor:
        """Each row's column [N] in the cheapest matching under cost [N, N]. Entries that are not finite count as 0."""

    def log_densities(self, x: Tensor, gaussians: Gaussians) -> Tensor:
        """[B, N, K] for x [B, N, D]."""


def choose(backend: str, device: torch.device | str | None, home: torch.device) -> tuple[BackendName, torch.device]:
    """The back end and the device to compute on, for inputs that lie on `home`."""
    if backend not in BACKEND_NAMES:
        raise InputError(f"backend must be one of {', '.join(BACKEND_NAMES)}, not {backend!r}")
    if device is not None:
        place = _usable_device(device)
    elif backend == "cpu":
        place = torch.device("cpu")
    elif backend == "triton" and home.type != "cuda" and torch.cuda.is_available() and not _interpreting():
        place = _usable_device("cuda")
    else:
        place = home
    if backend == "auto":
        fused: BackendName = "triton" if place.type == "cuda" else "cpu"
        return "reference" if _obstacle(fused, place) else fused, place
    if obstacle := _obstacle(backend, place):
        raise InputError(f"backend {backend!r} {obstacle}; use backend='auto'")
    return cast(BackendName, backend), place


@cache
def load(backend: BackendName) -> Backend:
    return cast(Backend, import_module(f"{__name__}.{backend}"))


@cache
def _installed(module: str) -> bool:
    return find_spec(module) is not None


def _usable_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InputError(f"device {device!r} cannot be used here; try 'cpu'. ({str(error).splitlines()[0]})") from None


def _interpreting() -> bool:
    return _installed("triton") and import_module("triton").knobs.runtime.interpret


def _obstacle(backend: str, device: torch.device) -> str | None:
    """Why `backend` cannot run on `device`, if it cannot."""
    if backend == "cpu":
        if device.type != "cpu":
            return f"does not run on device {device}"
        if not _installed(f"{__name__}._portable"):
            return "is not built (pip install builds it)"
    elif backend == "triton":
        if not _installed("triton"):
            return "needs the triton package"
        nvidia = device.type == "cuda" and torch.version.hip is None
        if not (nvidia and torch.cuda.get_device_capability(device) >= (8, 0)) and not _interpreting():
            return "needs an NVIDIA GPU of compute capability 8.0 or more, or TRITON_INTERPRET=1"
    return None
