"""A matrix whose rows lie in several others, such as the files of a feature store."""

from collections.abc import Sequence

import torch
from torch import Tensor


class ShardedMatrix:
    """Row i is row `places[i, 1]` of `shards[places[i, 0]]`. It answers the few calls that the solver makes."""

    def __init__(self, shards: Sequence[Tensor], places: Tensor) -> None:
        self.shards, self.places = shards, places
        self.shape, self.dtype, self.device = (len(places), shards[0].shape[1]), shards[0].dtype, shards[0].device

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        shards, numbers = self.places[rows].long().unbind(1)
        if len(numbers) and not shards.diff().any() and (numbers.diff() == 1).all():
            return self.shards[int(shards[0])][numbers[0] : numbers[-1] + 1]
        out = self.shards[0].new_empty(len(numbers), self.shape[1])
        for shard in shards.unique().tolist():
            (inside,) = (shards == shard).nonzero(as_tuple=True)
            out.index_copy_(0, inside, self.shards[shard].index_select(0, numbers[inside]))
        return out

    def narrow(self, dim: int, start: int, length: int) -> "ShardedMatrix":
        """Those rows, without reading them."""
        assert dim == 0
        return self.pick(slice(start, start + length))

    def pick(self, rows: slice | Tensor) -> "ShardedMatrix":
        return ShardedMatrix(self.shards, self.places[rows])


Features = Tensor | ShardedMatrix


def take_rows(matrix: Features, rows: Tensor) -> Tensor:
    rows = rows.to(matrix.device)
    return matrix.index_select(0, rows) if isinstance(matrix, torch.Tensor) else matrix[rows]
