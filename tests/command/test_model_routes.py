"""Every way to name a model. The small real ones are downloaded; the others are tiny and random."""

import json
import os
import shutil

import numpy as np
import open_clip
import pytest
import torch
import transformers
from huggingface_hub import errors, hf_hub_download
from PIL import Image
from torch.nn.functional import normalize

from sota_fast.encoders import networks, pretrained
from sota_fast.encoders.catalog import find_model
from sota_fast.errors import InputError
from tests.prompt.conftest import tiny_clip, tokenizer

CPU = torch.device("cpu")
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (10, 30, 3), np.uint8)).resize((300, 100))
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
OWN = """
from tests.command.conftest import ColourEncoder
open("ran", "a").write("x")
def colours(device):
    return ColourEncoder()
def nothing(device):
    return None
def broken(device):
    import a_package_that_is_missing
"""


@torch.no_grad()
def embed(name, option="--vfm"):
    load = pretrained.load_vlm if option == "--vlm" else pretrained.load_vfm
    encoder = load(find_model(str(name), option), CPU)
    image = encoder.encode_images(encoder.preprocess(IMAGE)[None])
    return (image, encoder.encode_texts(["a", "a b b"]), encoder.logit_scale) if option == "--vlm" else image


def copy_from_the_hub(repository, names, folder):
    for name in names:
        (folder / name).symlink_to(hf_hub_download(repository, name))
    return folder


def test_clip_is_the_same_by_every_route(tmp_path):
    repository, weights = "timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors"
    folder = copy_from_the_hub(repository, ["open_clip_config.json", weights], tmp_path)
    expected = embed("clip-vit-b32", "--vlm")
    assert expected[2] == pytest.approx(100)
    for name in repository, folder, "ViT-B-32:openai", f"ViT-B-32-quickgelu:{folder / weights}":
        torch.testing.assert_close(embed(name, "--vlm"), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("repository", "files", "width"),
    [("timm/resnet18.a1_in1k", [], 512), ("facebook/dinov2-small", ["preprocessor_config.json"], 384)],
)
def test_a_model_is_the_same_by_name_from_its_folder_and_offline(repository, files, width, tmp_path, monkeypatch):
    expected = embed(repository)
    assert expected.shape == (1, width)
    assert torch.equal(
        embed(copy_from_the_hub(repository, ["config.json", "model.safetensors", *files], tmp_path)), expected
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert torch.equal(embed(repository), expected)
    with pytest.raises(InputError, match="Give it to --vfm"):
        embed(repository, "--vlm")
    with pytest.raises(OSError, match="HF_HOME"):
        embed("nobody/never-fetched")


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """As a training run leaves it, of a tiny architecture that stands in for ViT-B-32."""
    vision, text = {"image_size": 16, "patch_size": 8, "layers": 1, "width": 64}, {"layers": 1, "width": 8, "heads": 2}
    monkeypatch.setitem(
        open_clip.factory._MODEL_CONFIGS, "ViT-B-32", {"embed_dim": 8, "vision_cfg": vision, "text_cfg": text}
    )
    clip = open_clip.CLIP(8, vision, text).eval()
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in clip.state_dict().items()}}, tmp_path / "run.pt"
    )
    with torch.no_grad():
        return tmp_path / "run.pt", clip.encode_image(open_clip.image_transform(16, is_train=False)(IMAGE)[None])


@torch.no_grad()
@pytest.mark.parametrize("text", [{}, {"no_causal_mask": True}, {"pool_type": "last"}])
def test_texts_without_their_padding_give_open_clips_features(text):
    clip, texts = tiny_clip(text=text), ["a", "a photo of a sea lake.", "what! a cat!"]
    for some in texts, [*texts, "long " * 100]:
        found = networks.OpenClipEncoder(clip, None, tokenizer()).encode_texts(some)
        torch.testing.assert_close(normalize(found), clip.encode_text(tokenizer()(some), normalize=True))


def test_a_bare_checkpoint_on_disk_or_on_the_hub(checkpoint, monkeypatch):
    path, expected = checkpoint
    assert torch.equal(embed(f"ViT-B-32:{path}", "--vlm")[0], expected)
    monkeypatch.setattr(
        networks, "hf_hub_download", lambda *place: {("Zilun/GeoRSCLIP", "ckpt/RS5M_ViT-B-32.pt"): str(path)}[place]
    )
    assert torch.equal(embed("georsclip", "--vlm")[0], expected)


def test_a_bare_checkpoint_gets_its_architectures_preprocessing(checkpoint, monkeypatch):
    tags = open_clip.pretrained._PRETRAINED
    monkeypatch.setitem(tags, "ViT-B-32", tags["ViT-B-16-SigLIP"])
    encoder = pretrained.load_vlm(find_model(f"ViT-B-32:{checkpoint[0]}"), CPU)
    image = Image.new("RGB", (300, 100))
    image.paste("white", (0, 0, 90, 100))  # a crop of the centre would lose it
    assert encoder.preprocess(image)[0, 0, [0, -1]].tolist() == [1, -1]


