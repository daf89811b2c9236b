"""All rows of a problem, as blocks on any number of ranks, and the few reductions in which the blocks meet."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from sota_fast.backends.block import Block, Bonuses, Layout, Scoring, Totals
from sota_fast.backends.columns import Columns
from sota_fast.solver.heap import Heap
from sota_fast.team import Team


class Rows:
    """This rank holds `local` rows, from row `first` of `count` on. It may hold none."""

    def __init__(self, layout: Layout, block_type: type[Block], team: Team, shards: Sequence[int]) -> None:
        self.layout, self.block_type, self.team, self.shards = layout, block_type, team, shards
        self.count, self.first, self.local = sum(shards), sum(shards[: team.rank]), shards[team.rank]
        self.blocks: list[Block] = []
        self.heap = Heap()
        self.unbounded = self.full(math.inf)

    def __iter__(self) -> Iterator[Block]:
        """Each block, which afterwards lets go of what it may not keep."""
        for block in self.blocks:
            yield block
            block.release()
            self.heap.check()

    @cached_property
    def totals(self) -> Totals:
        return self.block_type.totals_type(self.layout)

    def full(self, value: float, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.full(shape, value, dtype=dtype or self.layout.dtype, device=self.layout.device)

    def sum(self, step: Callable[[Block], Tensor], *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Over all ranks' blocks, of results of that shape."""
        total = reduce(torch.add, map(step, self)) if self.blocks else self.full(0, *shape)
        return self.team.sum(total.to(dtype or self.layout.dtype))

    def collect(self, step: Callable[[Block], Tensor], *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """This rank's blocks' results, one under the other. `shape` and `dtype` are those of a row."""
        parts = list(map(step, self)) or [self.full(0, 0, *shape, dtype=dtype)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def labels(self) -> Tensor:
        return self.collect(lambda block: block.labels, dtype=torch.int32)

    def everyones(self, values: Tensor) -> Tensor:
        """[local, ...] -> [count, ...]."""
        return self.team.join(values, self.shards)

    def score(self, scoring: Scoring, bonuses: Callable[[Block], Bonuses | None]) -> None:
        scoring = self.block_type.prepare(scoring, self.layout)
        for block in self:
            block.score(scoring, bonuses(block))

    def balance(self, log_targets: Tensor, rounds: int, tolerance: float) -> Columns:
        """The authors' Sinkhorn, on exp(scores - row maximum) scaled to a total of N.

        A round scales the columns to exp(`log_targets`), then the rows to 1.
        """
        parts = (block.log_column_sums() for block in self)
        log_sums = reduce(torch.logaddexp, parts) if self.blocks else torch.full_like(log_targets, -math.inf)
        if self.team.size > 1:
            log_sums = self.team.join(log_sums[None]).logsumexp(0)
        previous = log_sums.log_softmax(0).sub_(log_sums).add_(math.log(self.count))  # log(N / the total), K times
        return self._scale(log_targets - log_sums, previous, log_targets, self.unbounded, rounds, tolerance)

    def pull(self, start: Tensor, log_targets: Tensor, bound: Tensor, rounds: int, tolerance: float) -> Columns:
        """Scale the rows to 1 under the potentials `start`, then run rounds that keep them within +-`bound`."""
        return self._scale(start, torch.full_like(start, -math.inf), log_targets, bound, rounds + 1, tolerance)

    def _scale(self, *arguments: Any) -> Columns:
        columns = self.block_type.columns_type(*arguments)
        # Where even an idle round is dear, it is worth waiting to hear whether the loop is over.
        waits = self.team.size > 1 or not self.blocks[-1].keeping.scores
        while True:
            parts = self.collect(lambda block: block.sweep(columns), self.layout.classes)
            if self.team.size > 1:
                parts = columns.merge(parts, self.team.sum)
            if not columns.rescale(parts) or (waits and columns.has_stopped()):
                return columns

    def statistics(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Label the rows, and return the plan T's column sums [K] and T'X [V, K, W]."""
        for block in self:
            block.statistics(columns, self.totals)
        counts, sums = self.totals.take()
        self.heap.trim()  # the mixtures' large arrays come next
        return self.team.sum(counts), self.team.sum(sums)

    def keep_only_scores(self) -> None:
        vars(self).pop("totals", None)
        for block in self.blocks:
            block.keep_only_scores()
