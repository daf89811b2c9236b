"""Keeping the loop's state after each iteration, so that a solve that was cut short can go on.

Each rank has two files of its own, and writes them in turn. No rank is ever more than one iteration ahead of another,
so there is always an iteration that all of them hold.
"""

import hashlib
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from sota_fast.errors import InputError
from sota_fast.files import Format
from sota_fast.matrices import Features
from sota_fast.solver.guide import Outcome
from sota_fast.solver.inputs import Inputs, ZeroShot
from sota_fast.solver.mixtures import Mixtures
from sota_fast.solver.rows import Rows
from sota_fast.solver.rule import Weights
from sota_fast.tensors import slices

logger = logging.getLogger(__name__)

FORMAT = Format("sota-fast-solver-checkpoint", "1", "a checkpoint of the solver")
PATTERN = "solve-*.safetensors"


@dataclass(frozen=True)
class Step:
    """What one iteration leaves in the history. It stays on the device, so that the loop never waits for it."""

    weights: Weights
    rounds: int | Tensor
    changed: Tensor
    objective: Tensor | None


class Checkpoints:
    def __init__(self, folder: str | os.PathLike[str], rows: Rows, inputs: Inputs, settings: str, known: list[Tensor]):
        """The files are named after all that the solve depends on, so no other job takes or overwrites them."""
        digest = hashlib.sha256(settings.encode())
        matrices: list[Features] = [*inputs.features, *(x[:, None] for x in known)]
        for y in inputs.logits:
            matrices += [y.image_features, y.text_features * y.scale] if isinstance(y, ZeroShot) else [y]
        for matrix in matrices:
            for some in slices(0, len(matrix), (1 << 20) // matrix.shape[1]):
                digest.update(matrix[some].cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        job = hashlib.sha256(b"".join(rows.team.share(digest.digest()))).hexdigest()[:16]
        self.rows = rows
        self.paths = [Path(folder, PATTERN.replace("*", f"{job}-{rows.team.rank}-{turn}")) for turn in (0, 1)]

    def save(self, mixtures: Mixtures, outcome: Outcome, steps: list[Step]) -> None:
        tensors = outcome._asdict() | {"means": mixtures.means, "covariance": mixtures.covariance}
        tensors["labels"] = self.rows.labels()
        for n, step in enumerate(steps):
            values = *step.weights, torch.as_tensor(step.rounds), step.changed, step.objective
            tensors |= {f"step.{n}.{at}": value for at, value in enumerate(values) if value is not None}
        arrays = {name: value.cpu().numpy() for name, value in tensors.items()}
        self.paths[0].parent.mkdir(parents=True, exist_ok=True)
        FORMAT.write(self.paths[len(steps) % 2], arrays, iterations=str(len(steps)))

    def resume(self, first: Mixtures) -> tuple[Mixtures, Outcome, list[Step]] | None:
        """The latest state that every rank holds, if there is one. It also sets the blocks' labels."""
        held = {done: path for path in self.paths if (done := _iterations_in(path))}
        if not (done := max(set.intersection(*self.rows.team.share(set(held))), default=0)):
            return None
        with FORMAT.reading(held[done]) as (arrays, _):
            tensors = {name: torch.from_numpy(array).to(self.rows.layout.device) for name, array in arrays.items()}
            for block in self.rows.blocks:
                block.labels = tensors["labels"][block.start : block.start + block.rows]
            steps = []
            for n in range(done):
                alpha, beta, rounds, changed = (tensors[f"step.{n}.{at}"] for at in range(4))
                steps.append(Step(Weights(alpha, beta), rounds, changed, tensors.get(f"step.{n}.4")))
            mixtures = replace(first, means=tensors["means"], covariance=tensors["covariance"])
            return mixtures, Outcome(*(tensors[name] for name in Outcome._fields)), steps


def _iterations_in(path: Path) -> int:
    if not path.exists():
        return 0
    try:
        with FORMAT.reading(path, names=()) as (_, metadata):
            return int(metadata["iterations"])
    except InputError as error:
        logger.warning("%s, so it is not used", error)
        return 0
