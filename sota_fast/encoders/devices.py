"""Where the models run, and in which precision."""

import torch

from sota_fast.errors import InputError


def choose_device(name: str | None) -> torch.device:
    """The named device, once it has held a tensor; by default a CUDA GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on how torch was built
        raise InputError(f"--device: PyTorch cannot use {name!r} here. Leave the option out, or give cpu.") from error
    return torch.device(name)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """A 16-bit type only where the hardware multiplies in it: emulation is slower than float32."""
    if device.type == "cuda":
        generation, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else torch.float32
    if device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16"))):
        return torch.bfloat16
    return torch.float32
