"""What only a real GPU can show."""

import pytest
import torch

import sota_fast as sf
from sota_fast.backends import load
from sota_fast.backends.block import Layout, Scoring
from sota_fast.options import PRESET_NAMES
from sota_fast.solver import api
from tests.support import make_problem, rows_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("preset", PRESET_NAMES)
def test_the_loop_never_waits_for_the_device(gpu, monkeypatch, preset):
    def strict_fit(*arguments, fit=api.fit):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return fit(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(api, "fit", strict_fit)
    assert gpu.check(make_problem(3000, 40), preset).backend == "triton"


def test_results_lie_where_the_inputs_do(gpu):
    problem = make_problem().to(gpu.device)
    for backend, chosen in ("auto", "triton"), ("cpu", "cpu"), ("reference", "reference"):
        try:
            solution = sf.solve(problem.features, problem.logits, backend=backend)
        except sf.InputError as error:
            pytest.skip(str(error))
        assert solution.backend == chosen
        predicted = solution.model.predict(problem.features, problem.logits, backend=backend)
        assert all(x.is_cuda for x in (solution.labels, solution.confidence, solution.probabilities, predicted))


class Repeated:
    """A tall matrix that repeats a short one."""

    def __init__(self, matrix, rows):
        self.matrix, self.shape = matrix, (rows, matrix.shape[1])

    def __getitem__(self, rows):
        return self.matrix[torch.arange(rows.start, rows.stop, device=self.matrix.device) % len(self.matrix)]


def test_the_last_row_is_right_past_two_to_the_31_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    problem, copies = make_problem(2000, 1024, (1024,), ()).to(gpu.device), 1050
    layout = Layout((1024,), 1024, gpu.device, torch.float32, precise=False, keep_visual=False)
    results = []
    for rows in 2000, 2000 * copies:
        matrices = [Repeated(problem.features[0], rows)], [Repeated(problem.logits[0], rows)]
        block = load("triton").block_type(*matrices, slice(0, rows), layout)
        slopes = 40 * problem.features[0][None, :1024]
        block.score(Scoring(slopes, block.empty(1, 1024).zero_(), block.empty(2).fill_(100)))
        _, sums = rows_of(block).statistics(rows_of(block).balance(block.empty(1024).zero_(), 2, 0.0))
        results.append((block.scores[-2000:].clone(), block.labels[-2000:].clone(), sums / rows))
    assert block.scores.numel() > 2**31
    assert torch.equal(results[0][0], results[1][0])
    assert (results[0][1] == results[1][1]).float().mean() >= 0.999
    torch.testing.assert_close(results[0][2], results[1][2], atol=2e-6, rtol=1e-2)
