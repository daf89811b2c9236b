import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from torch.testing import assert_close

import sota_fast as sf
from bench.plain_prompts import plain_image, plain_text
from sota_fast.prompt.packing import pack_texts
from tests.prompt.conftest import tiny_clip, tokenizer

NAMES = [name.lower() for name in open_clip.IMAGENET_CLASSNAMES[::13]]


def texts(names):
    return [f"a photo of a {name}." for name in names]


def assert_same_with_gradients(ours, plain, prompts):
    assert_close(ours, plain)
    direction = torch.randn_like(plain)
    gradients = [torch.autograd.grad(x, prompts, direction)[0] for x in (ours, plain)]
    assert gradients[1].flatten(1).any(1).all()
    assert_close(*gradients)


@pytest.mark.parametrize(("depth", "frozen"), [(0, False), (12, True)])
def test_without_prompts_it_gives_open_clips_embeddings(clip, pixels, depth, frozen):
    model = sf.PromptedCLIP(clip, tokenizer(), depth)
    assert_close(model.encode_image(pixels, frozen), clip.encode_image(pixels))
    assert_close(model.encode_text(texts(NAMES), frozen), clip.encode_text(tokenizer()(texts(NAMES))))


@pytest.mark.parametrize("classes", [1, 3, 77])
def test_untrained_text_prompts_of_depth_one_give_clips_own_embeddings(clip, pixels, classes):
    model = sf.PromptedCLIP(clip, tokenizer(), depth=1)
    outputs = model(pixels, model.prepare(NAMES[:classes]))
    expected = clip.encode_text(tokenizer()(texts(NAMES[:classes])), normalize=True)
    assert outputs.logits.shape == (4, classes)
    assert_close(outputs.text, expected)
    assert_close(outputs.frozen_text, expected)
    assert_close(outputs.frozen_image, clip.encode_image(pixels, normalize=True))


@pytest.mark.parametrize("depth", [1, 2, 3, 12])
def test_the_shortened_passes_equal_the_full_ones_with_their_gradients(pixels, depth):
    scaled = {"ls_init_value": 0.7}
    model = sf.PromptedCLIP(tiny_clip(vision=scaled, text=scaled), tokenizer(), depth).double()
    words = texts([*NAMES, "very " * 100 + "long"])
    text, vision = model.text_prompts, model.vision_prompts
    assert_same_with_gradients(model.encode_text(words), plain_text(model.clip, tokenizer()(words), text), text)
    assert_same_with_gradients(model.encode_image(pixels), plain_image(model.clip, pixels.double(), vision), vision)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=40), st.integers(1, 6))
def test_each_end_token_sees_its_own_text_and_no_other(lengths, context):
    rows = [[1, *[0] * context, *[2 + k] * length, 99] for k, length in enumerate(lengths)]
    packed = pack_texts(torch.tensor([row + [0] * (77 - len(row)) for row in rows]), context, torch.device("cpu"))
    own = packed.tokens.shape[1]
    for row, end in zip(rows, packed.ends.tolist(), strict=True):
        group, at = divmod(end, packed.outputs)
        seen = packed.mask[group, 0, at]
        pairs = zip(
            packed.positions[group, seen[:own]].tolist(), packed.tokens[group, seen[:own]].tolist(), strict=True
        )
        assert sorted(pairs) == [(position, token) for position, token in enumerate(row) if token]
        assert seen[own:].all()


def test_only_the_prompts_learn_and_clip_is_held_once(clip):
    model = sf.PromptedCLIP(clip, tokenizer(), depth=2, template="a satellite photo of a {}, from above.").train()
    learning = {name: x.shape for name, x in model.named_parameters() if x.requires_grad}
    assert learning == {"text_prompts": (2, 5, 32), "vision_prompts": (2, 4, 48)}
    assert {x.data_ptr() for x in model.parameters() if not x.requires_grad} == {
        x.data_ptr() for x in clip.parameters()
    }
    assert not clip.training


