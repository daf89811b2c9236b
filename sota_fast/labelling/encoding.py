"""From a folder or a store to a problem. Each model is loaded at most once, and only if it is needed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from sota_fast.encoders.datasets import subfolder_labels
from sota_fast.encoders.embedding import embed_folder
from sota_fast.encoders.encoding import encode_prompts
from sota_fast.encoders.precision import MixedPrecision
from sota_fast.encoders.store import Index, Shelf, StoredModel
from sota_fast.errors import InputError
from sota_fast.labelling.classes import ClassList
from sota_fast.labelling.feature_files import read_tensors
from sota_fast.labelling.job import Wording
from sota_fast.labelling.models import Source, source_of
from sota_fast.labelling.problem import Problem
from sota_fast.matrices import Features, ShardedMatrix
from sota_fast.prompt.files import SavedPrompts
from sota_fast.solver.model import Texts
from sota_fast.team import Team


class Encoders:
    def __init__(
        self, named: Sequence[StoredModel], device: torch.device, batch_size: int, team: Team, progress: bool
    ) -> None:
        self.named = named
        self.device, self.batch_size, self.team, self.progress = device, batch_size, team, progress
        self.loaded: dict[StoredModel, Any] = {}

    @cached_property
    def precision(self) -> MixedPrecision:
        return MixedPrecision(self.device)

    def load(self, model: StoredModel) -> Any:
        if model not in self.loaded:
            self.loaded[model] = _load(source_of(model, self.named), model.is_vlm, self.device, self.progress)
        return self.loaded[model]

    def embed(
        self, folder: Path, paths: Sequence[str], store: Path, models: Sequence[StoredModel]
    ) -> tuple[Index, int]:
        return embed_folder(
            folder, paths, store, models, self.load, self.precision, self.batch_size, self.team, self.progress
        )

    def texts(self, models: Sequence[StoredModel], wording: Wording) -> list[Texts]:
        found = []
        for m, model in enumerate(models):
            if model.is_vlm:
                # Tuned prompts stand in for the words of their own template, so they keep it.
                source, encoder = source_of(model, self.named), self.load(model)
                own = replace(wording, templates=[source.template]) if isinstance(source, SavedPrompts) else wording
                features = encode_prompts(encoder, own.prompts(), self.batch_size, self.progress)
                found.append(Texts(m, features, float(encoder.logit_scale)))
        return found

    def free(self) -> None:
        """So that the solver has the memory."""
        self.loaded.clear()
        vars(self).pop("precision", None)


def open_store(store: Path, index: Index, models: Sequence[StoredModel]) -> Problem:
    features: list[Features] = []
    for model in models:
        if model.key not in {stored.key for stored in index.models}:
            held = ", ".join(stored.name for stored in index.models)
            raise InputError(
                f"{store} holds no features of {model.name} as it is now, only of {held}. Run sota-fast embed."
            )
        shelf = Shelf(store, model)
        places = torch.from_numpy(shelf.places(index.keys))
        features.append(ShardedMatrix([read_tensors(path)[0]["features"] for path in shelf.files], places))
    names, keys = [model.name for model in models], [model.key for model in models]
    return Problem(names, features, folder=Path(index.folder), paths=index.paths, keys=keys)


def with_classes(problem: Problem, classes: ClassList, texts: list[Texts]) -> Problem:
    """Where the images lie in subfolders that are named after the classes, those are the truth."""
    if problem.paths is None:
        truth = problem.truth if problem.classes in (None, classes.names) else None
    else:
        truth = None if (labels := subfolder_labels(problem.paths, classes.names)) is None else torch.tensor(labels)
    return replace(problem, classes=classes.names, proportions=classes.proportions, texts=texts, truth=truth)


def _load(source: Source, is_vlm: bool, device: torch.device, progress: bool) -> Any:
    """The model libraries take seconds to import, which a job on ready features is spared."""
    if isinstance(source, SavedPrompts):
        from sota_fast.prompt.evaluation import PromptedEncoder
        from sota_fast.prompt.model import PromptedCLIP

        return PromptedEncoder(PromptedCLIP.from_pretrained(source.path, device, progress))
    from sota_fast.encoders import pretrained

    load: Any = pretrained.load_vlm if is_vlm else pretrained.load_vfm
    return load(source, device, progress)
