"""The back ends, and the choice between them. `block.py` is the protocol that they share."""

from importlib import import_module
from importlib.util import find_spec
from typing import Literal, cast

import torch

from sota_fast.backends.block import Block
from sota_fast.errors import InputError
from sota_fast.options import BACKEND_NAMES

BackendName = Literal["reference", "cpu", "triton"]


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


def block_type(backend: BackendName) -> type[Block]:
    return getattr(import_module(f"{__name__}.{backend}"), f"{backend.capitalize()}Block")


def _usable_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise InputError(f"device {device!r} cannot be used here; try 'cpu'. ({str(error).splitlines()[0]})") from None


def _interpreting() -> bool:
    return find_spec("triton") is not None and import_module("triton").knobs.runtime.interpret


def _obstacle(backend: str, device: torch.device) -> str | None:
    """Why `backend` cannot run on `device`, if it cannot."""
    if backend == "cpu":
        if device.type != "cpu":
            return f"does not run on device {device}"
        if find_spec(f"{__name__}._portable") is None:
            return "is not built (pip install builds it)"
    elif backend == "triton":
        if find_spec("triton") is None:
            return "needs the triton package"
        nvidia = device.type == "cuda" and torch.version.hip is None
        if not (nvidia and torch.cuda.get_device_capability(device) >= (8, 0)) and not _interpreting():
            return "needs an NVIDIA GPU of compute capability 8.0 or more, or TRITON_INTERPRET=1"
    return None