def test_weights_in_bfloat16_keep_float32_prompts_and_take_the_same_file(clip, pixels, tmp_path):
    model = sf.PromptedCLIP(clip, tokenizer())
    model.save(tmp_path / "p")
    narrow = sf.PromptedCLIP(tiny_clip().bfloat16(), tokenizer()).load(tmp_path / "p")
    logits = narrow(pixels, narrow.prepare(NAMES[:3])).logits
    logits.sum().backward()
    assert narrow.text_prompts.grad.dtype == logits.dtype == torch.float32
    assert_close(logits, model(pixels, model.prepare(NAMES[:3])).logits, atol=0.3, rtol=0)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"vision": {"layers": (1, 1, 1, 1), "width": 8, "image_size": 32}}, "image tower is a ModifiedResNet"),
        ({"vision": {"pool_type": "avg"}}, "not the class token's"),
        ({"text": {"no_causal_mask": True}}, "not CLIP's causal transformer"),
        ({"text": {"pool_type": "last"}}, "not CLIP's causal transformer"),
        ({"vision": {"qk_norm": True}}, "blocks are not CLIP's"),
    ],
)
def test_a_model_that_cannot_be_prompted_says_why(changes, reason):
    with pytest.raises(sf.InputError, match=f"odd cannot be prompted: .*{reason}"):
        sf.PromptedCLIP(tiny_clip(**changes), tokenizer(), name="odd")


def test_texts_must_start_with_the_templates_words(clip):
    with pytest.raises(sf.InputError, match="'a drawing of a cat' does not start with 'a photo of a'"):
        sf.PromptedCLIP(clip, tokenizer()).encode_text(["a photo of a cat", "a drawing of a cat"])
    for template in "{}", "a photo", "photo{}", "very " * 80 + "{}":
        with pytest.raises(sf.InputError, match="template"):
            sf.PromptedCLIP(clip, tokenizer(), template=template)


def test_saved_prompts_bring_their_depth_and_template_and_take_new_classes(clip, pixels, tmp_path):
    model = sf.PromptedCLIP(clip, tokenizer(), depth=2, template="an image of {}", vision_tokens=3)
    model.save(tmp_path / "p")
    loaded = sf.PromptedCLIP(tiny_clip(), tokenizer()).load(tmp_path / "p")
    assert torch.equal(*(m(pixels, m.prepare(["newt", "SeaLake"])).logits for m in (model, loaded)))
    assert (tmp_path / "p").stat().st_size < 5000


@pytest.mark.parametrize("other", [{"seed": 1}, {"vision": {"width": 32}}], ids=["same shape", "other shape"])
def test_prompts_of_another_model_are_refused(clip, tmp_path, other):
    sf.PromptedCLIP(clip, tokenizer(), name="first").save(tmp_path / "p")
    with pytest.raises(sf.InputError, match="tuned for first, and the weights of second differ"):
        sf.PromptedCLIP(tiny_clip(**other), tokenizer(), name="second").load(tmp_path / "p")


@pytest.mark.parametrize(
    ("arrays", "metadata", "message"),
    [
        ({}, {"version": "2"}, "format version 2; upgrade"),
        ({}, {"format": "other"}, "is not a file of tuned prompts"),
        ({"text": np.full((4, 4, 32), np.nan, np.float32)}, {}, "not finite"),
        ({"text": np.zeros((4, 32), np.float32)}, {}, "wrong shape"),
        ({"text": np.zeros((4, 5, 32), np.float32)}, {}, "do not fit"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(clip, tmp_path, arrays, metadata, message):
    model, path = sf.PromptedCLIP(clip, tokenizer()), tmp_path / "p"
    model.save(path)
    sound = {"format": "sota-fast-prompts", "version": "1", "model": "tiny", "template": "a photo of a {}."}
    save_file(load_file(path) | arrays, path, sound | metadata)
    with pytest.raises(sf.InputError, match=message):
        model.load(path)
