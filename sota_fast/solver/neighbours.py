"""Each image's nearest neighbours in all models' features together, at a cost linear in the number of images.

The features are projected onto their main directions, a tree of median splits cuts the images into groups, and each
group is searched exactly. It reads the inputs, not their 16-bit copies, so that all back ends find the same graph.
Every rank holds all projected points and builds the same tree; the ranks share the groups out.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sota_fast.backends.staging import fetch
from sota_fast.solver.inputs import Inputs
from sota_fast.solver.rows import Rows
from sota_fast.tensors import round_up, row_lengths, slices, widest_float

NEIGHBOURS = 8
DIRECTIONS = 96
SPLIT_DIRECTIONS = 32  # the first directions hold most of the spread
# The most rows in a group. Where classes have many images, a small group holds near enough neighbours.
GROUP_ROWS, SMALL_GROUP_ROWS, MANY_ROWS_A_CLASS = 2048, 512, 256
ONE_WAY = 0.25  # the weight of a neighbour that does not have the image among its own: it is often of another class


class Graph(NamedTuple):
    """Of this rank's N images."""

    neighbours: Tensor  # [N, J] int32, numbered over all ranks; J = min(NEIGHBOURS, all images - 1)
    weights: Tensor  # [N, J]; a row adds up to at most 1
    rows: Rows

    def at_neighbours(self, values: Tensor) -> Tensor:
        """values [N] as [N, J]."""
        return _at(self.rows.everyones(values), self.neighbours)


def _at(values: Tensor, neighbours: Tensor) -> Tensor:
    return values.index_select(0, neighbours.flatten()).view(*neighbours.shape, *values.shape[1:])


def find_graph(inputs: Inputs, sample: list[Tensor], rows: Rows) -> Graph:
    candidates = _search(inputs, sample, rows)
    # An image is its own nearest, unless it has copies. Those rank alike, so any of them can stand in for it.
    own = torch.arange(rows.count, dtype=torch.int32, device=candidates.device)[:, None]
    neighbours = candidates[:, 1:].where(candidates[:, 1:] != own, candidates[:, :1])
    neighbours = neighbours.where(neighbours < rows.count, own)  # a filler point, if all others lie further
    ours = slice(rows.first, rows.first + rows.local)
    mutual = (_at(neighbours, neighbours[ours]) == own[ours, :, None]).any(2)
    return Graph(neighbours[ours].clone(), mutual.to(rows.layout.dtype).clamp_(min=ONE_WAY) / NEIGHBOURS, rows)


def _search(inputs: Inputs, sample: list[Tensor], rows: Rows) -> Tensor:
    """The J + 1 nearest of every rank's images, themselves included."""
    team, plenty = rows.team, rows.count > max(GROUP_ROWS, MANY_ROWS_A_CLASS * inputs.classes)
    levels = ((rows.count - 1) // (SMALL_GROUP_ROWS if plenty else GROUP_ROWS)).bit_length()
    # Zeros after the last image let the groups halve evenly.
    lengths = [*rows.shards[:-1], rows.shards[-1] + round_up(rows.count, 1 << levels) - rows.count]
    points = team.join(_project(inputs, sample, rows, lengths[team.rank]), lengths)
    groups, count = _split(points, levels), min(NEIGHBOURS, rows.count - 1) + 1
    shares = [len(team.span(len(groups), rank)) for rank in range(team.size)]
    ours = groups.split(shares)[team.rank]
    found = ours.new_empty(*ours.shape, count, dtype=torch.int32)
    for some in slices(0, len(ours), rows.block_type.load_elements // groups.shape[1] ** 2):
        nearest = rows.block_type.nearest(points[ours[some]], count)
        found[some] = ours[some].gather(1, nearest.flatten(1)).view_as(nearest)
    found = team.join(found, shares).flatten(0, 1)
    return torch.empty_like(found).index_copy_(0, groups.flatten(), found)[: rows.count]


def _project(inputs: Inputs, sample: list[Tensor], rows: Rows, count: int) -> Tensor:
    """Unit points [count, DIRECTIONS]. Those after this rank's images are zeros."""
    z = torch.cat(sample, 1)
    centres = z.mean(0)
    parts = z.sub_(centres).split(list(inputs.widths), 1)
    spreads = [torch.linalg.vector_norm(x, dim=1).norm().clamp(min=1e-3) for x in parts]
    for x, spread in zip(parts, spreads, strict=True):  # every model gets the same spread
        x /= spread
    # The sample is in random order, so sums of its rows make a random sketch. One power iteration on that finds the
    # main directions well enough.
    sketch, *others = z[: max(len(z) - 1, 1)].split(DIRECTIONS)  # all centred rows would add up to 0
    sketch = sketch.clone()
    for some in others:
        sketch[: len(some)] += some
    directions = _orthonormal(_orthonormal(sketch @ z.T) @ z).T.split(list(inputs.widths))

    points = z.new_zeros(count, len(sketch))
    for x, centre, spread, basis in zip(
        inputs.features, centres.split(list(inputs.widths)), spreads, directions, strict=True
    ):
        basis = basis / spread
        for some in slices(0, rows.local, rows.block_type.load_elements // (4 * x.shape[1])):
            values = fetch(x[some], z.device, z.dtype)
            points[some].addcdiv_(values @ basis, row_lengths(values)).sub_(centre @ basis)
    return normalize(points, eps=1e-6, out=points)  # copies of one image leave only rounding, which stays near 0


def _split(points: Tensor, levels: int) -> Tensor:
    """Row numbers [2^levels, rows]: groups are halved along their own main direction."""
    groups, points = torch.arange(len(points), device=points.device)[None], points[:, :SPLIT_DIRECTIONS].contiguous()
    for _ in range(levels):
        members = points.index_select(0, groups.flatten()).view(*groups.shape, -1)
        members -= members.mean(1, keepdim=True)
        scatter, axis = members.mT @ members, points.new_ones(points.shape[1], 1)
        for _ in range(4):
            axis = normalize(scatter @ axis, dim=1)
        groups = groups.gather(1, (members @ axis)[..., 0].argsort(stable=True)).view(2 * len(groups), -1)
        del members
    return groups


def _orthonormal(rows: Tensor) -> Tensor:
    """A basis of their span, by Cholesky. The ridge lets any rank pass, and shrinks what is only rounding."""
    wide = rows.to(widest_float(rows.device))
    gram, identity = wide @ wide.T, torch.eye(len(wide), dtype=wide.dtype, device=wide.device)
    ridge = gram.trace() * max(1e-9, 10 * torch.finfo(gram.dtype).eps) + 1e-30
    factor = torch.linalg.cholesky_ex(gram + ridge * identity).L
    return torch.linalg.solve_triangular(factor, identity, upper=False).to(rows.dtype) @ rows
