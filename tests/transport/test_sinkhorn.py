import math

import pytest
import torch

import sota_fast as sf
from tests.support import close, make_transport, uniform

pytestmark = pytest.mark.filterwarnings("error::sota_fast.ConvergenceWarning")
INF = math.inf
SWAP = 1 - torch.eye(2)  # with uniform marginals and eps 1, it has the plan:
SWAP_PLAN = torch.tensor([[0.365529, 0.134471], [0.134471, 0.365529]])


def marginal_error(plan, a, b):
    plan = plan.cpu().double()
    return (plan.sum(-1) - a).abs().sum(-1) + (plan.sum(-2) - b).abs().sum(-1)


def kl(p, q):
    return (torch.xlogy(p, p) - torch.xlogy(p, q) - p + q).sum()


@pytest.mark.parametrize("shift", [0, 1000])
def test_two_points_with_any_common_cost(target, shift):
    result = target.sinkhorn(SWAP + shift, eps=1.0)
    close(result.plan, SWAP_PLAN, atol=1e-6)
    close(result.cost, shift + 2 * 0.134471, atol=1e-6, rtol=1e-6)
    assert result.converged


def test_a_source_of_weight_zero(target):
    cost, a = torch.cat([SWAP, torch.ones(1, 2)]), torch.tensor([0.5, 0.5, 0])
    expected = torch.cat([SWAP_PLAN, torch.zeros(1, 2)])
    close(target.sinkhorn(cost, a, eps=1.0).plan, expected, atol=1e-6)
    close(target.sinkhorn(cost.T, None, a, eps=1.0).plan, expected.T, atol=1e-6)


def test_relaxed_marginals_use_kl_to_the_product(target):
    close(target.sinkhorn(SWAP, eps=1.0, penalty=1.0, tol=1e-6).plan.diagonal(), [0.322054] * 2, atol=1e-6)


def test_large_close_scores_in_float32(target):
    plan = target.sinkhorn(-torch.tensor([[4, 3.96], [3.96, 4]]), eps=0.04).plan
    close(2 * plan[0], [0.7311, 0.2689], atol=1e-4)


@pytest.mark.parametrize("max_iter", [1, 2, 5])
def test_a_run_cut_short_says_so(target, max_iter):
    cost, a, b = make_transport(40, 30)
    with pytest.warns(sf.ConvergenceWarning, match="raise max_iter") as caught:
        result = target.sinkhorn(cost, a, b, eps=1e-3, max_iter=max_iter)
    assert caught[0].filename.endswith("support.py")
    assert not result.converged
    assert result.iterations == max_iter
    close(result.marginal_error, marginal_error(result.plan, a, b), atol=1e-9)


def test_a_tolerance_below_rounding_ends_early(target):
    with pytest.warns(sf.ConvergenceWarning, match="rounding"):
        result = target.sinkhorn(*make_transport(20, 12), tol=0)
    assert result.marginal_error < 1e-13
    assert result.iterations < 200


@pytest.mark.parametrize("penalty", [None, 0.3, (None, 0.05), (2.0, INF)])
@pytest.mark.parametrize("eps", [1, 1e-2, 1e-4])
@pytest.mark.parametrize(("rows", "columns"), [(37, 21), (9, 30)])
def test_the_optimality_conditions_hold(every_variant, rows, columns, eps, penalty):
    """A plan of this form with these marginals is the one optimum."""
    if rows == 9:
        every_variant.skip_if_interpreted()
    cost, a, b = make_transport(rows, columns)
    a[3] = b[5] = 0
    a, b, cost[1, :4] = 3 * a / a.sum(), (3 if penalty is None else 2) * b / b.sum(), INF
    result = every_variant.sinkhorn(cost, a, b, eps, tol=1e-10, penalty=penalty)
    plan, f, g = result.plan.cpu(), result.f.cpu(), result.g.cpu()
    assert result.iterations < 150
    assert torch.cat([f, g]).isfinite().all()
    close(plan, a[:, None] * b * ((f[:, None] + g - cost) / eps).clamp(max=700).exp(), atol=1e-10)
    value = (plan * cost).nansum() + eps * kl(plan, a[:, None] * b)
    sides = penalty if isinstance(penalty, tuple) else (penalty, penalty)
    for sums, weights, potentials, rho in zip((plan.sum(1), plan.sum(0)), (a, b), (f, g), sides, strict=True):
        close(sums, weights * (-potentials / (rho or INF)).exp(), atol=1e-9)
        value += rho * kl(sums, weights) if rho not in (None, INF) else 0
    close(result.cost, (plan * cost).nansum(), atol=1e-12)
    close(result.value, value, atol=1e-9)


