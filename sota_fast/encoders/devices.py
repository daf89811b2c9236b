"""Where the encoders run."""

import torch

from sota_fast.errors import InputError


def choose_device(name: torch.device | str | None, local_rank: int | None = None) -> torch.device:
    """The named device, once it has held a tensor; by default a CUDA GPU if there is one. A rank takes its own GPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and local_rank is not None:
        name = f"cuda:{local_rank}"
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on how torch was built
        raise InputError(f"--device: PyTorch cannot use {name!r} here. Leave the option out, or give cpu.") from error
    return torch.device(name)
