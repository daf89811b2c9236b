"""Features with all that goes with them, wherever they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from sota_fast.matrices import Features
from sota_fast.solver.inputs import ZeroShot
from sota_fast.solver.model import Texts

CLIP_SCALE = 100.0  # of logits, where a file of features does not say


@dataclass(frozen=True)
class Problem:
    models: list[str]
    features: list[Features]
    texts: list[Texts] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)  # that came ready-made
    classes: list[str] | None = None
    paths: Sequence[str] | None = None
    truth: Tensor | None = None  # [N], the true classes, which only the accuracy sees
    keys: list[str] | None = None  # the models' keys, if they can be loaded by name

    @property
    def count(self) -> int:
        return len(self.features[0])

    def inputs(self, rows: range) -> tuple[list[Features], list[Tensor | ZeroShot]]:
        """The solver's features and logits of those rows. Nothing is read yet."""
        features = [x.narrow(0, rows.start, len(rows)) for x in self.features]
        zero_shots = [ZeroShot(features[text.model], text.features, text.scale) for text in self.texts]
        return features, [*zero_shots, *(y[rows.start : rows.stop] for y in self.logits)]
