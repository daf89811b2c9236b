"""The stand-alone kernels against their plain twins."""

import math

import pytest
import torch

from sota_fast.backends import load, reference
from tests.support import close, uniform

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@each_dtype
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (70, 13), (35, 61), (9, 250), (5, 1000), (3, 4100)])
def test_weighted_sweep(kernels, rows, columns, dtype):
    if kernels.backend != "triton":
        pytest.skip("the C++ round is tested through its whole solve")
    from sota_fast.kernels.sinkhorn import weighted_sweep

    inputs = [-30 * uniform(2, rows, columns), uniform(2, columns, seed=1), uniform(2, rows, seed=2)]
    inputs[0][1, -1] = -math.inf
    found = weighted_sweep(*(x.to(kernels.device, dtype) for x in inputs), 0.3)
    for ours, theirs in zip(found, reference.weighted_sweep(*inputs, 0.3), strict=True):
        close(ours, theirs, atol=40 * torch.finfo(dtype).eps, rtol=40 * torch.finfo(dtype).eps)


@each_dtype
@pytest.mark.parametrize("size", [1, 2, 7, 33, 130, 1024, 1030])
@pytest.mark.parametrize("levels", [3, 10**5], ids=["ties", "distinct"])
def test_assignment_is_optimal(every_variant, size, levels, dtype):
    optimize = pytest.importorskip("scipy.optimize")
    if size > 40:
        every_variant.skip_if_interpreted()
    cost = (levels * uniform(size, size) * uniform(size, seed=1)).floor() - 1  # whole numbers, so sums are exact
    partners = load(every_variant.backend).assign(cost.to(every_variant.device, dtype)).cpu()
    assert sorted(partners.tolist()) == list(range(size))
    assert cost[range(size), partners].sum() == cost[optimize.linear_sum_assignment(cost.numpy())].sum()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 3e38])
def test_assignment_ends_whatever_the_cost_holds(every_variant, bad):
    cost = uniform(20, 20, dtype=torch.float32)
    cost[3], cost[:, 7], cost[9, 9] = bad, -bad, bad
    assert sorted(load(every_variant.backend).assign(cost.to(every_variant.device)).tolist()) == list(range(20))


@pytest.mark.parametrize(("count", "rows", "classes", "width"), [(1, 1, 1, 1), (9, 50, 5, 19), (2, 131, 70, 45)])
def test_log_densities(kernels, count, rows, classes, width):
    shapes = (count, rows, width), (count, width), (count, width), (count, classes, width), (count,)
    inputs = [uniform(*shape, seed=seed, dtype=torch.float32) for seed, shape in enumerate(shapes)]
    found = load(kernels.backend).log_densities(*(x.to(kernels.device) for x in inputs))
    close(found, reference.log_densities(*(x.double() for x in inputs)), atol=1e-6, rtol=1e-6)
