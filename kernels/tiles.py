"""Tile sizes. They come from tables, not from autotuning, so that a new shape never pauses and results repeat."""

from functools import cache
from typing import NamedTuple

import torch

WIDTH_STEP = 128  # each model's features are padded to a multiple of this
CLASS_STEP = 16  # and the rows of N x K buffers to a multiple of this, which makes their loads 16 bytes wide


class Tile(NamedTuple):
    columns: int
    rows: int
    warps: int
    depth: int = 0  # of one step of a matrix product
    stages: int = 1


# Each table is ordered by columns. Products have one table for float16 operands and one for float32.
E_STEP = {
    torch.float16: (Tile(16, 64, 4, 128, 4), Tile(64, 64, 4, 64, 4), Tile(128, 128, 8, 64, 3)),
    torch.float32: (Tile(16, 64, 4, 32, 3), Tile(64, 64, 4, 16, 3)),
}
M_STEP = {  # here the rows are features, and the depth is images
    torch.float16: (Tile(16, 128, 4, 64, 4), Tile(64, 128, 4, 64, 3), Tile(128, 128, 8, 64, 3)),
    torch.float32: (Tile(16, 64, 4, 32, 3), Tile(64, 64, 4, 16, 3)),
}
# For kernels that walk along rows.
STRIPS = (Tile(16, 64, 4), Tile(64, 32, 4), Tile(256, 8, 4))
# For the Sinkhorn round, which holds whole rows if they fit.
WHOLE_ROWS = {
    torch.float32: (*STRIPS, Tile(512, 4, 4), Tile(1024, 2, 4), Tile(2048, 1, 4), Tile(4096, 1, 8)),
    torch.float64: (Tile(16, 32, 4), Tile(64, 8, 4), Tile(256, 2, 4), Tile(1024, 1, 8)),
}
LOG_DENSITIES = (Tile(16, 64, 4, 32, 3), Tile(64, 128, 8, 16, 3))


def narrowest(table: tuple[Tile, ...], columns: int) -> Tile:
    """The first tile that holds `columns`, or else the widest."""
    return next((tile for tile in table if tile.columns >= columns), table[-1])


def row_parts(device: torch.device, row_tiles: int, other_tiles: int, per_processor: int) -> int:
    """Among how many programs to share the rows, so that every multiprocessor has work but partial sums stay few."""
    return min(row_tiles, max(1, per_processor * _processors(device) // other_tiles))


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def cdiv(value: int, step: int) -> int:
    """As triton.cdiv, which costs microseconds a call on the host."""
    return -(-value // step)
