import pytest
import torch

from bench.contract import check_contract
from bench.workloads import Problem
from sota_fast.options import PRESET_NAMES
from tests.support import Target, make_problem, solve_exactly

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

quick = hypothesis.settings(max_examples=25, deadline=None, derandomize=True, database=None)
presets = st.sampled_from(PRESET_NAMES)
widths = st.integers(16, 140)
problems = st.builds(
    make_problem,
    st.integers(60, 300),
    st.integers(2, 25),
    st.lists(widths, min_size=1, max_size=3).map(tuple),
    st.lists(widths, max_size=3).map(tuple),
    st.integers(0, 1000),
)


@quick
@hypothesis.given(problems, presets)
def test_the_kernels_keep_the_contract_at_any_shape(problem, preset):
    Target("cpu", torch.device("cpu")).check(problem, preset, iterations=3)


@quick
@hypothesis.given(problems, presets, st.randoms(use_true_random=False))
def test_the_order_of_rows_and_classes_and_a_shift_of_logits_do_not_matter(problem, preset, random):
    problem = problem.to(torch.float64)
    rows, classes = (torch.tensor(random.sample(range(size), size)) for size in problem.logits[0].shape)
    if preset == "adaptive":  # its neighbours come from a sample that is drawn by row number
        rows = rows.sort().values
    shuffled = Problem(problem.features, [y[:, classes] + y[:, :1] for y in problem.logits], problem.labels).rows(rows)
    found, expected = (solve_exactly(given, preset, iterations=3) for given in (shuffled, problem))
    check_contract(found.labels, found.probabilities, expected.probabilities[rows][:, classes])
