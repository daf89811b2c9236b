"""The stand-alone kernels against their plain twins."""

import math

import pytest
import torch

import sota_fast as sf
from sota_fast.backends import load, reference
from sota_fast.backends.transport import Gaussians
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


@pytest.mark.parametrize(("count", "rows", "classes", "width"), [(1, 1, 1, 1), (9, 50, 5, 19), (2, 131, 70, 109)])
@pytest.mark.parametrize("full", [False, True])
def test_log_densities(kernels, count, rows, classes, width, full):
    shapes = (count, rows, width), (count, width), (count, width), (count, classes, width), (count,)
    inputs = [uniform(*shape, seed=seed, dtype=torch.float32) for seed, shape in enumerate(shapes)]
    inputs.append((uniform(count, width, width, dtype=torch.float32) / 9).tril() + torch.eye(width) if full else None)
    (x, *ours), (exact_x, *exact) = (
        [v if v is None else v.to(to) for v in inputs] for to in (kernels.device, torch.float64)
    )
    found = load(kernels.backend).log_densities(x, Gaussians(*ours))
    close(found, reference.log_densities(exact_x, Gaussians(*exact)), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("size", [1, 7, 131])
def test_the_fused_exact_losses(kernels, size):
    kernels.skip_if_interpreted()
    shapes, results = [(size, 37), (size, 37), (5, 18), (5, 18)], []
    for backend, device, dtype in (kernels.backend, kernels.device, torch.float32), ("reference", "cpu", torch.float64):
        inputs = [
            uniform(*shape, seed=seed).to(device, dtype).requires_grad_(seed % 2 == 0)
            for seed, shape in enumerate(shapes)
        ]
        value = sf.JointOTLoss(backend=backend)(*inputs, torch.arange(size) % 4) + 3 * sf.SeparateOTLoss(
            backend=backend
        )(*inputs)
        results.append([value, *torch.autograd.grad(value, inputs[::2])])
    for found, exact in zip(*results, strict=True):
        close(found, exact, atol=5e-7, rtol=1e-6)
