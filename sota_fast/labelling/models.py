"""The models that a command names: pretrained ones, the user's own, and CLIP with tuned prompts."""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from sota_fast.encoders.catalog import (
    DEFAULT_DOMAIN,
    DOMAINS,
    SHORT_NAMES,
    OwnModel,
    Pretrained,
    find_model,
    local_files,
)
from sota_fast.encoders.store import StoredModel
from sota_fast.errors import InputError
from sota_fast.prompt.files import SavedPrompts

Source = Pretrained | SavedPrompts


def named_models(vlms: Sequence[str], vfms: Sequence[str]) -> list[StoredModel]:
    named = [(name, True) for name in vlms] + [(name, False) for name in vfms]
    return [_describe(_find(name, is_vlm), is_vlm) for name, is_vlm in named]


def choose_models(named: Sequence[StoredModel], stored: Sequence[StoredModel], domain: str | None) -> list[StoredModel]:
    """Each model once, the VLMs first. Where no VLM is named, those of a store fill in, or else the domain's."""
    models = list(named)
    if not any(model.is_vlm for model in named):
        usual = DOMAINS[domain or DEFAULT_DOMAIN]
        others = list(map(_as_it_is_now, stored)) or named_models([usual.vlm], [usual.vfm])
        models = [model for model in others if model.is_vlm] + (models or [m for m in others if not m.is_vlm])
    firsts: dict[str, StoredModel] = {}
    for model in models:
        firsts.setdefault(model.key, model)
    return list(firsts.values())


def source_of(model: StoredModel, named: Sequence[StoredModel]) -> Source:
    """What the name stands for, if that is still what made the features.

    A store or a saved model can come from anyone, so a name in one never runs code.
    """
    if _describe(source := _find(model.name, model.is_vlm), model.is_vlm) != model:
        raise InputError(f"{model.name} has changed since the features were made. Encode the images again.")
    if isinstance(source, OwnModel) and model not in named:
        option = "--vlm" if model.is_vlm else "--vfm"
        raise InputError(
            f"the model {model.name} is code, which runs only if you name it. If you trust it, give it to {option}."
        )
    return source


def files_of(model: StoredModel) -> list[Path]:
    source = _find(model.name, model.is_vlm)
    return [source.path] if isinstance(source, SavedPrompts) else local_files(source)


def _as_it_is_now(model: StoredModel) -> StoredModel:
    with suppress(InputError):  # its features may be all that is needed
        return _describe(_find(model.name, model.is_vlm), model.is_vlm)
    return model


def _find(name: str, is_vlm: bool) -> Source:
    if not (is_vlm and SavedPrompts.is_meant_by(name)):
        return find_model(name, "--vlm" if is_vlm else "--vfm")
    saved = SavedPrompts.read(Path(name))
    saved.base_model()  # fails now if it cannot be loaded by name
    return saved


def _describe(source: Source, is_vlm: bool) -> StoredModel:
    if isinstance(source, SavedPrompts):
        name, title = os.path.abspath(source.path), source.model
        content = source.model.encode() + source.text.tobytes() + source.vision.tobytes()
    elif source.name in SHORT_NAMES:
        return StoredModel(source.name, is_vlm, source.name)
    else:
        name = title = source.name
        content = b"".join(_digest(file, file.stat().st_ctime_ns) for file in local_files(source))
        if content:  # the same files anywhere else are the same model
            title = getattr(source, "function", None) or getattr(source, "architecture", "folder")
        content += os.fsencode(title)
    key = f"{title[-60:]}-{hashlib.sha256(content).hexdigest()[:16]}"
    return StoredModel(name, is_vlm, re.sub(r"[^\w.-]", "-", key))


@cache
def _digest(file: Path, changed: int) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()
