import math

import pytest
import torch

import sota_fast as sf
from tests.support import close, uniform


def covariance_matrix(*batch, width):
    root = uniform(*batch, width, width, seed=3) - 0.5
    return root @ root.mT + torch.eye(width)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("full", [False, True])
def test_against_scipy_far_from_the_origin(target, full, dtype, rtol):
    stats = pytest.importorskip("scipy.stats")
    x, means = (1000 + uniform(2, 50, 21)).to(dtype), (1000 + uniform(5, 21, seed=1)).to(dtype)
    covariance = (covariance_matrix(2, width=21) if full else 0.2 + uniform(2, 21, seed=2)).to(dtype)
    found = sf.gaussian_log_likelihood(x.to(target.device), means, covariance, backend=target.backend)
    assert found.shape == (2, 50, 5)
    assert found.dtype == dtype
    for b, k in (0, 0), (1, 4):
        density = stats.multivariate_normal(means[k].double().numpy(), covariance[b].double().numpy())
        close(found[b, :, k], density.logpdf(x[b].double().numpy()), atol=0, rtol=rtol)


def test_float32_keeps_every_digit(target):
    x, means = torch.full((1, 32), 1 + 2.0**-12), torch.stack([torch.ones(32), -torch.ones(32)])
    found = sf.gaussian_log_likelihood(x.to(target.device), means, torch.ones(32), backend=target.backend)
    close((found[0, 0] - found[0, 1]) / 2, 32.0078125, atol=8e-6)


@pytest.mark.parametrize("full", [False, True])
def test_gradients(full):
    spread = covariance_matrix(width=3) if full else 0.5 + uniform(3)
    inputs = [value.requires_grad_() for value in (uniform(4, 3), uniform(2, 3, seed=1), spread)]
    assert torch.autograd.gradcheck(lambda x, m, c: sf.gaussian_log_likelihood(x, m, c + c.t()), inputs)


def test_a_square_covariance_is_one_matrix_unless_that_is_ambiguous():
    x, means, covariance = uniform(3, 4, 3), uniform(2, 3), covariance_matrix(width=3)
    expected = sf.gaussian_log_likelihood(x[0], means, covariance)
    close(sf.gaussian_log_likelihood(x[:2], means, covariance)[0], expected, atol=1e-12)
    close(sf.gaussian_log_likelihood(x, means, covariance[None])[0], expected, atol=1e-12)
    with pytest.raises(sf.InputError, match="could be one matrix, or variances"):
        sf.gaussian_log_likelihood(x, means, covariance)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.tensor([[0, 0], [0, math.nan]])}, "x holds NaN"),
        ({"means": torch.tensor([[0, math.inf]])}, "means holds NaN or infinity"),
        ({"means": torch.ones(2, 3)}, r"means \[2, 3\]"),
        ({"covariance": torch.tensor([1.0, 0])}, "variances above 0"),
        ({"covariance": torch.ones(3)}, r"covariance has shape \[3\]"),
        ({"covariance": torch.tensor([[1.0, 2], [2, 1]])}, "not positive definite"),
        ({"covariance": torch.tensor([[1.0, 0.5], [0, 1]])}, "not symmetric"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(sf.InputError, match=message):
        sf.gaussian_log_likelihood(**{"x": torch.eye(2), "means": torch.eye(2), "covariance": torch.ones(2), **changes})
