"""Handing freed memory back to the system.

glibc cannot fit an aligned allocation, as all of torch's are, into the hole that one of the same size has left. A loop
over blocks that keeps a few small results would so grow by gigabytes of free memory, which still counts as resident.
"""

import ctypes
import math
import mmap
import sys
from pathlib import Path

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


def _resident() -> int:
    """Without mapped files."""
    _, pages, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    return (pages - shared) * mmap.PAGESIZE
