"""Gaussian log-densities beside the matrix-product form in PyTorch."""

import math
from functools import partial

import pytest
import torch

import sota_fast as sf

pytestmark = pytest.mark.gpu
SHAPES = [(1_005, 19, 512), (27_000, 10, 512), (20_000, 397, 768), (50_000, 1_000, 1_024)]  # points, means, width


def product_form(x, means, covariance):
    if covariance.ndim == 2:
        factor = torch.linalg.cholesky(covariance)
        x, means = (torch.linalg.solve_triangular(factor.T, y, upper=True, left=False) for y in (x, means))
        precisions, log_determinant = torch.ones_like(means[0]), 2 * factor.diagonal().log().sum()
    else:
        precisions, log_determinant = 1 / covariance, covariance.log().sum()
    slopes = means * precisions
    intercepts = -((slopes * means).sum(1) + log_determinant + len(precisions) * math.log(2 * math.pi)) / 2
    return torch.addmm(intercepts, x, slopes.T).sub_((x.square() @ precisions)[:, None], alpha=0.5)


@pytest.mark.parametrize("who", ["ours", "pytorch"])
@pytest.mark.parametrize("kind", ["diagonal", "full"])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_log_likelihood(benchmark, time_call, ceilings, device, shape, kind, who):
    (points, classes, width), _ = shape, torch.manual_seed(0)
    x, means, root = (torch.randn(rows, width, device=device) for rows in (points, classes, 2 * width))
    covariance = root.T @ root / len(root) if kind == "full" else root.var(0)
    call = partial(sf.gaussian_log_likelihood if who == "ours" else product_form, x, means, covariance)
    exact = product_form(x[-500:].double(), means.double(), covariance.double())
    benchmark.group = f"gaussian-{kind}-{points}x{classes}x{width}"
    operations = 2 * points * width * classes + (points * width**2 if kind == "full" else 0)
    seconds = time_call(call, lambda found: torch.testing.assert_close(found[-500:].double(), exact, atol=0, rtol=1e-5))
    benchmark.extra_info["share_of_product_ceiling"] = operations / ceilings.flops / seconds
