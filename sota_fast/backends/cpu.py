"""The back end on the C++ kernels of csrc/."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sota_fast.backends import native
from sota_fast.backends.block import TIE, Block, Layout, Matrix
from sota_fast.backends.columns import Columns
from sota_fast.tensors import UNIT_SLACK, round_up

# The M-step drops entries of the plan under this share of their column's mean. That is also the most that a row or
# a column can lose; real plans lose a hundred times less.
NEGLIGIBLE = 1e-3
LEAST_ENTRY = 1e-12


class CpuBlock(Block):
    def __init__(self, features: Sequence[Matrix], logits: Sequence[Matrix], span: slice, layout: Layout) -> None:
        self.kernels, self.threads = native.kernels(), torch.get_num_threads()
        super().__init__(features, logits, span, layout)
        self.packed, self.score_array = [x.numpy() for x in self.features], self.scores.numpy()
        self.peaks, self.row_sums = np.empty((2, self.rows), np.float32)  # the rows' scaling
        self.settled = np.full(self.rows, -1, np.int32)
        self.settled_sums = np.zeros((len(features), layout.classes, self.squares.shape[1]))

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        # NumPy asks the system for huge pages, which makes the first touch several times faster.
        return torch.from_numpy(np.empty(shape, str(dtype or self.layout.dtype).removeprefix("torch.")))

    def allocate_features(self) -> list[Tensor]:
        dtype, self.unit = (torch.float32, 1.0) if self.layout.precise else (torch.int16, self.kernels.INT16_UNIT)
        rows = round_up(self.rows, self.kernels.CHUNK_ROWS)
        widths = [round_up(width, self.kernels.WIDTH_STEP) for width in self.layout.widths]
        parts = self.empty(rows * sum(widths), dtype=dtype).split([rows * width for width in widths])
        features = [part.view(rows, -1) for part in parts]
        for x in features:
            x[self.rows :] = 0
        return features

    def load_features(self, model: int, rows: slice, values: Tensor) -> bool:
        packed, squares = self.features[model][rows].numpy(), self.squares[model].numpy()
        return self.kernels.pack_features(values.contiguous().numpy(), packed, squares, UNIT_SLACK, self.threads)

    def load_logits(self, model: int, rows: slice, values: Tensor) -> bool:
        posteriors, votes = self.semantic[model, rows].numpy(), self.votes[len(self.features) + model, rows].numpy()
        return self.kernels.softmax_rows(values.contiguous().numpy(), posteriors, votes, self.threads)

    def top_rows(self, count: int) -> tuple[Tensor, Tensor]:
        values = np.full((self.threads, count, self.layout.classes), -1, np.float32)
        rows = np.zeros(values.shape, np.int64)
        self.kernels.top_rows(self.semantic.numpy(), values, rows)
        return torch.from_numpy(values).flatten(0, 1), torch.from_numpy(rows).flatten(0, 1)

    def score(self, slopes: Tensor, intercepts: Tensor, weights: Tensor) -> None:
        parameters = [x.contiguous().numpy() for x in (slopes, intercepts, weights, self.semantic)]
        visual = self.visual.numpy() if self.layout.keep_visual else None
        self.kernels.score(
            self.packed, *parameters, self.score_array, self.peaks, self.votes.numpy(), visual, self.threads
        )

    def log_column_sums(self) -> Tensor:
        self.row_sums[:] = 1
        log_sums = np.empty(self.layout.classes, np.float32)
        self.kernels.log_column_sums(self.score_array, self.peaks, log_sums, self.threads)
        return torch.from_numpy(log_sums)

    def sweep(self, columns: Columns) -> Tensor:
        masses = np.empty((1, self.layout.classes), np.float32)
        potentials = columns.potentials.numpy(), columns.previous.numpy()
        columns.moved |= self.kernels.sweep(
            self.score_array, *potentials, self.peaks, self.row_sums, masses, columns.tolerance, self.threads
        )
        return torch.from_numpy(masses)

    def statistics(self, columns: Columns) -> tuple[Tensor, Tensor]:
        masses = columns.masses.numpy()
        floors = (masses * (NEGLIGIBLE / masses.sum())).clip(LEAST_ENTRY, 0.5 / len(masses))  # a row keeps its largest
        self.labels = self.empty(self.rows, dtype=torch.int32)
        counts, sums = self.empty(len(masses)), self.empty(*self.settled_sums.shape)
        plan = self.score_array, columns.potentials.numpy(), floors, TIE
        outputs = self.labels.numpy(), counts.numpy(), sums.numpy()
        self.kernels.statistics(self.packed, *plan, self.settled, self.settled_sums, *outputs, self.threads)
        return counts, sums
