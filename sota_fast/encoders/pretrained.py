"""Loading a model with the library that it belongs to, and saying what to do if that fails."""

import json
import os
import pickle
import runpy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download

from sota_fast.encoders import networks
from sota_fast.encoders.catalog import (
    SHORT_NAMES,
    OpenClipModel,
    OwnModel,
    Pretrained,
    Repository,
    access_advice,
    local_files,
)
from sota_fast.encoders.protocols import ImageEncoder, VisionLanguageEncoder
from sota_fast.errors import InputError


def load_vlm(model: Pretrained, device: torch.device, progress: bool = False) -> VisionLanguageEncoder:
    encoder: Any = _load(model, device, progress)
    if not (hasattr(encoder, "encode_texts") and hasattr(encoder, "logit_scale")):
        raise InputError(
            f"{model.name} does not encode texts: it has no encode_texts and logit_scale. Give it to --vfm."
        )
    return encoder


def load_vfm(model: Pretrained, device: torch.device, progress: bool = False) -> ImageEncoder:
    return _load(model, device, progress)


def _load(model: Pretrained, device: torch.device, progress: bool) -> ImageEncoder:
    with _quiet(progress), _advising(model):
        if isinstance(model, OwnModel):
            return _own_encoder(model, device)
        encoder = networks.from_architecture(model) if isinstance(model, OpenClipModel) else _from_repository(model)
    encoder.network.to(device).eval()
    return encoder


def _own_encoder(model: OwnModel, device: torch.device) -> ImageEncoder:
    if not callable(function := runpy.run_path(str(model.file)).get(model.function)):
        raise InputError(f"{model.file} has no function {model.function}.")
    encoder = function(device)
    if not (hasattr(encoder, "preprocess") and hasattr(encoder, "encode_images")):
        raise InputError(f"{model.name} must return an object with preprocess and encode_images; see docs/models.md.")
    return encoder


def _from_repository(model: Repository) -> networks.PlainEncoder:
    """Each library leaves a configuration of its own kind."""
    location = model.location

    def fetch(name: str) -> Path:
        return Path(location, name) if os.path.isabs(location) else Path(hf_hub_download(location, name))

    is_open_clip = False
    if model.name not in SHORT_NAMES:
        with suppress(hub_errors.HfHubHTTPError, hub_errors.EntryNotFoundError):  # the next request tells the cause
            is_open_clip = fetch("open_clip_config.json").is_file()
    if is_open_clip:
        return networks.from_open_clip(location)
    if not (config := fetch("config.json")).is_file():
        raise InputError(f"{location} has no config.json or open_clip_config.json. Give the folder that holds one.")
    is_timm = "architecture" in json.loads(config.read_bytes())
    return networks.from_timm(location) if is_timm else networks.from_transformers(location)


@contextmanager
def _quiet(progress: bool) -> Iterator[None]:
    """Hide the libraries' progress bars unless they are wanted, and their list of a checkpoint's unused weights."""
    log = transformers.logging
    hide_bars, verbosity = not progress and log.is_progress_bar_enabled(), log.get_verbosity()
    if hide_bars:
        log.disable_progress_bar()  # the Hub's download bars too
    log.set_verbosity_error()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if hide_bars:
            log.enable_progress_bar()


@contextmanager
def _advising(model: Pretrained) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the libraries wrap network, disk and file errors in types of their own
        root: BaseException = error
        while root.__cause__:  # the Hub's client words a refusal as a lost connection
            root = root.__cause__
        cause = " ".join(str(root).split())[:300]
        raise OSError(f"cannot load the model {model.name}. {_advice(model, error)} The cause: {cause}") from error


def _advice(model: Pretrained, error: BaseException) -> str:
    chain = [error]
    while inner := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(inner)

    def caused_by(kind: type) -> bool:
        return any(isinstance(link, kind) for link in chain)

    if isinstance(model, OwnModel):
        return f"Its code raised {type(error).__name__}."
    if caused_by(pickle.UnpicklingError):
        return "Its weights are damaged, or hold more than tensors, which could run code. Save the tensors alone."
    if local_files(model):
        return "Check that its files are whole, and that they belong to this architecture."
    if (entry := SHORT_NAMES.get(model.name)) and entry.advice:
        return entry.advice
    if isinstance(model, Repository) and caused_by(hub_errors.GatedRepoError):
        return access_advice(model.location)
    if caused_by(hub_errors.RepositoryNotFoundError):
        return "It is neither a folder nor on huggingface.co. Check the name; if it is private, run `hf auth login`."
    return (
        "Its first use downloads it from huggingface.co: check the name, the connection and the free disk space, "
        "or copy a Hugging Face cache that holds it and point HF_HOME at the copy."
    )
