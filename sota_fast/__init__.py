"""Label images with SOTA (self-adaptive optimal transport), on fused CPU and GPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sota_fast.errors import ConvergenceWarning, InputError
    from sota_fast.solver.api import solve
    from sota_fast.solver.inputs import ZeroShot
    from sota_fast.solver.model import Model, load
    from sota_fast.solver.solution import Solution
    from sota_fast.transport.gaussian import gaussian_log_likelihood
    from sota_fast.transport.losses import JointOTLoss, SeparateOTLoss, ot_loss
    from sota_fast.transport.result import TransportResult
    from sota_fast.transport.sinkhorn import sinkhorn

__version__ = "0.1.0"
__all__ = [
    "ConvergenceWarning",
    "InputError",
    "JointOTLoss",
    "Model",
    "SeparateOTLoss",
    "Solution",
    "TransportResult",
    "ZeroShot",
    "gaussian_log_likelihood",
    "load",
    "ot_loss",
    "sinkhorn",
    "solve",
]
_MODULES = [
    ".errors",
    ".solver.api",
    ".solver.inputs",
    ".solver.model",
    ".transport.gaussian",
    ".transport.losses",
    ".transport.sinkhorn",
]


def __getattr__(name: str) -> Any:
    """The names load on first use, so that `sota-fast --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module in _MODULES:
        globals().update({key: value for key, value in vars(import_module(module, __name__)).items() if key in __all__})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
