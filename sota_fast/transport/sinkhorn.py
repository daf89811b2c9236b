"""`sota_fast.sinkhorn`: entropic optimal transport on a dense cost."""

import math
from typing import Any

import torch
from torch import Tensor

from sota_fast.backends import BackendName, choose, load
from sota_fast.backends.transport import Answers, Problems, Status
from sota_fast.errors import InputError
from sota_fast.tensors import as_real_tensor, plain_arithmetic, widest_float
from sota_fast.transport import checks
from sota_fast.transport.result import TransportResult

MAX_ROUNDS = 10_000


def sinkhorn(
    cost: Any,
    a: Any = None,
    b: Any = None,
    eps: float = 0.01,
    tol: float = 1e-4,
    max_iter: int = MAX_ROUNDS,
    init: Any = None,
    penalty: float | tuple[float | None, float | None] | None = None,
    backend: str = "auto",
) -> TransportResult:
    """Minimise <plan, cost> + eps KL(plan | a x b) over plans with row sums `a` and column sums `b`.

    Args:
        cost: [..., N, M]; +inf forbids a pair. Results are float64 if it is, and otherwise float32.
        a, b: weights [..., N] and [..., M] of equal total, by default uniform with total 1. Zeros are allowed.
            Leading dimensions broadcast, so many marginals can share one cost.
        eps: in the cost's units, above 0.
        tol: for the L1 error of the rows plus that of the columns, at total mass 1.
        max_iter: passes over the cost, at most.
        init: an earlier result, or potentials (f, g), to start from.
        penalty: rho, to replace both constraints by the terms rho KL(marginal | a) and rho KL(marginal | b); or a
            pair for the rows and the columns, in which None keeps a constraint.
        backend: "auto", "reference", "cpu" or "triton".

    Raises:
        InputError: an argument cannot be used, or the problem has no solution.

    Warns:
        ConvergenceWarning: the error is still above `tol`.
    """
    result = solve_quietly(cost, a, b, eps, tol, max_iter, init, penalty, backend)
    result.warn_unless_converged(stacklevel=3)
    return result


def solve_quietly(
    cost: Any, a: Any, b: Any, eps: Any, tol: Any, max_iter: Any, init: Any, penalty: Any, backend: str
) -> TransportResult:
    cost = as_real_tensor(cost, "cost")
    shape = cost.shape
    if len(shape) < 2 or 0 in shape:
        raise InputError(f"cost has shape {list(shape)}; pass [..., N, M] with no empty dimension")
    if cost.dtype not in (torch.float32, torch.float64):
        cost = cost.float()
    eps, penalties = checks.entropy_weight(eps, "eps"), checks.penalties(penalty)
    limits = checks.number(tol, "tol", allow_zero=True), checks.count(max_iter, "max_iter")
    a = None if a is None else checks.vector(a, "a", shape[-2], cost)
    b = None if b is None else checks.vector(b, "b", shape[-1], cost)
    inputs = cost, a, b
    name, device = choose(backend, None, cost.device)
    cost, a, b = (x.detach() if x is not None and x.requires_grad else x for x in inputs)
    assert cost is not None

    transposed = shape[-1] > shape[-2]  # the solvers work on the potentials of the columns
    start = None if init is None else _start(init, cost, transposed)
    batch = shape[:-2]
    if given := {key: x.shape[:-1] for key, x in (("a", a), ("b", b), ("init", start)) if x is not None}:
        if any(leading != batch for leading in given.values()):
            batch = checks.batch_shape(cost=batch, **given)
        masses = checks.total_mass(a, "a"), checks.total_mass(b, "b")
        if penalties == (math.inf, math.inf):
            checks.equal_masses(*masses)
    if transposed:
        cost, a, b, penalties = cost.mT, b, a, penalties[::-1]
    problems = Problems(*_flatten(batch, cost, a, b, start, device), eps, *penalties, *limits)
    answers = solve_problems(problems, name)
    if answers.worst >= Status.NOT_A_NUMBER:
        raise _explain(answers, inputs[0], batch)
    return TransportResult(inputs, problems, answers, batch, transposed)


def solve_problems(problems: Problems, backend: BackendName) -> Answers:
    """Solve in the cost's type, and go on in float64 if float32's rounding stands in the way."""
    answers = _run(problems, backend)
    cost = problems.cost
    if answers.worst != Status.STALLED or cost.dtype == widest_float(cost.device):
        return answers
    spent = answers.summary[3]
    if (left := problems.max_rounds - int(spent.max())) < 1:
        return answers
    a, b = (None if x is None else x.double() for x in (problems.a, problems.b))
    start = answers.g.double().nan_to_num(0, 0, 0)
    plan, f, g, summary, worst = _run(
        problems._replace(cost=cost.double(), a=a, b=b, start=start, max_rounds=left), backend
    )
    if worst < Status.NOT_A_NUMBER:
        summary[3] += spent
    return Answers(plan.float(), f.float(), g.float(), summary, worst)


def _run(problems: Problems, backend: BackendName) -> Answers:
    if backend == "cpu":  # one call into C++, which neither autocast nor autograd can reach
        return load(backend).solve_transport(problems)
    with plain_arithmetic(problems.cost.device):
        return load(backend).solve_transport(problems)


def _start(init: Any, cost: Tensor, transposed: bool) -> Tensor:
    pair = (init.f, init.g) if isinstance(init, TransportResult) else init
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError("init must be an earlier result, or a pair of potentials (f, g)")
    f, g = (checks.vector(x, "init", size, cost).detach() for x, size in zip(pair, cost.shape[-2:], strict=True))
    if f.isnan().any() or g.isnan().any():
        raise InputError("init holds NaN; leave it out to start afresh")
    return (f if transposed else g).nan_to_num(posinf=0, neginf=0)  # infinite for points that carry no mass


def _flatten(
    batch: torch.Size, cost: Tensor, a: Tensor | None, b: Tensor | None, start: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """One batch dimension, on `device`. A cost that several problems share is not repeated."""
    costs, which = cost[None] if cost.ndim == 2 else cost.flatten(0, -3), None
    if cost.shape[:-2] != batch:
        which = torch.arange(len(costs), device=device).view(cost.shape[:-2]).expand(batch).flatten()
    a, b, start = [x if x is None else x.expand(*batch, -1).reshape(-1, x.shape[-1]).to(device) for x in (a, b, start)]
    return costs if costs.device == device else costs.to(device), which, a, b, start


def _explain(answers: Answers, cost: Tensor, batch: torch.Size) -> InputError:
    index = [int(i) for i in torch.unravel_index(answers.summary[4].argmax(), batch)] if batch else None
    where = f" in problem {index}" if index else ""
    if cost.isnan().any() or cost.isneginf().any():
        return InputError(
            f"cost holds {'NaN' if cost.isnan().any() else '-inf'}; use finite values, or +inf to forbid a pair"
        )
    return InputError(
        f"there is no solution{where}: the pairs that cost forbids with +inf leave no way to meet the marginals; "
        "allow more pairs, or pass a penalty to relax the marginals"
    )
