"""One training step of Prompt-OT at batch 4, beside the plain way. The weights are random, which costs the same."""

from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch

open_clip = pytest.importorskip("open_clip")
pytest.importorskip("ot")

import sota_fast as sf  # noqa: E402
from bench.plain_prompts import PlainTrainer  # noqa: E402
from sota_fast.prompt.recipe import Recipe  # noqa: E402
from sota_fast.prompt.training import Trainer  # noqa: E402

pytestmark = pytest.mark.gpu
BATCH = 4
FIRST_LOSSES = {}  # by problem: whoever runs later must agree with it


@cache
def network(architecture, device):
    torch.manual_seed(0)
    return open_clip.create_model(architecture, device=device), open_clip.get_tokenizer(architecture)


def plain_precision(precision):
    """Plain PyTorch has autocast, but no int16."""
    if precision.dtype == torch.int16:
        pytest.skip("plain PyTorch has no mixed precision on this processor")
    return (
        nullcontext
        if precision.dtype == torch.float32
        else partial(torch.autocast, precision.device.type, precision.dtype)
    )


@pytest.mark.parametrize("who", ["plain", "ours"])
@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("classes", [5, 100])
@pytest.mark.parametrize("architecture", ["ViT-B-32-quickgelu", "ViT-B-16-quickgelu"], ids=["b32", "b16"])
def test_training_step(benchmark, time_call, device, architecture, classes, precision, who):
    chance = torch.Generator().manual_seed(0)
    model = sf.PromptedCLIP(*network(architecture, device), generator=chance)
    names = [name.lower() for name in open_clip.IMAGENET_CLASSNAMES[:: 1000 // classes]]
    pixels = torch.randn(BATCH, 3, 224, 224, generator=chance).to(device)
    labels = torch.randint(classes, (BATCH,), generator=chance).to(device)
    arithmetic = sf.MixedPrecision(device, torch.float32 if precision == "float32" else None)
    if who == "ours":
        trainer = Trainer(model, names, Recipe.of(), arithmetic)
    else:
        trainer = PlainTrainer(model, names, plain_precision(arithmetic))

    def check(loss):
        expected = FIRST_LOSSES.setdefault((architecture, classes), float(loss))
        assert float(loss) == pytest.approx(expected, rel=1e-4 if precision == "float32" else 2e-2)

    benchmark.group = f"step-{architecture}-{classes}"
    time_call(partial(trainer.step, pixels, labels), check)
