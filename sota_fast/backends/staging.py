"""Moving rows from the host to a GPU while its kernels run."""

from collections import deque
from functools import cache

import torch
from torch import Tensor

COPIES_AHEAD = 4  # how far the host may run ahead of the kernels; each copy holds pinned and device memory


class _Stage:
    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.marks: deque[torch.cuda.Event] = deque()

    def upload(self, rows: Tensor) -> Tensor:
        compute = torch.cuda.current_stream(self.device)
        self.marks.append(compute.record_event())
        if len(self.marks) > COPIES_AHEAD:
            self.marks.popleft().synchronize()
        pinned = torch.empty(rows.shape, dtype=rows.dtype, device="cpu", pin_memory=True).copy_(rows)
        with torch.cuda.stream(self.stream):
            uploaded = pinned.to(self.device, non_blocking=True)
        compute.wait_stream(self.stream)
        uploaded.record_stream(compute)
        return uploaded


_stage = cache(_Stage)


def fetch(rows: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The rows travel in their own type, which is usually the smaller."""
    return (_stage(device).upload(rows) if device.type == "cuda" and rows.is_cpu else rows.to(device)).to(dtype)
