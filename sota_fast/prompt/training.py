"""The training loop. Every random draw follows from the seed and the epoch, so a checkpoint holds no random state."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from tqdm import tqdm

from sota_fast.encoders.datasets import LabelledImages
from sota_fast.encoders.images import read_image
from sota_fast.encoders.precision import MixedPrecision
from sota_fast.errors import InputError
from sota_fast.files import Format
from sota_fast.prompt.model import Classes, Outputs, PromptedCLIP
from sota_fast.prompt.recipe import MOMENTUM, WEIGHT_DECAY, Recipe
from sota_fast.transport.losses import JointOTLoss, SeparateOTLoss

CHECKPOINT = Format("sota-fast-checkpoint", "1", "a checkpoint of prompt tuning")
MOST_WORKERS = 8  # processes that decode images for a GPU; a CPU's cores are busy with the model

Draw = tuple[int, int]  # an image's number, and the seed of its crop and flip


def drift(loss: str, outputs: Outputs, labels: Tensor) -> Tensor:
    """How far the prompted features lie from the frozen ones."""
    _, image, frozen_image, text, frozen_text = outputs
    assert frozen_image is not None
    if loss == "joint":
        return JointOTLoss()(image, frozen_image, text, frozen_text, labels)
    if loss == "separate":
        return SeparateOTLoss()(image, frozen_image, text, frozen_text)
    return torch.cat([image - frozen_image, (text - frozen_text)[labels]], 1).square().sum(1).mean() / 2


class Trainer:
    def __init__(self, model: PromptedCLIP, names: Sequence[str], recipe: Recipe, precision: MixedPrecision) -> None:
        self.model, self.recipe, self.precision = model, recipe, precision
        self.prompts = {"text": model.text_prompts, "vision": model.vision_prompts}
        self.optimiser = torch.optim.SGD(self.prompts.values(), recipe.rate(0), MOMENTUM, weight_decay=WEIGHT_DECAY)
        self.scaler = torch.amp.GradScaler(precision.device.type, enabled=precision.dtype == torch.float16)
        self.losses: list[float] = []  # the mean of each finished epoch
        with precision():
            self.classes: Classes = model.prepare(names)

    def step(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """One update. Returns the loss, without waiting for the device."""
        regularised = self.recipe.loss != "none"
        with self.precision():
            outputs = self.model(pixels, self.classes, with_frozen=regularised)
        loss = cross_entropy(outputs.logits, labels)
        if regularised:
            loss = loss + self.recipe.loss_weight * drift(self.recipe.loss, outputs, labels)
        self.optimiser.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return loss.detach()

    def train(self, shots: LabelledImages, seed: int, checkpoint: Path, progress: bool) -> None:
        """Run the epochs that `checkpoint` does not hold yet, and write it after each."""
        if checkpoint.exists():
            self._resume(checkpoint)
        device, size = self.precision.device, min(self.recipe.batch_size, len(shots.paths))
        steps, epochs = len(shots.paths) // size, range(len(self.losses), self.recipe.epochs)
        loader = DataLoader(
            _Augmented(shots, self.model.clip.visual.image_size, self.model.transform),
            batch_sampler=(batch for epoch in epochs for batch in _batches(len(shots.paths), size, seed, epoch)),
            num_workers=min(torch.get_num_threads(), MOST_WORKERS) if device.type == "cuda" else 0,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the caller's
        )
        batches, counts = iter(loader), {"total": steps * epochs.stop, "initial": steps * epochs.start}
        with tqdm(desc=f"Seed {seed}", unit="step", disable=not progress, **counts) as bar:
            for epoch in epochs:
                self.optimiser.param_groups[0]["lr"] = self.recipe.rate(epoch)
                total = torch.zeros((), device=device)
                for _ in range(steps):
                    total += self.step(*(x.to(device, non_blocking=True) for x in next(batches)))
                    bar.update()
                if not all(x.isfinite().all() for x in (total, *self.prompts.values())):
                    raise InputError(f"the loss stopped being finite in epoch {epoch + 1}. Lower the learning rate.")
                self.losses.append(float(total) / steps)
                self._save(checkpoint)
                bar.set_postfix(epoch=epoch + 1, loss=self.losses[-1])

    def _save(self, path: Path) -> None:
        tensors: dict[str, Tensor] = {"losses": torch.tensor(self.losses, dtype=torch.float64)}
        for name, prompts in self.prompts.items():
            momentum = self.optimiser.state[prompts].get("momentum_buffer", torch.zeros_like(prompts))
            tensors |= {name: prompts, f"{name}.momentum": momentum}
        if state := self.scaler.state_dict():
            tensors["loss_scale"] = torch.tensor([state["scale"], state["_growth_tracker"]], dtype=torch.float64)
        CHECKPOINT.write(path, {name: x.detach().cpu().numpy() for name, x in tensors.items()})

    @torch.no_grad()
    def _resume(self, path: Path) -> None:
        with CHECKPOINT.reading(path) as (arrays, _):
            self.losses = arrays["losses"].tolist()
            for name, prompts in self.prompts.items():
                values, momentum = (
                    torch.from_numpy(arrays[key].reshape(prompts.shape)) for key in (name, f"{name}.momentum")
                )
                prompts.copy_(values)
                self.optimiser.state[prompts]["momentum_buffer"] = momentum.to(prompts.device)
            if "loss_scale" in arrays:
                scale, steady = arrays["loss_scale"].tolist()
                self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale, "_growth_tracker": int(steady)})


def _batches(images: int, size: int, seed: int, epoch: int) -> Iterator[list[Draw]]:
    """An epoch in random order, without its last short batch."""
    chance = random.Random(f"{seed} {epoch}")
    draws = [(image, chance.getrandbits(32)) for image in chance.sample(range(images), images)]
    return (draws[first : first + size] for first in range(0, images - size + 1, size))


class _Augmented(Dataset[tuple[Tensor, int]]):
    """A random crop of 8% to 100% of the image, flipped half of the time."""

    def __init__(self, shots: LabelledImages, size: tuple[int, int], preprocess: Any) -> None:
        crop = transforms.RandomResizedCrop(size, (0.08, 1.0), interpolation=transforms.InterpolationMode.BICUBIC)
        self.shots, self.transform = shots, transforms.Compose([crop, transforms.RandomHorizontalFlip(), preprocess])

    def __getitem__(self, draw: Draw) -> tuple[Tensor, int]:
        number, seed = draw
        path = self.shots.folder / self.shots.paths[number]
        try:
            image = read_image(path)
        except InputError as error:
            raise InputError(f"{path} can no longer be read: {error}") from error
        with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
            torch.default_generator.manual_seed(seed)
            return self.transform(image), self.shots.labels[number]
