"""The chance that each label is right, as a logistic model of what the last iteration leaves.

Six figures of each image rank it, and three of the whole folder set the level. The weights were fitted on WHU-RS19,
EuroSAT, Caltech-101 and Flowers-102; docs/adaptive.md says how well they hold.
"""

import torch
from torch import Tensor

from sota_fast.backends.block import Block
from sota_fast.backends.columns import Columns
from sota_fast.solver.knowledge import Knowledge
from sota_fast.solver.neighbours import NEIGHBOURS, Graph
from sota_fast.solver.rows import Rows
from sota_fast.tensors import slices


def estimate_confidence(
    rows: Rows,
    knowledge: Knowledge,
    graph: Graph,
    columns: Columns,
    eps: float,
    log_masses: Tensor,  # [U, K], of zero-shot's columns
    typical: Tensor,  # the size of a present class
    agreement: Tensor,  # of neighbours' labels, faded where the images are few
    fade: float,  # how far the labels are the solver's rather than zero-shot's
) -> Tensor:
    if rows.layout.classes == 1:
        return rows.full(1, rows.local)
    counts, labels = columns.masses, rows.labels().long()
    # A prior can push a class far down, which must not move the level of the others.
    potentials = (columns.potentials - columns.potentials.median()).clamp(-1 / eps, 1 / eps)
    figures = rows.collect(
        lambda block: _row_figures(block, potentials - potentials.mean(), counts), 3 + len(log_masses)
    )
    own, rival, filled, supports = figures[:, 0] * eps, figures[:, 1] * eps, figures[:, 2], figures[:, 3:]
    support, size = supports.mean(1), counts[labels].clamp(min=0.1)
    nearby = (graph.weights * graph.at_neighbours(support)).sum(1) + support / NEIGHBOURS
    nearby /= graph.weights.sum(1) + 1 / NEIGHBOURS
    share = (supports + 1e-6).log().mean(1) - log_masses.mean(0)[labels]
    rank = (
        4.76 * (own - rival) / (own.abs() + 0.1)  # a clear lead in S
        + 0.63 * nearby.logit(1e-3)  # zero-shot's support for the labels around the image
        + 0.84 * (share + size.log())  # the image's share of its zero-shot column, times the class's size
        - 0.64 * ((support + 0.01) / (_class_means(rows, support, labels) + 0.01)).log()  # offsets those two
        + 7.11 * (filled + 0.01).log()  # zero-shot's mass on classes that are well filled
        - 1.41 * (size / typical).log().clamp(max=0)  # offsets the size, which would doubt every small class
    )
    unknown = knowledge.spread(0, rows.full(1 / max(rows.count - knowledge.count, 1), rows.local))
    level = rows.team.sum(unknown @ (-0.30 * rank - 1.33 * (rival.clamp(min=0) + 0.01).log())) + 0.64 * agreement - 1.10
    return knowledge.spread(1, support.lerp((0.42 * rank + level).sigmoid(), fade))


def _row_figures(block: Block, potentials: Tensor, counts: Tensor) -> Tensor:
    """[N, 3 + U]: the label's score, the next score, zero-shot's mass on filled classes, each Y_u at the label."""
    classes, parts = len(counts), []
    for rows in slices(0, block.rows, block.load_elements // classes):
        scores, semantic = block.scores[rows, :classes] + potentials, block.semantic[:, rows, :classes]
        label = block.labels[rows, None].long()
        own, rival = scores.gather(1, label), scores.scatter_(1, label, -torch.inf).amax(1, keepdim=True)
        filled = torch.stack([posterior @ (counts / (counts + 1)) for posterior in semantic]).mean(0)[:, None]
        parts.append(torch.cat([own, rival, filled, *(posterior.gather(1, label) for posterior in semantic)], 1))
    return torch.cat(parts)


def _class_means(rows: Rows, values: Tensor, labels: Tensor) -> Tensor:
    """For each image, the mean of `values` in its class. In fixed point, which adds alike in any order."""
    pairs = torch.stack([(values * 2**24).long(), torch.ones_like(labels)], 1)
    sums = rows.team.sum(pairs.new_zeros(rows.layout.classes, 2).index_add_(0, labels, pairs)).to(values.dtype)
    return (sums[:, 0] / sums[:, 1] / 2**24)[labels]
