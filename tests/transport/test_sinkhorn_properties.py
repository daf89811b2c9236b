import pytest
import torch

import sota_fast as sf
from tests.support import close, uniform

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

pytestmark = [
    pytest.mark.filterwarnings("error::sota_fast.ConvergenceWarning"),
    pytest.mark.parametrize("backend", ["reference", "cpu"]),
]
quick = hypothesis.settings(max_examples=40, deadline=None, derandomize=True, database=None)


@st.composite
def problems(draw):
    """Costs with ties, and weights with zeros that span four orders of magnitude."""
    weights = st.lists(st.sampled_from([0, 1e-4, 0.1, 0.7, 1]), min_size=1, max_size=24).filter(any)
    a, b = (torch.tensor(draw(weights), dtype=torch.float64) for _ in range(2))
    cost = uniform(len(a), len(b), seed=draw(st.integers(0, 1000))).round(decimals=draw(st.sampled_from([0, 1, 8])))
    return cost, a / a.sum(), b / b.sum(), draw(st.sampled_from([1, 0.1, 1e-2, 1e-3, 1e-4]))


def solve(backend, *problem):
    return sf.sinkhorn(*problem, tol=1e-9, backend=backend)


@quick
@hypothesis.given(problems(), st.sampled_from([torch.float32, torch.float64]))
def test_marginals(backend, problem, dtype):
    cost, a, b, eps = problem
    plan = sf.sinkhorn(cost.to(dtype), a, b, eps, backend=backend).plan
    assert plan.min() >= 0
    assert (plan.sum(1) - a).abs().sum() + (plan.sum(0) - b).abs().sum() <= 1e-4 + 1e-6


@quick
@hypothesis.given(problems(), st.floats(-100, 100))
def test_shifts_of_rows_and_columns_move_only_the_value(backend, problem, size):
    cost, a, b, eps = problem
    rows, columns = size * uniform(len(a), seed=1), size * uniform(len(b), seed=2)
    plain, shifted = solve(backend, *problem), solve(backend, cost + rows[:, None] + columns, a, b, eps)
    close(shifted.plan, plain.plan, atol=1e-7)
    close(shifted.value, plain.value + rows @ a + columns @ b, atol=1e-7)


@quick
@hypothesis.given(problems(), st.randoms(use_true_random=False))
def test_permutations(backend, problem, random):
    cost, a, b, eps = problem
    rows, columns = (random.sample(range(size), size) for size in cost.shape)
    permuted = solve(backend, cost[rows][:, columns], a[rows], b[columns], eps)
    close(permuted.plan, solve(backend, *problem).plan[rows][:, columns], atol=1e-7)


@quick
@hypothesis.given(problems())
def test_transposition(backend, problem):
    cost, a, b, eps = problem
    plain, transposed = solve(backend, *problem), solve(backend, cost.T, b, a, eps)
    close(transposed.plan.T, plain.plan, atol=1e-7)
    close(transposed.value, plain.value, atol=1e-7)