@pytest.mark.parametrize("eps", [1, 0.1, 1e-2, 1e-3, 1e-4])
def test_against_pot(target, eps):
    ot = pytest.importorskip("ot")
    cost, a, b = make_transport(9, 7)
    plan = ot.sinkhorn(a.numpy(), b.numpy(), cost.numpy(), eps, "sinkhorn_log", numItermax=100_000, stopThr=1e-11)
    result, plan = target.sinkhorn(cost, a, b, eps, tol=1e-10), torch.from_numpy(plan)
    close(result.plan, plan, atol=1e-8)
    close(result.value, (plan * cost).sum() + eps * kl(plan, a[:, None] * b), atol=1e-8)


def test_relaxed_against_pot(target):
    ot = pytest.importorskip("ot")
    cost, a, b = make_transport(9, 7)
    theirs = ot.solve(cost.numpy(), a.numpy(), 2 * b.numpy(), reg=0.05, unbalanced=0.5, tol=1e-14, max_iter=10_000)
    close(target.sinkhorn(cost, a, 2 * b, 0.05, tol=1e-10, penalty=0.5).plan, theirs.plan, atol=1e-7)


@pytest.mark.parametrize(("eps", "tol"), [(0.1, 1e-6), (1e-2, 1e-4), (1e-4, 1e-4), (1e-5, 1e-6)])
def test_float32_meets_its_tolerance_at_any_eps(every_variant, eps, tol):
    cost, a, b = make_transport(150, 70, dtype=torch.float32)
    result = every_variant.sinkhorn(cost, a, b, eps, tol)
    exact = sf.sinkhorn(cost.double(), a, b, eps, tol=1e-10)
    assert result.plan.dtype == result.value.dtype == result.f.dtype == torch.float32
    assert marginal_error(result.plan, a, b) <= tol + 2e-7
    close(result.value, exact.value, atol=1e-6)


def test_long_rows(target):
    cost, a, b = make_transport(1100, 1030)
    target.skip_if_interpreted()
    assert marginal_error(target.sinkhorn(cost, a, b, 3e-3, 1e-8).plan, a, b) <= 1e-8


def test_leading_dimensions_broadcast(target):
    cost = uniform(2, 1, 6, 8)
    a = torch.nn.functional.normalize(uniform(3, 6, seed=1), p=1)
    result = target.sinkhorn(cost, a, eps=0.05, tol=1e-10)
    assert result.plan.shape == (2, 3, 6, 8)
    assert result.converged.shape == result.value.shape == result.iterations.shape == (2, 3)
    for i, j in (0, 0), (0, 2), (1, 1):
        alone = sf.sinkhorn(cost[i, 0], a[j], eps=0.05, tol=1e-10)
        close(result.plan[i, j], alone.plan, atol=1e-9)
        close(result.value[i, j], alone.value, atol=1e-9)


@pytest.mark.parametrize("shape", [(30, 20), (20, 30)])
def test_a_warm_start_saves_rounds_and_a_bad_one_does_no_harm(target, shape):
    cost, a, b = make_transport(*shape)
    cold = target.sinkhorn(cost, a, b, 1e-3, tol=1e-8)
    assert target.sinkhorn(cost, a, b, 1e-3, tol=1e-7, init=cold).iterations == 1
    close(target.sinkhorn(cost, a, b, 1e-3, tol=1e-8, init=(-cold.f, -cold.g)).plan, cold.plan, atol=1e-6)


