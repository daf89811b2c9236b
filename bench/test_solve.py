"""The solver on six shapes: the fused back end, the reference and the yardstick side by side, input checks included."""

from functools import cache, partial

import pytest

import sota_fast as sf
from bench import shared
from bench.contract import check_contract
from bench.workloads import SHAPES, Problem, Workload

pytestmark = pytest.mark.gpu
ITERATIONS = 10


class Case:
    def __init__(self, name, problem):
        self.name, self.problem = name, problem
        self.exact_plan = cache(self._exact_plan)

    def _exact_plan(self, preset):
        features = [x.double() for x in self.problem.features]
        return sf.solve(features, self.problem.logits, preset, backend="reference").probabilities

    def floor(self, ceilings):
        """Each iteration's E-step product, or its read of 16-bit features, whichever takes longer."""
        numbers, classes = sum(x.numel() for x in self.problem.features), self.problem.logits[0].shape[1]
        return ITERATIONS * max(2 * numbers * classes / ceilings.flops, 2 * numbers / ceilings.bytes)


@pytest.fixture(scope="module", params=SHAPES)
def case(request, device):
    shape = SHAPES[request.param]
    if request.config.getoption("--yardstick-inputs", default=False):
        return Case(request.param, Problem(*shared.yardstick().workload(*shape)).to(device))
    return Case(request.param, Workload(shape, device=device).problem())


@pytest.mark.parametrize(("preset", "backend"), [("released", "reference"), ("adaptive", "auto"), ("released", "auto")])
def test_solve(benchmark, time_call, ceilings, case, preset, backend):
    def check(solution):
        return check_contract(solution.labels, solution.probabilities, case.exact_plan(preset)) | {
            "backend": solution.backend,
            "accuracy": case.problem.accuracy(solution.labels),
            "zero_shot_accuracy": case.problem.accuracy(case.problem.zero_shot().argmax(1)),
        }

    benchmark.group = case.name
    seconds = time_call(partial(sf.solve, case.problem.features, case.problem.logits, preset, backend=backend), check)
    benchmark.extra_info["multiple_of_floor"] = seconds / case.floor(ceilings)


def test_yardstick(benchmark, time_call, case):
    if shared.yardstick() is None:
        pytest.skip(f"{shared.FOLDER / 'yardstick.py'} is absent")
    benchmark.group = case.name
    solve = partial(shared.yardstick().solve, case.problem.features, case.problem.logits)
    time_call(solve, lambda plan: check_contract(plan.argmax(1), plan, case.exact_plan("released")))
