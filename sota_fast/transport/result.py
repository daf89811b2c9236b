"""What `sinkhorn` returns."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sota_fast.backends.transport import Answers, Problems, Status


class TransportResult:
    """Tensors with the problem's leading dimensions, on the cost's device. Only `value` is differentiable.

    plan_ij = a_i b_j exp((f_i + g_j - cost_ij) / eps).
    """

    def __init__(
        self,
        inputs: tuple[Tensor, Tensor | None, Tensor | None],
        problems: Problems,
        answers: Answers,
        batch: torch.Size,
        transposed: bool,
    ) -> None:
        self._answers, self._batch, self._transposed, self._tolerance = answers, batch, transposed, problems.tolerance
        self._device = inputs[0].device
        self.plan = self._unflatten(answers.plan.mT if transposed else answers.plan)
        if problems.b is not None and not problems.b.all():
            _fill_in_weightless_columns(problems, answers)
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
            slopes = [self._unflatten(x) for x in _marginal_slopes(problems, answers)[:: -1 if transposed else 1]]
            self.__dict__["value"] = _Envelope.apply(self.value, self.plan, *slopes, *inputs)

    @cached_property
    def f(self) -> Tensor:
        return self._unflatten(self._answers.g if self._transposed else self._answers.f)

    @cached_property
    def g(self) -> Tensor:
        return self._unflatten(self._answers.f if self._transposed else self._answers.g)

    @cached_property
    def cost(self) -> Tensor:
        """<plan, cost>."""
        return self._summary(0).to(self.plan.dtype)

    @cached_property
    def value(self) -> Tensor:
        """The minimum: <plan, cost> + eps KL(plan | a x b), plus the penalties of relaxed marginals."""
        return self._summary(1).to(self.plan.dtype)

    @cached_property
    def marginal_error(self) -> Tensor:
        return self._summary(2).to(self.plan.dtype)

    @cached_property
    def iterations(self) -> Tensor:
        """Passes over the cost."""
        return self._summary(3).long()

    @cached_property
    def converged(self) -> Tensor:
        return self._summary(4) == Status.SOLVED

    def warn_unless_converged(self, stacklevel: int) -> None:
        self._answers.warn_unless_solved(self._tolerance, stacklevel + 1)

    def __repr__(self) -> str:
        return f"TransportResult(plan {list(self.plan.shape)}, converged={bool(self.converged.all())})"

    def _summary(self, row: int) -> Tensor:
        return self._unflatten(self._answers.summary[row])

    def _unflatten(self, tensor: Tensor) -> Tensor:
        return (tensor.unflatten(0, self._batch) if self._batch else tensor[0]).to(self._device)


def _weights(given: Tensor | None, potentials: Tensor) -> Tensor:
    return torch.full_like(potentials, 1 / potentials.shape[1]) if given is None else given


def _fill_in_weightless_columns(problems: Problems, answers: Answers) -> None:
    """The plan leaves their potentials open. The best answer to f is the one that makes a true gradient."""
    assert problems.b is not None
    eps, (problem, column) = problems.eps, (problems.b == 0).nonzero().T
    costs = problems.cost[problem if problems.which is None else problems.which[problem], :, column]
    exponents = (answers.f[problem] - costs) / eps + _weights(problems.a, answers.f)[problem].log()
    log_sums = exponents.nan_to_num(nan=-math.inf, neginf=-math.inf).logsumexp(1)  # NaN: a row that allows no column
    answers.g[problem, column] = -eps * log_sums / (1 + eps / problems.column_penalty)


def _marginal_slopes(problems: Problems, answers: Answers) -> tuple[Tensor, Tensor]:
    """The value's derivatives in a and in b, from the dual."""
    a, b, eps = _weights(problems.a, answers.f), _weights(problems.b, answers.g), problems.eps

    def slope(potentials: Tensor, penalty: float, other: Tensor) -> Tensor:
        gains = potentials if math.isinf(penalty) else -(penalty + eps) * (-potentials / penalty).expm1()
        return gains + eps * (other.sum(1, keepdim=True) - 1)

    in_a, in_b = slope(answers.f, problems.row_penalty, b), slope(answers.g, problems.column_penalty, a)
    if math.isinf(problems.row_penalty) and math.isinf(problems.column_penalty):
        # The solver scales one marginal to the other's total, so the value does not depend on that one's.
        shift = (in_b * b).nansum(1, keepdim=True) / b.sum(1, keepdim=True)
        in_a, in_b = in_a + shift, in_b - shift
    return in_a, in_b


class _Envelope(torch.autograd.Function):
    """At the optimum the plan and the potentials count as constants, so no round is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, plan: Tensor, in_a: Tensor, in_b: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(plan, in_a, in_b)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights = gradient[..., None, None], gradient[..., None], gradient[..., None]
        wanted = zip(weights, ctx.saved_tensors, ctx.needs_input_grad[4:], strict=True)
        return None, None, None, None, *(weight * slope if needed else None for weight, slope, needed in wanted)
