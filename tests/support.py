import resource
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

import sota_fast as sf
from bench.contract import check_contract
from bench.workloads import Shape, Workload
from sota_fast.solver.rows import Rows
from sota_fast.team import Team


def make_problem(images=150, classes=7, vlm_widths=(70,), vfm_widths=(133,), seed=0):
    return Workload(Shape(images, classes, vlm_widths, vfm_widths), seed).problem()


@contextmanager
def full_disk(room):
    """No file can grow beyond `room` bytes. Python ignores the signal, so the write fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def rows_of(block):
    rows = Rows(block.layout, type(block), Team(), [block.rows])
    rows.blocks.append(block)
    return rows


def solve_exactly(problem, *arguments, **options):
    problem = problem.to(torch.float64)
    return sf.solve(problem.features, problem.logits, *arguments, backend="reference", **options)


@dataclass(frozen=True)
class Target:
    """A back end and its device. Inputs and results stay on the CPU."""

    backend: str
    device: torch.device

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device.type == "cpu"

    @property
    def options(self):
        return {"backend": self.backend, "device": self.device}

    def skip_if_interpreted(self):
        if self.interpreted:
            pytest.skip("too slow for Triton's interpreter")

    def iterations(self):
        return 2 if self.interpreted else 10

    def solve(self, problem, *arguments, **options):
        options = {"iterations": self.iterations(), **self.options, **options}
        return sf.solve(problem.features, problem.logits, *arguments, **options)

    def check(self, problem, *arguments, **options):
        """Solve, and hold the result to the accuracy contract."""
        options = {"iterations": self.iterations(), **options}
        solution = self.solve(problem, *arguments, **options)
        exact = solve_exactly(problem.to(self.device), *arguments, **options)
        check_contract(solution.labels, solution.probabilities, exact.probabilities.cpu())
        return solution

    def sinkhorn(self, cost, *arguments, **options):
        """Its results lie on the device."""
        return sf.sinkhorn(cost.to(self.device), *arguments, backend=self.backend, **options)


def uniform(*shape, seed=0, dtype=torch.float64):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def make_transport(rows, columns, seed=0, dtype=torch.float64):
    """Squared distances scaled to a range of 1, and two marginals of total 1."""
    cost = torch.cdist(uniform(rows, 2, seed=seed), uniform(columns, 2, seed=seed + 1)).square()
    a, b = 0.2 + uniform(rows, seed=seed + 2), 0.2 + uniform(columns, seed=seed + 3)
    return (cost / cost.max()).to(dtype), (a / a.sum()).to(dtype), (b / b.sum()).to(dtype)


def close(actual, expected, atol, rtol=0.0):
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    torch.testing.assert_close(torch.as_tensor(actual).detach().cpu().double(), expected, atol=atol, rtol=rtol)
