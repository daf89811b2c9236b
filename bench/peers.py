"""Other libraries' Sinkhorn solvers, each as a function from a number of rounds to a plan, under uniform marginals."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

Solver = Callable[[int], Any]


def _pot(cost: Tensor, eps: float, tolerance: float, method: str, as_numpy: bool) -> Solver:
    ot = import_module("ot")
    a, b = (cost.new_full((size,), 1 / size) for size in cost.shape[-2:])
    a, b, matrix = (x.numpy() if as_numpy else x for x in (a, b, cost))

    def solve(rounds: int) -> Any:
        with warnings.catch_warnings(action="ignore"):
            if cost.ndim == 3:
                name = {"sinkhorn_log": "log_sinkhorn"}.get(method, method)
                return ot.solve_batch(matrix, eps, max_iter=rounds, tol=0, method=name, grad="detach").plan
            return ot.sinkhorn(a, b, matrix, eps, method, numItermax=rounds, stopThr=0, warn=False)

    return solve


def _ott(cost: Tensor, eps: float, tolerance: float, log_domain: bool) -> Solver:
    """It stops on the L1 error itself. Compilation is not timed."""
    jax, geometry = import_module("jax"), import_module("ott.geometry.geometry")
    linear = import_module("ott.solvers.linear")

    def one(matrix: Any, rounds: int) -> Any:
        options = {"lse_mode": log_domain, "threshold": 0.99 * tolerance, "max_iterations": rounds}
        return linear.solve(geometry.Geometry(matrix, epsilon=eps), **options).matrix

    compiled = jax.jit(jax.vmap(one, (0, None)) if cost.ndim == 3 else one, static_argnums=1)
    matrix = jax.numpy.asarray(cost.numpy())
    # Each limit is compiled anew, so there are few of them.
    return lambda rounds: compiled(matrix, 10 * 4 ** math.ceil(math.log(rounds / 10, 4))).block_until_ready()


def _geomloss(cost: Tensor, eps: float, tolerance: float) -> Solver:
    ot = import_module("geomloss.ot")
    return lambda rounds: (ot.solve_batch if cost.ndim == 3 else ot.solve)(cost, reg=eps, max_iter=rounds).plan


def _regot(cost: Tensor, eps: float, tolerance: float, method: str) -> Solver:
    solve = getattr(import_module("regot"), f"sinkhorn_{method}")
    a, b = (np.full(size, 1 / size) for size in cost.shape[-2:])
    matrices = [np.asfortranarray(matrix) for matrix in cost.double().view(-1, *cost.shape[-2:]).numpy()]
    return lambda rounds: [solve(matrix, a, b, eps, tol=0, max_iter=rounds).plan for matrix in matrices]


PEERS: dict[str, Callable[[Tensor, float, float], Solver]] = {
    "pot-numpy": partial(_pot, method="sinkhorn", as_numpy=True),
    "pot-torch": partial(_pot, method="sinkhorn", as_numpy=False),
    "pot-log": partial(_pot, method="sinkhorn_log", as_numpy=False),
    "ott": partial(_ott, log_domain=False),
    "ott-log": partial(_ott, log_domain=True),
    "geomloss": _geomloss,
    "regot-splr": partial(_regot, method="splr"),
    "regot-ssns": partial(_regot, method="ssns"),
    "regot-lbfgs": partial(_regot, method="lbfgs_dual"),
}


def marginal_error(plan: Any, shape: torch.Size) -> float:
    """L1 error of the rows plus that of the columns, for the worst problem of a batch."""
    plan = (plan if isinstance(plan, Tensor) else torch.from_numpy(np.array(plan))).reshape(shape)
    rows, columns = ((plan.sum(axis, dtype=torch.float64) - 1 / shape[-3 - axis]).abs().sum(-1) for axis in (-1, -2))
    return float((rows + columns).max())
