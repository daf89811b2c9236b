"""Label images with SOTA (self-adaptive optimal transport), on fused CPU and GPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sota_fast.errors import InputError
    from sota_fast.solver.api import solve
    from sota_fast.solver.inputs import ZeroShot
    from sota_fast.solver.model import Model, load
    from sota_fast.solver.solution import Solution

__version__ = "0.1.0"
__all__ = ["InputError", "Model", "Solution", "ZeroShot", "load", "solve"]

# Names load on first use, so that `sota-fast --help` does not wait for torch.
_MODULES = {
    "InputError": "errors",
    "Model": "solver.model",
    "Solution": "solver.solution",
    "ZeroShot": "solver.inputs",
    "load": "solver.model",
    "solve": "solver.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