@pytest.mark.parametrize("penalty", [None, 0.5, (None, 0.5)])
@pytest.mark.parametrize("shape", [(4, 3), (3, 4)])
def test_gradients_of_the_value(target, shape, penalty):
    target.skip_if_interpreted()
    cost, a, b = make_transport(*shape)
    inputs = [x.requires_grad_() for x in (cost, torch.stack([2 * a, 2 * a.flip(0)]), 2 * b)]
    assert torch.autograd.gradcheck(lambda *xs: target.sinkhorn(*xs, 0.1, 1e-13, penalty=penalty).value, inputs)
    assert not target.sinkhorn(*inputs, 0.1, penalty=penalty).plan.requires_grad


def test_the_gradient_in_a_weight_of_zero(target):
    cost, a, b = make_transport(5, 4)
    b = torch.tensor([0, 0.5, 0.25, 0.25], dtype=torch.float64, requires_grad=True)
    direction = torch.tensor([1.0, -1, 0, 0])
    values = [target.sinkhorn(cost, a, b + step * direction, 0.1, 1e-13).value for step in (0, 1e-7)]
    close(torch.autograd.grad(values[0], b)[0] @ direction.double(), (values[1] - values[0]) / 1e-7, atol=1e-5)


def test_a_relaxed_point_with_no_allowed_partner_is_left_out(target):
    cost = torch.tensor([[0, 1, INF], [1, 0, INF], [INF, INF, INF]])
    result = target.sinkhorn(cost, torch.full((3,), 0.5), torch.full((3,), 0.5), eps=1.0, penalty=1.0, tol=1e-6)
    close(result.plan.diagonal(), [0.322054, 0.322054, 0], atol=1e-6)
    assert result.value.isfinite()


def test_a_solution_that_needs_every_allowed_pair_to_be_tight(target):
    close(target.sinkhorn(torch.tensor([[0, INF], [0, 0]]), eps=0.1).plan, torch.eye(2) / 2, atol=1e-4)


@pytest.mark.parametrize(
    ("cost", "a", "message"),
    [
        ([[0, math.nan], [1, 0]], None, "cost holds NaN"),
        ([[0, -INF], [1, 0]], None, "cost holds -inf"),
        ([[INF, INF], [1, 0]], None, "no solution"),
        ([[INF, 0], [INF, 0]], None, "no solution"),
        ([[0, INF], [0, 0]], [0.7, 0.3], "no solution"),
        ([[0, INF], [5, 0]], [0.502, 0.498], "no solution"),
        ([[[0, 1], [1, 0]], [[0, INF], [INF, 0]]], [0.7, 0.3], r"no solution in problem \[1\]"),
    ],
)
def test_costs_without_a_solution(target, cost, a, message):
    with pytest.raises(sf.InputError, match=message):
        target.sinkhorn(torch.tensor(cost), a)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"a": [1.5, -0.5]}, "a holds a negative weight"),
        ({"b": [math.nan, 1]}, "b holds NaN"),
        ({"a": [0, 0], "b": [0, 0]}, "a must have a finite total"),
        ({"a": [1, 1]}, "unequal mass"),
        ({"a": [0.2, 0.3, 0.5]}, r"a has shape \[3\]"),
        ({"a": torch.ones(2, 2), "b": torch.ones(3, 2)}, "do not broadcast"),
        ({"eps": -1}, "eps must be"),
        ({"eps": 0}, "eps must be"),
        ({"eps": math.nan}, "eps must be"),
        ({"eps": 1e-60}, "eps must be"),
        ({"tol": -1}, "tol must be"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"penalty": 0}, "penalty must be"),
        ({"penalty": (1, 2, 3)}, "penalty must be"),
        ({"init": torch.ones(2)}, "init must be"),
        ({"init": ([0, 0], [0, math.nan])}, "init holds NaN"),
        ({"cost": torch.ones(3)}, r"cost has shape \[3\]"),
        ({"cost": torch.ones(0, 2)}, "no empty dimension"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.sinkhorn(**{"cost": SWAP, **options})


def test_other_types_are_solved_in_float32_and_left_untouched():
    for cost in SWAP.half(), SWAP.int(), SWAP.numpy(), SWAP.T:
        with torch.autocast("cpu"):
            close(sf.sinkhorn(cost, eps=1, backend="reference").plan, SWAP_PLAN, atol=1e-6)
        close(cost, 1 - torch.eye(2), atol=0)
