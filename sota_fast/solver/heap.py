"""The process's memory: measuring its peak, and handing what was freed back to the system.

glibc cannot fit an aligned allocation, as all of torch's are, into the hole that one of the same size has left. A loop
over blocks that keeps a few small results would so grow by gigabytes of free memory, which still counts as resident.
"""

import ctypes
import math
import mmap
import sys
import threading
from pathlib import Path
from typing import Self

import torch

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Heap:
    def __init__(self, allowance: float = math.inf) -> None:
        """`allowance` is in bytes, beyond what the process holds now."""
        self.ceiling = _resident() + allowance if _trim and allowance < math.inf else None

    def check(self) -> None:
        """Cheap, while the process is within its allowance."""
        if self.ceiling is not None and _resident() > self.ceiling:
            self.trim()

    def trim(self) -> None:
        if _trim and self.ceiling is not None:
            _trim(0)


class PeakMemory:
    """The most that a `with` block takes on a device, beyond `before`. `bytes` is None if the system does not say.

    Linux keeps no peak that leaves mapped files out, so a thread samples it.
    """

    def __init__(self, device: torch.device, interval: float = 0.001) -> None:
        self.device, self.interval, self.before = device, interval, 0
        self.bytes: int | None = None
        self._over, self._sampler = threading.Event(), threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> Self:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            self.before = torch.cuda.memory_allocated(self.device)
        elif self.device.type == "cpu" and _trim:
            _trim(0)
            self.before, self.bytes = _resident(), 0
            self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self.device.type == "cuda":
            self.bytes = torch.cuda.max_memory_allocated(self.device) - self.before
        elif self.bytes is not None:
            self._sampler.join()

    def _sample(self) -> None:
        is_over = False
        while not is_over:
            is_over = self._over.wait(self.interval)
            self.bytes = max(self.bytes or 0, _resident() - self.before)


def _resident() -> int:
    """Without mapped files."""
    _, pages, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    return (pages - shared) * mmap.PAGESIZE
