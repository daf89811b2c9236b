"""Running a job: encode the prompts and the images, then solve."""

from dataclasses import dataclass

import torch
from torch import Tensor

import sota_fast as sf
from sota_fast.encoders.datasets import subfolder_labels
from sota_fast.encoders.devices import choose_device
from sota_fast.encoders.encoding import encode_images, encode_prompts
from sota_fast.encoders.precision import MixedPrecision
from sota_fast.encoders.pretrained import load_vfm, load_vlm
from sota_fast.encoders.protocols import VisionLanguageEncoder
from sota_fast.errors import InputError
from sota_fast.labelling.job import Job, Vlm
from sota_fast.prompt.evaluation import PromptedEncoder
from sota_fast.prompt.files import SavedPrompts
from sota_fast.prompt.model import PromptedCLIP
from sota_fast.tensors import slices

_SCORED_ROWS = 4096  # zero-shot scores are taken in blocks, so that no [N, K] matrix is held


@dataclass(frozen=True)
class Labelling:
    paths: list[str]  # the images that could be read
    labels: list[str]
    confidence: list[float]
    backend: str
    # Fractions, known only where the subfolders are the classes.
    accuracy: float | None
    zero_shot_accuracy: float | None


def label_images(
    job: Job, *, preset: str, backend: str, device: str | None, batch_size: int, progress: bool = False
) -> Labelling:
    if batch_size < 1:
        raise InputError(f"--batch-size must be at least 1, not {batch_size}.")
    model_device = choose_device(device)
    solver_device = torch.device("cpu") if backend == "cpu" else model_device
    if backend != "auto":  # a back end that cannot run here should say so now, not after the encoding
        sf.solve([torch.eye(2)], [10 * torch.eye(2)], preset=preset, backend=backend, device=solver_device)

    paths, features, zero_shots = _encode(job, model_device, batch_size, progress)
    solution = sf.solve(features, zero_shots, preset=preset, backend=backend, device=solver_device)

    accuracy = zero_shot_accuracy = None
    if (true_classes := subfolder_labels(paths, job.classes)) is not None:
        accuracy = _accuracy(solution.labels, true_classes)
        zero_shot_accuracy = _accuracy(_zero_shot_labels(zero_shots), true_classes)
    labels = [job.classes[k] for k in solution.labels.tolist()]
    return Labelling(paths, labels, solution.confidence.tolist(), solution.backend, accuracy, zero_shot_accuracy)


def _encode(
    job: Job, device: torch.device, batch_size: int, progress: bool
) -> tuple[list[str], list[Tensor], list[sf.ZeroShot]]:
    """The readable paths, every model's features and each VLM's scores. The models are freed on return."""
    vlms = [_load_vlm(model, device, progress) for model in job.vlms]
    vfms = [load_vfm(model, device, progress) for model in job.vfms]
    texts = [
        encode_prompts(vlm, job.prompts_for(model), batch_size, progress)
        for vlm, model in zip(vlms, job.vlms, strict=True)
    ]
    images = encode_images(job.folder, job.paths, [*vlms, *vfms], MixedPrecision(device), batch_size, progress)
    zero_shots = [sf.ZeroShot(images.features[m], texts[m], vlm.logit_scale) for m, vlm in enumerate(vlms)]
    return images.paths, images.features, zero_shots


def _load_vlm(model: Vlm, device: torch.device, progress: bool) -> VisionLanguageEncoder:
    if isinstance(model, SavedPrompts):
        return PromptedEncoder(PromptedCLIP.from_pretrained(model.path, device, progress))
    return load_vlm(model, device, progress)


def _zero_shot_labels(zero_shots: list[sf.ZeroShot]) -> Tensor:
    """[N]: the class with the largest mean of the VLMs' softmax."""
    blocks = slices(0, zero_shots[0].shape[0], _SCORED_ROWS)
    return torch.cat([torch.stack([vlm[rows] for vlm in zero_shots]).softmax(2).mean(0).argmax(1) for rows in blocks])


def _accuracy(labels: Tensor, true_classes: list[int]) -> float:
    return int((labels.cpu() == torch.tensor(true_classes)).sum()) / len(true_classes)
