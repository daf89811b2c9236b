"""Stands in for `import ot`: `sinkhorn` and `sinkhorn2` are ours, and every other name is POT's own."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sota_fast.errors import InputError
from sota_fast.tensors import as_real_tensor
from sota_fast.transport import checks
from sota_fast.transport.implicit import differentiable_plan
from sota_fast.transport.sinkhorn import solve_quietly

# These differ only in how they reach the plan. Ours is stable at any eps, so one solver serves them all.
_METHODS = ("sinkhorn", "sinkhorn_log", "sinkhorn_stabilized", "sinkhorn_epsilon_scaling")
_FLOAT32_ERROR = 1e-6  # no float32 plan meets POT's default stopThr of 1e-9


def sinkhorn(
    a: Any,
    b: Any,
    M: Any,
    reg: float,
    method: str = "sinkhorn",
    numItermax: int = 1000,
    stopThr: float = 1e-9,
    verbose: bool = False,
    log: bool = False,
    warn: bool = True,
    warmstart: Any = None,
    **unsupported: Any,
) -> Any:
    """The entropic plan, as `ot.sinkhorn` gives it. Where b holds one histogram a column, their costs instead."""
    plan, cost, record = _solve(a, b, M, reg, method, numItermax, stopThr, verbose, log, warn, warmstart, unsupported)
    return _like(M, plan if plan.ndim == 2 else _spent(plan, cost), record)


def sinkhorn2(
    a: Any,
    b: Any,
    M: Any,
    reg: float,
    method: str = "sinkhorn",
    numItermax: int = 1000,
    stopThr: float = 1e-9,
    verbose: bool = False,
    log: bool = False,
    warn: bool = False,
    warmstart: Any = None,
    **unsupported: Any,
) -> Any:
    """<plan, M>, as `ot.sinkhorn2` gives it."""
    plan, cost, record = _solve(a, b, M, reg, method, numItermax, stopThr, verbose, log, warn, warmstart, unsupported)
    return _like(M, _spent(plan, cost), record)


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__version__":
        raise AttributeError(name)
    try:
        return getattr(import_module("ot"), name)
    except ModuleNotFoundError as error:
        raise AttributeError(f"ot.{name} is POT's own; install it with `pip install pot`") from error


def _solve(
    a: Any,
    b: Any,
    M: Any,
    reg: float,
    method: str,
    max_iter: int,
    threshold: float,
    verbose: bool,
    log: bool,
    warn: bool,
    warmstart: Any,
    unsupported: dict[str, Any],
) -> tuple[Tensor, Tensor, dict[str, Any] | None]:
    """The plan [N, M] or [histograms, N, M], the cost, and POT's log if wanted."""
    if refused := [
        *unsupported,
        *["verbose"] * bool(verbose),
        *[f"method={method!r}"] * (method.lower() not in _METHODS),
    ]:
        raise InputError(f"{', '.join(refused)}: not supported; leave it out, or call POT's own ot.bregman functions")
    cost = as_real_tensor(M, "M")
    if cost.ndim != 2:
        raise InputError(f"M must be a matrix, not of shape {list(cost.shape)}; sota_fast.sinkhorn takes batches")
    given = as_real_tensor(a, "a"), as_real_tensor(b, "b")
    dtype = checks.working_dtype(cost, *(x for x in given if x.numel())) if cost.is_floating_point() else torch.float64
    cost = cost.to(dtype)
    a, b = (x.to(cost) if x.numel() else cost.new_full((n,), 1 / n) for x, n in zip(given, cost.shape, strict=True))
    b, reg = b.t(), checks.number(reg, "reg")
    init = None
    if warmstart is not None:  # the logarithms of POT's scalings u and v, which include the marginals
        scalings = (as_real_tensor(x, "warmstart").to(cost).t() for x in warmstart)
        init = [(reg * (x - w.log())).where(w > 0, 0) for x, w in zip(scalings, (a, b), strict=True)]
    # POT bounds the L2 error, in the marginals' own units. The L1 error, which is bounded here, is never smaller.
    tol = checks.number(threshold, "stopThr", allow_zero=True) / max(float(a.detach().sum()), 1e-300)
    tol = max(tol, _FLOAT32_ERROR) if dtype == torch.float32 else tol
    with torch.no_grad():
        result = solve_quietly(cost, a, b, reg, tol, max_iter, init, None, "auto")
    if warn:
        result.warn_unless_converged(stacklevel=4)
    plan = result.plan
    if torch.is_grad_enabled() and any(x.requires_grad for x in (cost, a, b)):
        plan = differentiable_plan(plan, result.f, result.g, cost, a, b, reg)
    if not log:
        return plan, cost, None
    log_u, log_v = ((x / reg + w.detach().log()).t() for x, w in ((result.f, a), (result.g, b)))
    error = torch.linalg.vector_norm(result.plan.sum(-2) - b.detach())
    scalings_and_logs = {"u": log_u.exp(), "v": log_v.exp(), "log_u": log_u, "log_v": log_v}
    record = {key: _like(M, value) for key, value in scalings_and_logs.items()}
    return plan, cost, {"err": [_like(M, error)], "niter": int(result.iterations.max()) - 1, **record}


def _spent(plan: Tensor, cost: Tensor) -> Tensor:
    return (plan * cost.nan_to_num(posinf=0)).sum((-2, -1))


def _like(given: Any, result: Tensor, record: dict[str, Any] | None = None) -> Any:
    """Tensors for tensors, and otherwise NumPy."""
    converted = result if isinstance(given, Tensor) else result.detach().numpy()[()]
    return converted if record is None else (converted, record)
