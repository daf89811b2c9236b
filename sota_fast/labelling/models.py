"""The models that a command names: pretrained ones, and CLIP with tuned prompts."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from sota_fast.encoders.catalog import DEFAULT_VFM, DEFAULT_VLM, OpenClipModel, TransformersModel, find_vfm, find_vlm
from sota_fast.encoders.store import StoredModel
from sota_fast.errors import InputError
from sota_fast.prompt.files import SavedPrompts

Source = OpenClipModel | TransformersModel | SavedPrompts


def choose_models(vlms: Sequence[str], vfms: Sequence[str], stored: Sequence[StoredModel] = ()) -> list[StoredModel]:
    """Each name once, the VLMs first. Where no VLM is named, those of a store fill in, or else the defaults."""
    if not vlms:
        vfms = vfms or ([model.name for model in stored if not model.is_vlm] if stored else [DEFAULT_VFM])
        vlms = [model.name for model in stored if model.is_vlm] or [DEFAULT_VLM]
    named = [(name, True) for name in vlms] + [(name, False) for name in vfms]
    return list(dict.fromkeys(_describe(_find(name, is_vlm), is_vlm) for name, is_vlm in named))


def source_of(model: StoredModel) -> Source:
    """What the name stands for, if that is still what made the features."""
    if _describe(source := _find(model.name, model.is_vlm), model.is_vlm) != model:
        raise InputError(f"{model.name} has changed since the features were made. Encode the images again.")
    return source


def _find(name: str, is_vlm: bool) -> Source:
    if not is_vlm:
        return find_vfm(name)
    if not SavedPrompts.is_meant_by(name):
        return find_vlm(name)
    saved = SavedPrompts.read(Path(name))
    saved.base_model()  # fails now if it cannot be loaded by name
    return saved


def _describe(source: Source, is_vlm: bool) -> StoredModel:
    if not isinstance(source, SavedPrompts):
        return StoredModel(source.name, is_vlm, source.name)
    content = hashlib.sha256(source.model.encode() + source.text.tobytes() + source.vision.tobytes()).hexdigest()[:16]
    return StoredModel(os.path.abspath(source.path), is_vlm, re.sub(r"[^\w.-]", "-", f"{source.model}-{content}"))
