"""The kernels as guests in a user's process."""

import subprocess
import sys

import pytest
import torch

import sota_fast as sf
from tests.support import make_problem


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_the_cpu_needs_neither_triton_nor_the_encoders():
    assert (
        run_python("""if True:
        import sys, torch
        sys.modules["triton"] = None
        import sota_fast as sf
        solution = sf.solve(torch.randn(30, 8), torch.randn(30, 3))
        assert not {"open_clip", "transformers", "PIL"} & set(sys.modules)
        print(solution.backend)
    """)
        == "cpu"
    )


def test_forked_workers_solve_after_a_threaded_solve():
    assert (
        run_python("""if True:
        import torch, sota_fast as sf
        torch.set_num_threads(2)
        features, logits = torch.randn(3000, 64), 5 * torch.randn(3000, 20)
        labels = sf.solve(features, logits).labels
        loader = torch.utils.data.DataLoader(
            [0, 1], num_workers=2, multiprocessing_context="fork", timeout=60,
            collate_fn=lambda _: sf.solve(features, logits).labels,
        )
        print(sum(int((found == labels).float().mean() > 0.99) for found in loader))
    """)
        == "2"
    )


@pytest.mark.parametrize("threads", [2, 7])
def test_any_number_of_threads_keeps_the_contract_and_repeats_exactly(kernels, threads):
    if kernels.backend != "cpu":
        pytest.skip("threads are the CPU's")
    problem, before = make_problem(2500, 23), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert torch.equal(kernels.check(problem).probabilities, kernels.solve(problem).probabilities)
    finally:
        torch.set_num_threads(before)


def test_subnormal_numbers_survive_outside_the_kernels():
    problem = make_problem()
    sf.solve(problem.features, problem.logits, backend="cpu")
    assert sys.float_info.min / 4 > 0


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("SOTA_FAST_CPU", "avx9")
    with pytest.raises(sf.InputError, match=r"SOTA_FAST_CPU.*portable"):
        sf.solve(torch.eye(2), 5 * torch.eye(2))
