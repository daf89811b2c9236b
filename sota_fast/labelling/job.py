"""What is to be labelled, worked out and checked before any model loads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sota_fast.encoders.catalog import DEFAULT_VFM, DEFAULT_VLM, OpenClipModel, TransformersModel, find_vfm, find_vlm
from sota_fast.encoders.datasets import subfolder_classes
from sota_fast.encoders.folder import find_images
from sota_fast.encoders.names import DEFAULT_TEMPLATE, write_prompts
from sota_fast.labelling.classes import read_classes
from sota_fast.prompt.files import SavedPrompts

Vlm = OpenClipModel | SavedPrompts


@dataclass(frozen=True)
class Job:
    folder: Path
    paths: list[str]  # relative to the folder
    classes: list[str]  # as the user spelled them
    class_source: str | None  # the list or file that named them; None for the subfolders
    prompts: list[list[str]]  # for each class, one prompt a template
    vlms: list[Vlm]
    vfms: list[TransformersModel]

    def model_names(self) -> list[str]:
        return [vlm.name for vlm in self.vlms] + [vfm.name for vfm in self.vfms]

    def input_files(self) -> Iterator[Path]:
        if self.class_source is not None:
            yield Path(self.class_source)
        yield from (vlm.path for vlm in self.vlms if isinstance(vlm, SavedPrompts))
        yield from (self.folder / path for path in self.paths)

    def prompts_for(self, vlm: Vlm) -> list[list[str]]:
        """Tuned prompts stand in for the words of their own template, so they keep it."""
        return write_prompts(self.classes, [vlm.template]) if isinstance(vlm, SavedPrompts) else self.prompts


def plan_job(
    folder: Path,
    classes: str | None = None,
    templates: Sequence[str] = (),
    vlms: Sequence[str] = (),
    vfms: Sequence[str] = (),
) -> Job:
    """`classes` is a list with commas or a file; without it, the folder's subfolders are the classes."""
    models = choose_models(vlms, vfms)
    paths = find_images(folder)
    cure = "Name the classes with --classes, such as --classes cat,dog."
    names = subfolder_classes(folder, paths, cure) if classes is None else read_classes(classes)
    return Job(folder, paths, names, classes, write_prompts(names, templates or [DEFAULT_TEMPLATE]), *models)


def choose_models(vlms: Sequence[str], vfms: Sequence[str]) -> tuple[list[Vlm], list[TransformersModel]]:
    """Look up each name once. The defaults fill in only where no VLM is named."""
    if not vlms:
        vlms, vfms = [DEFAULT_VLM], vfms or [DEFAULT_VFM]
    return list(map(_find_vlm_or_prompts, dict.fromkeys(vlms))), list(map(find_vfm, dict.fromkeys(vfms)))


def _find_vlm_or_prompts(name: str) -> Vlm:
    if not SavedPrompts.is_meant_by(name):
        return find_vlm(name)
    saved = SavedPrompts.read(Path(name))
    saved.base_model()  # fails now if it cannot be loaded by name
    return saved
