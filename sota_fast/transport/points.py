"""Transport between two sets of points under the cost |x - y|^2, as one differentiable operation.

At the optimum the plan counts as a constant, so the gradient in x_i is 2 sum_j plan_ij (x_i - y_j). The forward pass
works it out, and the backward pass only scales it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sota_fast.backends import BackendName, choose, cpu, load
from sota_fast.backends.transport import Problems, Status
from sota_fast.errors import InputError
from sota_fast.tensors import plain_arithmetic
from sota_fast.transport.sinkhorn import solve_problems


class Settings(NamedTuple):
    eps: float  # 0 for the exact assignment
    penalty: float  # on both marginals; infinite for constraints
    tolerance: float
    max_rounds: int
    linear: bool  # the value is <plan, cost> alone, without the entropy and the penalties
    backend: str


class Tables(NamedTuple):
    """Further coordinates that points share: point i of x goes on with row labels[i] of x's table, and so for y."""

    x: Tensor  # [K, E]
    y: Tensor
    labels: Tensor  # [N] int64


def transport(x: Tensor, y: Tensor, settings: Settings, scale: float = 1.0, tables: Tables | None = None) -> Tensor:
    """`scale` times the value for x [N, D] and y [M, D], all float32 or all float64, under uniform weights."""
    compiling = torch.compiler.is_compiling()
    try:
        if not compiling and _can_fuse(x, y, settings, tables):
            return _FusedExact.apply(x, tables and tables.x, y, tables, scale)
        if tables:
            x, y = (torch.cat([p, t.index_select(0, tables.labels)], 1) for p, t in ((x, tables.x), (y, tables.y)))
    except IndexError:
        raise InputError("labels must be class numbers, from 0 to the last row of text") from None
    # The operator's dispatch takes as long as a small batch's whole loss, so eager code goes around it.
    value = transport_op(x, y, y.requires_grad, *settings)[0] if compiling else _Eager.apply(x, y, settings)
    return value if scale == 1 else value * scale


def _can_fuse(x: Tensor, y: Tensor, settings: Settings, tables: Tables | None) -> bool:
    if (
        settings.eps
        or x.dtype != torch.float32
        or not x.is_cpu
        or y.requires_grad
        or (tables and tables.y.requires_grad)
    ):
        return False
    return choose(settings.backend, None, x.device)[0] == "cpu"


class _FusedExact(torch.autograd.Function):
    """A training step's usual case on the CPU, in one kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor | None, y: Tensor, tables: Tables | None, scale: float) -> Tensor:
        value, ctx.gradients = cpu.match(x, y, tables or (None, None, None), scale)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        return *[slope * gradient for slope in ctx.gradients], *[None] * (5 - len(ctx.gradients))


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("the transport losses have no second derivative; call backward without create_graph")


def _solve(x: Tensor, y: Tensor, wants_y: bool, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The value, and its gradients in x and (if wanted, else empty) in y, each times N / 2."""
    backend, device = choose(settings.backend, None, x.device)
    with plain_arithmetic(x.device):
        # About a common centre the expanded square keeps its digits, however far the points lie from the origin.
        centre = y.mean(0)
        near_x, near_y = x - centre, y - centre
        squares = torch.linalg.vector_norm(near_y, dim=1).square_()
        cost = torch.addmm(squares, near_x, near_y.T, alpha=-2)  # less |x|^2, which no matching depends on
        if settings.eps == 0:
            partners = load(backend).assign(cost.to(device)).to(x.device)
            in_x = torch.index_select(y, 0, partners, out=near_y)
            in_x = torch.sub(x, in_x, out=in_x)
            in_y = near_x.index_copy_(0, partners, in_x).neg_() if wants_y else x.new_empty(0)
            return torch.dot(in_x.view(-1), in_x.view(-1)) / len(x), in_x, in_y

        cost = cost.add_(near_x.square().sum(1, keepdim=True)).clamp_(min=0)
        value, plan = _entropic(cost.to(device), settings, backend)
        plan = plan.to(x.device) * len(x)
        in_x = near_x * plan.sum(1, keepdim=True) - plan @ near_y
        in_y = near_y * plan.sum(0)[:, None] - plan.T @ near_x if wants_y else x.new_empty(0)
        return value.to(x), in_x, in_y


def _entropic(cost: Tensor, settings: Settings, backend: BackendName) -> tuple[Tensor, Tensor]:
    """The value and the plan; both NaN if the cost is not finite."""
    transposed = cost.shape[1] > cost.shape[0]
    costs = (cost.T if transposed else cost).nan_to_num(math.nan, math.nan)[None]  # here +inf is no forbidden pair
    limits = settings.penalty, settings.penalty, settings.tolerance, settings.max_rounds
    answers = solve_problems(Problems(costs, None, None, None, None, settings.eps, *limits), backend)
    if answers.worst >= Status.NOT_A_NUMBER:
        return cost.new_full((), math.nan), torch.full_like(cost, math.nan)
    answers.warn_unless_solved(settings.tolerance, stacklevel=2)
    return answers.summary[0 if settings.linear else 1, 0].clone(), answers.plan[0].T if transposed else answers.plan[0]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    in_x, in_y = ctx.saved_tensors
    scale = gradient * (2 / in_x.shape[0])
    return in_x * scale if ctx.needs_input_grad[0] else None, in_y * scale if ctx.needs_input_grad[1] else None


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, settings: Settings) -> Tensor:
        value, *gradients = _solve(x, y, ctx.needs_input_grad[1], settings)
        ctx.save_for_backward(*gradients)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        return *_gradients(ctx, gradient), None


@torch.library.custom_op("sota_fast::transport", mutates_args=())
def transport_op(
    x: Tensor,
    y: Tensor,
    wants_y: bool,
    eps: float,
    penalty: float,
    tolerance: float,
    max_rounds: int,
    linear: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return _solve(
        x.contiguous(), y.contiguous(), wants_y, Settings(eps, penalty, tolerance, max_rounds, linear, backend)
    )


@transport_op.register_fake
def _(x: Tensor, y: Tensor, wants_y: bool, *settings: Any) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(()), x.new_empty(x.shape), y.new_empty(y.shape if wants_y else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, gradient: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, gradient), *[None] * (1 + len(Settings._fields))


transport_op.register_autograd(_backward, setup_context=_save)
