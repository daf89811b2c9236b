"""Gradients through a transport plan by the implicit function theorem, with no round kept for the backward pass."""

import math

import torch
from torch import Tensor

from sota_fast.tensors import widest_float


def differentiable_plan(plan: Tensor, f: Tensor, g: Tensor, cost: Tensor, a: Tensor, b: Tensor, eps: float) -> Tensor:
    """`plan`, with the first derivatives that the balanced optimum has in `cost`, `a` and `b`.

    It takes one Newton step on the marginal constraints from the optimum. That step has length 0, but its derivative
    is the potentials' own.
    """
    if plan.shape[-1] > plan.shape[-2]:
        return differentiable_plan(plan.mT, g, f, cost.mT, b, a, eps).mT
    dtype, wide = plan.dtype, widest_float(plan.device)
    plan, f, g, cost, a, b = (x.to(wide) for x in (plan, f, g, cost, a, b))
    d_cost, d_a, d_b = (x - x.detach() for x in (cost.nan_to_num(posinf=0), a, b))
    a, b = a.detach()[..., None], b.detach()[..., None, :]
    # Row i and column j of the plan over their weights. Where a weight is 0, the potentials still give them.
    density = ((f[..., None] + g[..., None, :] - cost.detach()) / eps).clamp(max=math.log(1e300)).exp()
    rows, columns = (plan / a).where(a > 0, density * b), (plan / b).where(b > 0, density * a)
    moved = rows * d_a[..., None] + columns * d_b[..., None, :] - plan * d_cost / eps
    row_gap, column_gap = d_a[..., None] - moved.sum(-1, keepdim=True), (d_b - moved.sum(-2))[..., None]
    hessian = plan.sum(-2).diag_embed() - plan.mT @ rows
    d_g = torch.linalg.pinv(hessian, rtol=10 * torch.finfo(dtype).eps, hermitian=True) @ (
        column_gap - rows.mT @ row_gap
    )
    return (plan + moved + rows * (row_gap - plan @ d_g) + plan * d_g.mT).to(dtype)
