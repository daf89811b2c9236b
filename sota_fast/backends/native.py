"""The compiled C++ kernels for this processor."""

import os
from functools import cache
from importlib import import_module
from typing import Any

from sota_fast.errors import InputError


def variants() -> list[str]:
    """The instruction sets that this processor can run, fastest first."""
    return _module("portable").variants()


def kernels() -> Any:
    """The module for the fastest instruction set, or for the one that SOTA_FAST_CPU names."""
    return _chosen(os.environ.get("SOTA_FAST_CPU"))


@cache
def _chosen(forced: str | None) -> Any:
    if forced and forced not in variants():
        raise InputError(f"SOTA_FAST_CPU is {forced!r}, but this processor runs only {', '.join(variants())}")
    return _module(forced or variants()[0])


def _module(variant: str) -> Any:
    import torch  # noqa: F401  (loaded first, so that the kernels share its OpenMP threads)

    return import_module(f"{__package__}._{variant}")
