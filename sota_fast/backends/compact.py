"""Scores in little memory.

A row's scores add up to about 2 / eps, so all but the largest few are small, and their mean stands in for them. Their
detail counts only in the least sure rows, which go to the classes that nothing else fills. Those rows are kept whole.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Compaction(NamedTuple):
    entries: int  # kept of each row
    whole_share: float  # of the rows


class CompactScores:
    """The buffers are made once and filled in each iteration. These steps are the twins of csrc/compact.h."""

    def __init__(self, scores: Tensor, compaction: Compaction) -> None:
        whole = int(compaction.whole_share * len(scores))
        self.whole = scores.new_empty(whole, scores.shape[1])
        self.values = scores.new_empty(len(scores) - whole, compaction.entries)
        self.classes = torch.empty_like(self.values, dtype=torch.int32)
        self.rest = scores.new_empty(len(self.values))
        order = scores.new_empty(len(scores), dtype=torch.int64)
        self.order, (self.whole_rows, self.rows) = order, order.split([whole, len(self.values)])

    def store(self, scores: Tensor) -> None:
        """From scores [N, K], none of them negative."""
        self.order.copy_(scores.amax(1).argsort(stable=True))
        torch.index_select(scores, 0, self.whole_rows, out=self.whole)
        self.keep_largest(scores)

    def keep_largest(self, scores: Tensor) -> None:
        others = scores[self.rows]
        values, classes = others.topk(self.values.shape[1], sorted=False)
        self.values.copy_(values)
        self.classes.copy_(classes)
        torch.div(others.scatter_(1, classes, 0).sum(1), scores.shape[1] - classes.shape[1], out=self.rest)

    def expand(self, scores: Tensor) -> None:
        """Into scores [N, K]."""
        rows = self.rest[:, None].repeat(1, scores.shape[1]).scatter_(1, self.classes.long(), self.values)
        scores[self.rows], scores[self.whole_rows] = rows, self.whole