def test_new_weights_under_an_old_name_are_encoded_again(checkpoint, classify, colour_folder):
    path = checkpoint[0]
    assert "12 encoded" in classify(colour_folder, "--vlm", "ViT-B-32:run.pt").out
    shutil.copy(path, "copy.pt")
    assert "0 encoded" in classify(colour_folder, "--vlm", "ViT-B-32:copy.pt").out
    torch.save({name: 2 * x for name, x in torch.load(path)["state_dict"].items()}, path)
    assert "12 encoded" in classify(colour_folder, "--vlm", "ViT-B-32:run.pt").out
    assert "one of the inputs" in classify(colour_folder, "--vlm", "ViT-B-32:run.pt", "--output", "run.pt").err


def test_a_checkpoint_that_holds_code_is_refused(checkpoint, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Trap()}, checkpoint[0])
    with pytest.raises(OSError, match="could run code"):
        embed(f"ViT-B-32:{checkpoint[0]}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "message"), [("ViT-Q:openai", "no architecture"), ("ViT-B-32:opnai", "openai, laion")]
)
def test_a_wrong_architecture_or_tag(name, message):
    with pytest.raises(InputError, match=message):
        embed(name)


@torch.no_grad()
def test_a_transformers_clip_gives_its_own_logits(tmp_path):
    words = ["a</w>", "b</w>", "<|startoftext|>", "<|endoftext|>"]
    vocabulary = transformers.CLIPTokenizer({word: n for n, word in enumerate(words)}, [])
    text = TINY | {"vocab_size": 4, "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 3}
    clip = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=TINY, projection_dim=8)
    ).half()
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(), vocabulary)
    for part in clip, processor:
        part.save_pretrained(tmp_path)
    image, texts, scale = embed(tmp_path, "--vlm")
    expected = clip.float().eval()(**processor(text=["a", "a b b"], images=IMAGE, padding=True, return_tensors="pt"))
    torch.testing.assert_close(scale * torch.cosine_similarity(image, texts), expected.logits_per_image[0])


@torch.no_grad()
def test_weights_that_a_checkpoint_lacks_are_never_random(tmp_path):
    classifier = transformers.ViTForImageClassification(transformers.ViTConfig(**TINY)).eval()
    processor = transformers.ViTImageProcessor()
    for part in classifier, processor:
        part.save_pretrained(tmp_path)
    expected = classifier.vit(**processor(IMAGE, return_tensors="pt")).last_hidden_state[:, 0]
    torch.testing.assert_close(embed(tmp_path), expected)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"num_hidden_layers": 2}))
    with pytest.raises(InputError, match=r"lacks \d+ of its model"):
        embed(tmp_path)


@pytest.mark.parametrize(
    ("name", "error", "advice"),
    [
        ("dinov3-large", errors.HfHubHTTPError, "ask for access at https://huggingface.co/facebook/dinov3"),
        ("maker/secret", errors.GatedRepoError, "ask for access at https://huggingface.co/maker/secret"),
        ("maker/typo", errors.RepositoryNotFoundError, "neither a folder nor on huggingface.co"),
    ],
)
def test_a_gated_or_missing_model_says_how_to_get_it(name, error, advice, monkeypatch):
    def refuse(*_):
        raise error.__new__(error)

    monkeypatch.setattr(pretrained, "hf_hub_download", refuse)
    with pytest.raises(OSError, match=advice):
        embed(name)


def test_a_folder_without_a_model(tmp_path):
    with pytest.raises(InputError, match=r"has no config\.json"):
        embed(tmp_path)


def test_an_encoder_of_the_users_own_runs_only_where_it_is_named(command, colour_folder, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    assert "100.0%" in command("classify images --vlm own.py:colours --store store --save-model model").out
    os.remove("ran")
    for line in "solve store", "predict model images", "embed images --output other --vlm own.py:colours --vfm gone":
        assert command(line).code == 2
    assert "runs only if you name it" in command("solve store").err
    assert not os.path.exists("ran")
    assert command("predict model images --vlm own.py:colours").code == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [("gone", "has no function gone"), ("nothing", "must return an object"), ("broken", "a_package_that_is_missing")],
)
def test_an_encoder_that_does_not_work(classify, colour_folder, tmp_path, function, message):
    (tmp_path / "own.py").write_text(OWN)
    run = classify(colour_folder, "--vlm", f"own.py:{function}", "--quiet")
    assert (run.rows, run.err.count("\n")) == (None, 1)
    assert message in run.err
