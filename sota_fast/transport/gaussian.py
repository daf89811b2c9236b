"""`sota_fast.gaussian_log_likelihood`."""

import math
from typing import Any

import torch
from torch import Tensor

from sota_fast.backends import choose, load
from sota_fast.backends.transport import Gaussians
from sota_fast.errors import InputError
from sota_fast.tensors import as_real_tensor, plain_arithmetic
from sota_fast.transport import checks


def gaussian_log_likelihood(x: Any, means: Any, covariance: Any, backend: str = "auto") -> Tensor:
    """log N(x_n; means_k, covariance) as [..., N, K], for Gaussians that share one covariance.

    Args:
        x: [..., N, D].
        means: [..., K, D].
        covariance: variances [..., D] or a positive definite matrix [..., D, D]. Leading dimensions broadcast.
        backend: "auto", "reference", "cpu" or "triton". If an input needs a gradient, "reference" runs.

    The result is float64 if any input is, and otherwise float32.
    """
    given = {"x": x, "means": means, "covariance": covariance}
    x, means, covariance = (as_real_tensor(value, name) for name, value in given.items())
    if x.ndim < 2 or means.ndim < 2 or x.shape[-1] != means.shape[-1] or 0 in (*x.shape, *means.shape):
        raise InputError(
            f"x has shape {list(x.shape)} and means {list(means.shape)}; "
            "pass [..., N, D] and [..., K, D], with no empty dimension"
        )
    width, home = x.shape[-1], x.device
    batch = checks.batch_shape(x=x.shape[:-2], means=means.shape[:-2])
    full = _is_full(covariance.shape, batch, width)
    batch = checks.batch_shape(x=batch, covariance=covariance.shape[: -2 if full else -1])
    name, device = choose(backend, None, home)
    differentiable = torch.is_grad_enabled() and any(value.requires_grad for value in (x, means, covariance))
    dtype = checks.working_dtype(x, means, covariance)

    def flat(tensor: Tensor, dimensions: int) -> Tensor:
        own = tensor.shape[-dimensions:]
        return tensor.expand(batch + own).reshape(-1, *own) if batch else tensor[None]

    with plain_arithmetic(device, differentiable):
        x, means, covariance = (value.to(device, dtype) for value in (x, means, covariance))
        points, centres = flat(x, 2), flat(means, 2)
        # About the means' centre, the expanded square cancels no more than the distances themselves require.
        centre, factor = centres.mean(1), flat(_cholesky(covariance), 2) if full else None
        variances = flat(covariance, 1) if factor is None else factor.diagonal(dim1=1, dim2=2).square()
        bias = (variances * (2 * math.pi)).log().sum(1) * -0.5
        gaussians = Gaussians(
            centre, torch.ones_like(centre) if full else variances.reciprocal(), centres, bias, factor
        )
        gaussians = gaussians._replace(offsets=gaussians.whiten(centres))
        result = load("reference" if differentiable else name).log_densities(points, gaussians)
        if not math.isfinite(result.detach()[..., 0].sum()):  # any bad value spoils a whole row
            _explain(x, means, covariance, full)
        return result.view(batch + result.shape[1:]).to(home)


def _is_full(shape: torch.Size, batch: torch.Size, width: int) -> bool:
    if shape[-1:] != (width,):
        raise InputError(
            f"covariance has shape {list(shape)}; pass variances [..., {width}] or [..., {width}, {width}]"
        )
    if shape[-2:] != (width, width):
        return False
    if width > 1 and len(shape) - 1 <= len(batch) and batch[-1] == width:
        raise InputError(
            f"covariance {list(shape)} could be one matrix, or variances for each of {width} problems; "
            "give a matrix as many dimensions as x (covariance[None]), or turn variances into matrices (diag_embed)"
        )
    return width > 1 or len(shape) - 1 > len(batch)


def _cholesky(covariance: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(covariance.mT, upper=True)  # in LAPACK's order, which saves copies
    # Only one triangle is read, so a lopsided matrix would pass unseen, but for its row and column sums.
    gap = (covariance.sum(-1) - covariance.sum(-2)).abs().amax(-1)
    if (failed | ~(gap <= 1e-3 * covariance.diagonal(dim1=-2, dim2=-1).sum(-1))).any():
        _require_finite(covariance, "covariance")
        fault = "positive definite; add a small value to its diagonal" if failed.any() else "symmetric"
        raise InputError(f"covariance is not {fault}")
    return factor.mT


def _explain(x: Tensor, means: Tensor, covariance: Tensor, full: bool) -> None:
    """Raise an error if an input is at fault. If none is, the log-density has rightly overflowed."""
    for name, values in ("x", x), ("means", means), ("covariance", covariance):
        _require_finite(values, name)
    if not full and covariance.min() <= 0:
        raise InputError("covariance must hold variances above 0; add a small floor to them")


def _require_finite(values: Tensor, name: str) -> None:
    if not values.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity; use finite values")
