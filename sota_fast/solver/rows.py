"""All rows of a problem, as blocks, and the few reductions in which the blocks meet."""

from collections.abc import Callable, Iterator
from functools import reduce

import torch
from torch import Tensor

from sota_fast.backends import BackendName, block_type
from sota_fast.backends.block import Block, Layout
from sota_fast.backends.columns import Columns
from sota_fast.solver.inputs import Inputs, ZeroShot
from sota_fast.tensors import slices

# Rows times (classes + features) in a block. It bounds the temporaries of a step; smaller blocks cost more calls.
BLOCK_ELEMENTS = 1 << 29


def load_blocks(inputs: Inputs, backend: BackendName, layout: Layout) -> Iterator[Block]:
    logits = [y.to(layout.device) if isinstance(y, ZeroShot) else y for y in inputs.logits]
    for span in slices(0, inputs.rows, BLOCK_ELEMENTS // (inputs.classes + sum(inputs.widths))):
        block = block_type(backend)(inputs.features, logits, span, layout)
        if not reduce(lambda a, b: a & b, block.checks):
            inputs.explain_bad_values(layout.dtype)
        yield block


class Rows:
    def __init__(self, blocks: list[Block]) -> None:
        self.blocks, self.layout = blocks, blocks[0].layout
        self.count = sum(block.rows for block in blocks)

    def sum(self, step: Callable[[Block], Tensor]) -> Tensor:
        return reduce(torch.add, map(step, self.blocks))

    def gather(self, step: Callable[[Block], Tensor]) -> Tensor:
        """The blocks' results, one under the other."""
        return step(self.blocks[0]) if len(self.blocks) == 1 else torch.cat([step(block) for block in self.blocks])

    def top(self, count: int) -> tuple[Tensor, Tensor]:
        """Values and row numbers [count, K] of each class's largest entries of sum_u Y_u."""
        found = [block.top_rows(count) for block in self.blocks]
        values, order = torch.cat([values for values, _ in found]).topk(min(count, self.count), dim=0)
        rows = torch.cat([rows + block.start for block, (_, rows) in zip(self.blocks, found, strict=True)])
        return values, rows.gather(0, order)

    def balance(self, log_targets: Tensor, rounds: int, tolerance: float) -> Columns:
        """Sinkhorn on the blocks' scores. A round scales the columns to exp(`log_targets`), then the rows to 1."""
        log_sums = reduce(torch.logaddexp, (block.log_column_sums() for block in self.blocks))
        columns = self.blocks[0].columns_type(log_sums, log_targets, self.count, rounds, tolerance)
        while columns.rescale(self.gather(lambda block: block.sweep(columns))):
            pass
        return columns

    def statistics(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Label the rows, and return the plan T's column sums [K] and T'X [V, K, W]."""
        parts = (block.statistics(columns) for block in self.blocks)
        return reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), parts)
