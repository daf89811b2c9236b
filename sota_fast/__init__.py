"""Label images with SOTA (self-adaptive optimal transport), on fused CPU and GPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sota_fast.encoders.precision import MixedPrecision
    from sota_fast.errors import ConvergenceWarning, InputError
    from sota_fast.prompt.api import evaluate_prompts, tune
    from sota_fast.prompt.model import PromptedCLIP
    from sota_fast.prompt.results import compare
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
    "MixedPrecision",
    "Model",
    "PromptedCLIP",
    "SeparateOTLoss",
    "Solution",
    "TransportResult",
    "ZeroShot",
    "compare",
    "evaluate_prompts",
    "gaussian_log_likelihood",
    "load",
    "ot_loss",
    "sinkhorn",
    "solve",
    "tune",
]
_MODULES = {
    "errors": ("ConvergenceWarning", "InputError"),
    "encoders.precision": ("MixedPrecision",),
    "prompt.api": ("evaluate_prompts", "tune"),
    "prompt.model": ("PromptedCLIP",),
    "prompt.results": ("compare",),
    "solver.api": ("solve",),
    "solver.inputs": ("ZeroShot",),
    "solver.model": ("Model", "load"),
    "solver.solution": ("Solution",),
    "transport.gaussian": ("gaussian_log_likelihood",),
    "transport.losses": ("JointOTLoss", "SeparateOTLoss", "ot_loss"),
    "transport.result": ("TransportResult",),
    "transport.sinkhorn": ("sinkhorn",),
}


def __getattr__(name: str) -> Any:
    """The names load on first use, so that `sota-fast --help` does not wait for torch."""
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"{__name__}.{module}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
