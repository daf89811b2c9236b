"""The processes that share a job, over torch.distributed. For a lone process every step is the identity."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sota_fast.errors import InputError

T = TypeVar("T")
PATIENCE = timedelta(hours=6)  # a rank that has no images left to encode waits for the slowest


class Team:
    """Every rank must make the same calls in the same order."""

    def __init__(self, group: Any = None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InputError(
                f"group must be a process group that holds this rank, such as dist.group.WORLD, not {group!r}"
            )
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def share(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    @contextmanager
    def agreeing(self) -> Iterator[None]:
        """Bad input on one rank raises on all, so that none is left waiting. The block must not communicate."""
        try:
            yield
        except InputError as error:
            self.share(str(error))
            raise
        for rank, message in enumerate(self.share("")):
            if message:
                raise InputError(f"on rank {rank}: {message}")

    def sum(self, values: Tensor) -> Tensor:
        """`values` may be overwritten."""
        if self.size == 1:
            return values
        total = self._for_the_wire(values)
        dist.all_reduce(total, group=self.group)
        return total.to(values.device)

    def join(self, part: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
        """The ranks' parts, one under the other. `lengths` are theirs, if they differ."""
        if self.size == 1:
            return part
        ours, lengths = self._for_the_wire(part), list(lengths or [len(part)] * self.size)
        whole = ours.new_empty(sum(lengths), *part.shape[1:])
        for rank, piece in enumerate(whole.split(lengths)):  # all_gather would pad every part to the longest
            if piece.numel():
                dist.broadcast(piece.copy_(ours) if rank == self.rank else piece, group=self.group, group_src=rank)
        return whole.to(part.device)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends the next `sent[r]` of `rows` to each rank r, and returns what came, in the ranks' order."""
        if self.size == 1:
            return rows
        ours = self._for_the_wire(rows)
        theirs = ours.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(theirs, ours, received, sent, self.group)
        return theirs.to(rows.device)

    def span(self, count: int, rank: int | None = None) -> range:
        """A rank's even share of `count` things; by default this rank's."""
        rank = self.rank if rank is None else rank
        return range(count * rank // self.size, count * (rank + 1) // self.size)

    def _for_the_wire(self, values: Tensor) -> Tensor:
        return (values.cuda() if "nccl" in dist.get_backend(self.group) else values.cpu()).contiguous()


@contextmanager
def torchrun_team(device: torch.device) -> Iterator[Team]:
    """The ranks that torchrun's environment variables describe."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=PATIENCE)
    yield Team(dist.group.WORLD)
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone
