"""Products with a fixed matrix in 16-bit fixed point, on the CPU. See csrc/linear.h."""

import torch
from torch import Tensor

from sota_fast.backends import native


def fixed_point_is_faster() -> bool:
    """Than float32. With the baseline's instructions, or Arm's, it is not."""
    return "avx2" in native.variants()


class FixedPointLinear:
    def __init__(self, weights: Tensor) -> None:
        """`weights` [K, D] are float32, as all else is."""
        self.outputs = len(weights)
        self.kernel = native.kernels().Linear(weights.contiguous().numpy(), torch.get_num_threads())

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x [..., D] times the weights' transpose, plus bias [K]. There must be at least one row."""
        out = x.new_empty(*x.shape[:-1], self.outputs)
        rows = x.detach().contiguous().view(-1, x.shape[-1]).numpy()
        offsets = None if bias is None else bias.detach().contiguous().numpy()
        self.kernel.apply(rows, offsets, out.view(-1, self.outputs).numpy(), torch.get_num_threads())
        return out
