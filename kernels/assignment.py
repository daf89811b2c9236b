"""The exact assignment by shortest augmenting paths (Jonker and Volgenant), in one program.

Every vector over the columns stays in registers, and an entry of one is read by a reduction. Nothing goes to the host.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

SIZES = (32, 128, 512, 1024)
MOST_POINTS = SIZES[-1]
FAR = tl.constexpr(1e30)  # sums of smaller costs stay finite


@triton.jit
def _costs(cost: tl.tensor, row: tl.tensor, column: tl.tensor, size: int) -> tl.tensor:
    """One row. Entries that are not finite count as 0, which keeps every loop below bounded."""
    values = tl.load(cost + row * size + column, column < size, 0)
    return tl.where(tl.abs(values) < FAR, values, 0)


@triton.jit
def _entry(vector: tl.tensor, column: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(column == chosen, vector, 0))


@triton.jit(do_not_specialize=["size"])
def _assign(cost: tl.tensor, partners: tl.tensor, size: int, SIZE: tl.constexpr) -> None:
    column = tl.arange(0, SIZE)
    prices = _costs(cost, 0, column, size)
    for i in range(1, size):
        prices = tl.minimum(prices, _costs(cost, i, column, size))
    owners = tl.full((SIZE,), -1, tl.int32)
    for start in range(size):
        distances = _costs(cost, start, column, size) - prices
        before = tl.full((SIZE,), -1, tl.int32)  # the column before each on its shortest path
        is_open = column < size
        nearest, owner, chosen = _nearest(distances, is_open, owners, column, SIZE)
        while owner >= 0:  # Dijkstra, until it reaches a free column
            is_open &= column != chosen
            reduced = _costs(cost, owner, column, size) - prices
            through = reduced - _entry(reduced, column, chosen) + nearest
            shorter = is_open & (through < distances)
            distances, before = tl.where(shorter, through, distances), tl.where(shorter, chosen, before)
            nearest, owner, chosen = _nearest(distances, is_open, owners, column, SIZE)
        prices += tl.where(is_open, 0, distances - nearest)
        while chosen >= 0:  # each row on the path moves on to the next column
            previous = _entry(before, column, chosen)
            owners = tl.where(column == chosen, tl.where(previous < 0, start, _entry(owners, column, previous)), owners)
            chosen = previous
    tl.store(partners + owners, column, column < size)


@triton.jit
def _nearest(
    distances: tl.tensor, is_open: tl.tensor, owners: tl.tensor, column: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The least distance of an open column, that column's owner, and the column. A free one wins a tie."""
    nearest = tl.min(tl.where(is_open, distances, float("inf")))
    key = tl.min(tl.where(is_open & (distances == nearest), (owners + 1) * SIZE + column, 2 * SIZE * SIZE))
    return nearest, key // SIZE - 1, key % SIZE


def assign(cost: Tensor) -> Tensor:
    """Each row's column [N] in the cheapest one-to-one matching under cost [N, N], for N up to MOST_POINTS."""
    size = next(size for size in SIZES if size >= len(cost))
    partners = cost.new_empty(len(cost), dtype=torch.int64)
    _assign[1,](cost.contiguous(), partners, len(cost), size, num_warps=1 if size <= 128 else 4, maxnreg=255)
    return partners
