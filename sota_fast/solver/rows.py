"""All rows of a problem, as blocks, and the few reductions in which the blocks meet."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from sota_fast.backends import BackendName, load
from sota_fast.backends.block import Block, Layout
from sota_fast.backends.columns import Columns
from sota_fast.solver.inputs import Inputs, ZeroShot
from sota_fast.tensors import slices

# Rows times (classes + features) in a block. It bounds the temporaries of a step; smaller blocks cost more calls.
BLOCK_ELEMENTS = 1 << 29


def load_blocks(inputs: Inputs, backend: BackendName, layout: Layout) -> Iterator[Block]:
    logits = [y.to(layout.device) if isinstance(y, ZeroShot) else y for y in inputs.logits]
    for span in slices(0, inputs.rows, BLOCK_ELEMENTS // (inputs.classes + sum(inputs.widths))):
        block = load(backend).block_type(inputs.features, logits, span, layout)
        if not reduce(lambda a, b: a & b, block.checks):
            inputs.explain_bad_values(layout.dtype)
        yield block


class Rows:
    def __init__(self, blocks: list[Block]) -> None:
        self.blocks, self.layout = blocks, blocks[0].layout
        self.count = sum(block.rows for block in blocks)
        self.unbounded = self.full(math.inf)

    def full(self, value: float, *shape: int) -> Tensor:
        return torch.full(shape, value, dtype=self.layout.dtype, device=self.layout.device)

    def sum(self, step: Callable[[Block], Tensor]) -> Tensor:
        return reduce(torch.add, map(step, self.blocks))

    def gather(self, step: Callable[[Block], Tensor]) -> Tensor:
        """The blocks' results, one under the other."""
        return step(self.blocks[0]) if len(self.blocks) == 1 else torch.cat([step(block) for block in self.blocks])

    def top(self, count: int) -> tuple[Tensor, Tensor]:
        """Values and row numbers [count, K] of each class's largest entries of sum_u Y_u."""
        found = [block.top_rows(count) for block in self.blocks]
        keys, order = torch.cat([keys for keys, _ in found]).topk(min(count, self.count), dim=0)
        rows = torch.cat([rows + block.start for block, (_, rows) in zip(self.blocks, found, strict=True)])
        total = len(self.blocks[0].semantic)
        return keys.where(keys <= 0.6 * total, total - 0.24 * total**2 / keys), rows.gather(0, order)

    def balance(self, log_targets: Tensor, rounds: int, tolerance: float) -> Columns:
        """The authors' Sinkhorn, on exp(scores - row maximum) scaled to a total of N.

        A round scales the columns to exp(`log_targets`), then the rows to 1.
        """
        log_sums = reduce(torch.logaddexp, (block.log_column_sums() for block in self.blocks))
        previous = log_sums.log_softmax(0).sub_(log_sums).add_(math.log(self.count))  # log(N / the total), K times
        return self._scale(log_targets - log_sums, previous, log_targets, self.unbounded, rounds, tolerance)

    def pull(self, start: Tensor, log_targets: Tensor, bound: Tensor, rounds: int, tolerance: float) -> Columns:
        """Scale the rows to 1 under the potentials `start`, then run rounds that keep them within +-`bound`."""
        return self._scale(start, torch.full_like(start, -math.inf), log_targets, bound, rounds + 1, tolerance)

    def _scale(self, *arguments: Any) -> Columns:
        columns = self.blocks[0].columns_type(*arguments)
        while columns.rescale(self.gather(lambda block: block.sweep(columns))):
            pass
        return columns

    def statistics(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Label the rows, and return the plan T's column sums [K] and T'X [V, K, W]."""
        parts = (block.statistics(columns) for block in self.blocks)
        return reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), parts)
