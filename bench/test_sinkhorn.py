"""Time to the same marginal error. Each peer is given the fewest rounds that reach it, which is searched for first."""

import time
from functools import partial

import pytest
import torch

import sota_fast as sf
from bench import shared
from bench.peers import PEERS, marginal_error

TOLERANCE = 1e-3
PATIENCE = 4.0  # seconds; a peer that is still short of the tolerance after a run this long is reported as slower


def cube(*batch, rows, columns):
    generator = torch.Generator().manual_seed(0)
    return torch.cdist(*(torch.rand(*batch, size, 3, generator=generator) for size in (rows, columns))).square()


def clip(name):
    if not shared.set_path(name).exists():
        pytest.skip(f"{shared.set_path(name)} is absent")
    return 1 - shared.feature_set(shared.set_path(name)).problem.logits[0].softmax(1)


CASES = {
    "cube-2000-eps0.01": (partial(cube, rows=2000, columns=2000), 0.01),
    "cube-2000-eps0.001": (partial(cube, rows=2000, columns=2000), 0.001),
    **{f"clip-{name}": (partial(clip, name), 0.01) for name in shared.SET_NAMES},
    "cube-16": (partial(cube, rows=16, columns=16), 0.01),
    "cube-512x64x64": (partial(cube, 512, rows=64, columns=64), 0.01),
    "cube-50000x1000": (partial(cube, rows=50_000, columns=1000), 0.01),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, device):
    make_cost, eps = CASES[request.param]
    return request.param, make_cost().to(device), eps


@pytest.mark.gpu
def test_ours(benchmark, time_call, case):
    benchmark.group, cost, eps = case
    benchmark.extra_info["rounds"] = int(sf.sinkhorn(cost, eps=eps, tol=TOLERANCE).iterations.max())
    time_call(lambda: sf.sinkhorn(cost, eps=eps, tol=TOLERANCE).plan, partial(check_error, shape=cost.shape))


def check_error(plan, shape):
    error = marginal_error(plan, shape)
    assert error <= TOLERANCE
    return {"marginal_error": error}


def fewest_rounds(solve, shape):
    """Within a tenth."""
    short, enough = 0, 16
    while True:
        start = time.perf_counter()
        error = marginal_error(solve(enough), shape)
        seconds = time.perf_counter() - start
        if error <= TOLERANCE:
            break
        if seconds > PATIENCE or enough > 10**5 or not error <= 2:  # no plan of total 1 is further off than 2
            pytest.skip(f"the error is still {error:.2g} after {enough} rounds and {seconds:.1f} s")
        short, enough = enough, 2 * enough
    while enough - short > max(1, enough // 10):
        middle = (short + enough) // 2
        short, enough = (short, middle) if marginal_error(solve(middle), shape) <= TOLERANCE else (middle, enough)
    return enough


@pytest.mark.parametrize(
    "peer", [pytest.param(name, marks=[pytest.mark.gpu] * (name == "pot-torch")) for name in PEERS]
)
def test_peer(benchmark, time_call, case, peer):
    benchmark.group, cost, eps = case
    if cost.is_cuda and peer not in ("pot-torch", "pot-log", "geomloss"):
        pytest.skip("takes no CUDA tensors")
    try:
        solve = PEERS[peer](cost, eps, TOLERANCE)
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed; it comes with the extra `peers`")
    try:
        benchmark.extra_info["rounds"] = rounds = fewest_rounds(solve, cost.shape)
    except RuntimeError as error:
        pytest.skip(f"it fails: {error}")
    time_call(partial(solve, rounds), partial(check_error, shape=cost.shape))
