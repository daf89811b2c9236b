import copy
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import sota_fast as sf
from bench.plain_prompts import PlainTrainer
from sota_fast.prompt.model import Outputs
from sota_fast.prompt.recipe import LOSSES, Recipe
from sota_fast.prompt.training import Trainer, _batches, drift
from tests.prompt.conftest import tokenizer

NAMES, LABELS = ["cat", "dog", "sea lake"], torch.tensor([0, 1, 2, 1])


@pytest.fixture
def model(clip):
    return sf.PromptedCLIP(clip, tokenizer(), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("dtype", "loss"), [*((torch.int16, loss) for loss in LOSSES), (torch.bfloat16, "joint"), (torch.float16, "joint")]
)
def test_twenty_mixed_precision_steps(model, pixels, dtype, loss):
    before = copy.deepcopy(model.clip.state_dict())
    trainer = Trainer(model, NAMES, Recipe.of(loss=loss, learning_rate=0.02), sf.MixedPrecision("cpu", dtype))
    losses = [float(trainer.step(pixels, LABELS)) for _ in range(20)]
    assert losses[-1] < 0.9 * losses[0]
    assert all(x.dtype == torch.float32 and x.isfinite().all() for x in (model.text_prompts, model.vision_prompts))
    assert_close(model.clip.state_dict(), before, atol=0, rtol=0)


def test_steps_equal_the_plain_ones_with_pot(model, pixels):
    plain = PlainTrainer(model, NAMES, nullcontext)
    ours = Trainer(model, NAMES, Recipe.of(), sf.MixedPrecision("cpu", torch.float32))
    for _ in range(3):
        assert_close(ours.step(pixels, LABELS), plain.step(pixels, LABELS), rtol=1e-4, atol=0)
    assert_close([model.text_prompts, model.vision_prompts], plain.prompts)


@pytest.mark.parametrize(("loss", "expected"), [("pointwise", 1.5), ("joint", 0.5), ("separate", 0.25)])
def test_the_losses_where_two_images_swap_and_one_text_moves(loss, expected):
    frozen = torch.eye(2)
    outputs = Outputs(None, frozen.flip(0), frozen, torch.tensor([[0.0, 0], [0, 1]]), frozen)
    assert float(drift(loss, outputs, torch.tensor([0, 0]))) == pytest.approx(expected)


def test_the_papers_schedule():
    recipe = Recipe.of()
    assert (recipe.epochs, recipe.depth, Recipe.of("all").epochs, Recipe.of("all").depth) == (30, 12, 2, 3)
    assert [recipe.rate(epoch) for epoch in (0, 1, 21)] == pytest.approx([1e-4, 0.005, 0.0025])


def test_an_epoch_takes_each_image_once_and_drops_the_short_batch():
    first, second = ([draw for batch in _batches(11, 4, 1, epoch) for draw in batch] for epoch in (0, 1))
    assert len({image for image, _ in first}) == len(first) == 8
    assert not set(first) & set(second)
