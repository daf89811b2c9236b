"""Mixed precision for networks whose weights stay fixed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from sota_fast.backends import choose
from sota_fast.backends.linear import FixedPointLinear, fixed_point_is_faster


def fastest_dtype(device: torch.device) -> torch.dtype:
    """A 16-bit type only where the hardware multiplies in it: emulation is slower than float32."""
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else torch.float32
    if device.type == "cpu":
        if any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16"))):
            return torch.bfloat16
        if choose("auto", None, device)[0] == "cpu" and fixed_point_is_faster():
            return torch.int16
    return torch.float32


class MixedPrecision:
    """`with precision():` runs matrix products in `dtype`, by default the device's fastest. int16 is fixed point.

    Autocast alone converts a frozen weight again at every use, which at small batches costs as much as the product.
    This object keeps the converted weights, so make it once.
    """

    def __init__(self, device: torch.device | str, dtype: torch.dtype | None = None) -> None:
        self.device = torch.device(device)
        self.dtype = dtype or fastest_dtype(self.device)
        self._layers = _FixedLayers(self.dtype)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        autocast = self.dtype in (torch.bfloat16, torch.float16)
        with (
            torch.autocast(self.device.type, self.dtype) if autocast else nullcontext(),
            nullcontext() if self.dtype == torch.float32 else self._layers,
        ):
            yield


class _FixedLayers(TorchFunctionMode):
    """Sends each linear layer whose parameters take no gradient to a converted copy of its weights."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.converted: dict[tuple[Any, ...], _Weights] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is linear else func)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        owner = weight if weight._base is None else weight._base  # attention layers slice theirs at every call
        learns = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
        if learns or not isinstance(owner, torch.nn.Parameter) or weight.dtype != torch.float32 or weight.ndim != 2:
            return linear(input, weight, bias)
        key = weight.data_ptr(), weight.shape, weight.stride()
        version = 0 if weight.is_inference() else weight._version
        if key not in self.converted or self.converted[key].version != version:
            self.converted[key] = _Weights(weight.detach(), version, self.dtype)
        weights = self.converted[key]
        if self.dtype != torch.int16:
            return linear(input, weights.rounded, bias)
        fits = input.dtype == torch.float32 and input.numel() and input.shape[-1:] == weight.shape[1:]
        if not fits or (bias is not None and (bias.shape, bias.dtype) != (weight.shape[:1], torch.float32)):
            return linear(input, weight, bias)
        return _FixedPointProduct.apply(input, weights, bias)


class _Weights:
    """One layer's weights [K, D], in each form from its first use on."""

    def __init__(self, source: Tensor, version: int, dtype: torch.dtype) -> None:
        self.source, self.version, self.dtype = source, version, dtype  # holding `source` keeps its address taken

    @cached_property
    def rounded(self) -> Tensor:
        with torch.inference_mode(False):  # a later backward pass may have to keep it
            return self.source.to(self.dtype)

    @cached_property
    def forward(self) -> FixedPointLinear:
        return FixedPointLinear(self.source)

    @cached_property
    def backward(self) -> FixedPointLinear:
        return FixedPointLinear(self.source.T)


class _FixedPointProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: _Weights, bias: Tensor | None) -> Tensor:
        ctx.weights = weights
        return weights.forward(x, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.weights.backward(gradient), None, None
