"""Each image's nearest neighbours in all models' features together, at a cost linear in the number of images.

The features are projected onto their main directions, a tree of median splits cuts the images into groups, and each
group is searched exactly. It reads the inputs, not their 16-bit copies, so that all back ends find the same graph.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sota_fast.solver.inputs import Inputs
from sota_fast.solver.rows import Rows
from sota_fast.tensors import row_lengths, slices, widest_float

NEIGHBOURS = 8
DIRECTIONS = 96
DIRECTION_ROWS = 512  # of the sample, from which the directions are found
GROUP_ROWS = 2048  # at most
ONE_WAY = 0.25  # the weight of a neighbour that does not have the image among its own: it is often of another class


class Graph(NamedTuple):
    neighbours: Tensor  # [N, J] int32, J = min(NEIGHBOURS, N - 1)
    weights: Tensor  # [N, J]; a row adds up to at most 1

    def at_neighbours(self, values: Tensor) -> Tensor:
        """values [N, ...] as [N, J, ...]."""
        return values.index_select(0, self.neighbours.flatten()).view(*self.neighbours.shape, *values.shape[1:])


def find_graph(inputs: Inputs, sample: list[Tensor], rows: Rows) -> Graph:
    points = _project(inputs, sample, rows)
    groups, count, block = _split(points), min(NEIGHBOURS, rows.count - 1), rows.blocks[0]
    found = []
    for some in slices(0, len(groups), 8 * block.load_elements // groups.shape[1] ** 2):
        members = groups[some]
        nearest = block.nearest(points[members], count + 1)
        found.append(members.gather(1, nearest.flatten(1)).view(-1, count + 1))
    candidates = torch.empty(len(points), count + 1, dtype=torch.int32, device=points.device)
    candidates = candidates.index_copy_(0, groups.flatten(), torch.cat(found).int())[: rows.count]
    # An image is its own nearest, unless it has copies. Those rank alike, so any of them can stand in for it.
    own = torch.arange(rows.count, dtype=torch.int32, device=points.device)[:, None]
    neighbours = candidates[:, 1:].where(candidates[:, 1:] != own, candidates[:, :1])
    neighbours = neighbours.where(neighbours < rows.count, own)  # a filler point, if all others lie further
    graph = Graph(neighbours, points)
    mutual = (graph.at_neighbours(neighbours) == own[..., None]).any(2)
    return Graph(neighbours, mutual.to(points.dtype).clamp_(min=ONE_WAY) / NEIGHBOURS)


def _project(inputs: Inputs, sample: list[Tensor], rows: Rows) -> Tensor:
    """Unit points [N padded, DIRECTIONS]. Zeros pad them to a number that halves evenly into groups."""
    centres = [x.mean(0) for x in sample]
    spreads = [torch.linalg.vector_norm(x - centre).clamp(min=1e-3) for x, centre in zip(sample, centres, strict=True)]
    # Every model gets the same spread. One power iteration on a random sketch finds the main directions well enough.
    z = torch.cat([(x[:DIRECTION_ROWS] - c) / s for x, c, s in zip(sample, centres, spreads, strict=True)], 1)
    sketch = _fixed_noise(DIRECTION_ROWS, DIRECTIONS, z.device)[: len(z)].to(z.dtype)
    directions = _orthonormal(z.T @ _orthonormal(z @ (z.T @ sketch))).split(list(inputs.widths))

    groups = 1 << (-(-rows.count // GROUP_ROWS) - 1).bit_length()
    points = z.new_zeros(-(-rows.count // groups) * groups, DIRECTIONS)
    for x, centre, spread, basis in zip(inputs.features, centres, spreads, directions, strict=True):
        basis = basis / spread
        for some in slices(0, rows.count, rows.blocks[0].load_elements // (4 * x.shape[1])):
            values = x[some].to(z.device).to(z.dtype)
            points[some].addcdiv_(values @ basis, row_lengths(values)).sub_(centre @ basis)
    return normalize(points, eps=1e-6)  # copies of one image leave only rounding, which stays near 0


def _split(points: Tensor) -> Tensor:
    """Row numbers [groups, at most GROUP_ROWS]: groups are halved along their own main direction."""
    groups = torch.arange(len(points), device=points.device)[None]
    while groups.shape[1] > GROUP_ROWS:
        members = points.index_select(0, groups.flatten()).view(*groups.shape, -1)
        members -= members.mean(1, keepdim=True)
        scatter, axis = members.mT @ members, _fixed_noise(DIRECTIONS, 1, points.device).to(points.dtype)
        for _ in range(4):
            axis = normalize(scatter @ axis, dim=1)
        groups = groups.gather(1, (members @ axis)[..., 0].argsort(stable=True)).view(2 * len(groups), -1)
    return groups


def _orthonormal(columns: Tensor) -> Tensor:
    """A basis of their span, by Cholesky. The ridge shrinks directions that are only rounding, and lets any rank pass."""
    wide = columns.to(widest_float(columns.device))
    gram = wide.T @ wide
    gram.diagonal().add_(gram.trace() * max(1e-10, 10 * torch.finfo(gram.dtype).eps) + 1e-30)
    factor = torch.linalg.cholesky_ex(gram).L
    return torch.linalg.solve_triangular(factor.T, wide, upper=True, left=False).to(columns.dtype)


@cache
def _fixed_noise(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0), dtype=torch.float32).to(device)
