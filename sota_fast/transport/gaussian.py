"""`sota_fast.gaussian_log_likelihood`."""

import math
from typing import Any

import torch
from torch import Tensor

from sota_fast.backends import choose, load
from sota_fast.errors import InputError
from sota_fast.tensors import as_real_tensor, plain_arithmetic, widest_float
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
            f"x has shape {list(x.shape)} and means {list(means.shape)}; pass [..., N, D] and [..., K, D], neither empty"
        )
    (rows, width), classes, home = x.shape[-2:], means.shape[-2], x.device
    batch = checks.batch_shape(x=x.shape[:-2], means=means.shape[:-2])
    full = _is_full(covariance.shape, batch, width)
    batch = checks.batch_shape(x=batch, covariance=covariance.shape[: -2 if full else -1])
    name, device = choose(backend, None, home)
    differentiable = torch.is_grad_enabled() and any(value.requires_grad for value in (x, means, covariance))

    def flat(tensor: Tensor, dimensions: int) -> Tensor:
        own = tensor.shape[tensor.ndim - dimensions :]
        return tensor.expand(batch + own).reshape(-1, *own)

    with plain_arithmetic(device), torch.set_grad_enabled(differentiable):
        dtype = checks.working_dtype(x, means, covariance)
        x, means, covariance = (value.to(device, dtype) for value in (x, means, covariance))
        # About the means' centre, the expanded square cancels no more than the distances themselves require.
        centre = means.mean(-2, keepdim=True)
        _require_finite(centre, "means")
        points, offsets = x, means - centre
        if full:
            whitener, log_determinant = _whitener(covariance)
            points, offsets = (x - centre) @ whitener, offsets @ whitener
            centre, precisions = torch.zeros_like(centre), x.new_ones(width)
        else:
            precisions, log_determinant = 1 / covariance, covariance.log().sum(-1)
            if not log_determinant.isfinite().all():
                raise InputError("covariance must hold finite variances above 0; add a small floor to them")
        bias = (log_determinant + width * math.log(2 * math.pi)) / -2
        kernel = load("reference" if differentiable else name).log_densities
        result = kernel(
            flat(points, 2), flat(centre[..., 0, :], 1), flat(precisions, 1), flat(offsets, 2), flat(bias, 0)
        )
        if not result[..., 0].sum().isfinite():  # a bad entry of x spoils its whole row
            _require_finite(x, "x")
        return result.view(*batch, rows, classes).to(home)


def _is_full(shape: torch.Size, batch: torch.Size, width: int) -> bool:
    if shape[-1:] != (width,):
        raise InputError(
            f"covariance has shape {list(shape)}; pass variances [..., {width}] or [..., {width}, {width}]"
        )
    if shape[-2:] != (width, width):
        return False
    if width > 1 and len(shape) - 1 <= len(batch) and batch[-1] == width:
        raise InputError(
            f"covariance {list(shape)} could be one matrix, or variances for each of {width} problems; give a matrix as "
            "many dimensions as x (covariance[None]), or turn the variances into matrices (torch.diag_embed)"
        )
    return width > 1 or len(shape) - 1 > len(batch)


def _whitener(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """W with W W' the inverse of `covariance`, and its log-determinant. Factored in float64, which costs little."""
    _require_finite(covariance, "covariance")
    if (covariance - covariance.mT).abs().max() > 1e-3 * covariance.abs().max():
        raise InputError("covariance is not symmetric; pass variances [..., D] or a covariance matrix [..., D, D]")
    factor, failed = torch.linalg.cholesky_ex(covariance.to(widest_float(covariance.device)))
    if failed.any():
        raise InputError("covariance is not positive definite; add a small value to its diagonal")
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    whitener = torch.linalg.solve_triangular(factor.mT, identity, upper=True)
    return whitener.to(covariance.dtype), 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1).to(covariance.dtype)


def _require_finite(values: Tensor, name: str) -> None:
    if not values.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity; use finite values")
