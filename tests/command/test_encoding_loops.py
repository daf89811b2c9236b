import pytest
import torch
from torch.nn.functional import normalize

from sota_fast.encoders import encoding
from sota_fast.encoders.encoding import EncodedImages, encode_batches, encode_prompts
from sota_fast.encoders.folder import find_images
from sota_fast.encoders.precision import MixedPrecision, fastest_dtype

CPU = MixedPrecision("cpu", torch.float32)


def encode_images(*arguments, **options):
    batches = list(encode_batches(*arguments, **options))
    features = [torch.cat(parts) for parts in zip(*(batch.features for batch in batches), strict=True)]
    return EncodedImages([path for batch in batches for path in batch.paths], features)


@pytest.fixture
def decoded(monkeypatch):
    """The files that have been decoded so far."""
    paths = []

    def read_image(path, read_image=encoding.read_image):
        paths.append(path)
        return read_image(path)

    monkeypatch.setattr(encoding, "read_image", read_image)
    return paths


def test_each_image_is_decoded_once_for_all_models(colour_folder, encoder, decoded):
    paths = find_images(colour_folder)
    images = encode_images(colour_folder, paths, [encoder] * 3, CPU, batch_size=5)
    assert sorted(decoded) == [colour_folder / path for path in paths]
    assert encoder.batch_sizes == [5] * 6 + [2] * 3
    assert len(images.features) == 3
    torch.testing.assert_close(images.features[2].norm(dim=1), torch.ones(12))


def test_decoding_stays_a_few_batches_ahead_and_stops_on_an_interrupt(colour_folder, encoder, decoded):
    def interrupt(pixels):
        raise KeyboardInterrupt

    encoder.encode_images = interrupt
    with pytest.raises(KeyboardInterrupt):
        encode_images(colour_folder, find_images(colour_folder), [encoder], CPU, batch_size=2)
    assert 2 <= len(decoded) <= 6


@pytest.mark.parametrize("batch_size", [1, 2, 32])
def test_rows_stay_with_their_files_around_unreadable_ones(make_images, encoder, batch_size):
    folder = make_images({"1.png": "red", "4.png": "lime", "5.png": "blue"})
    (folder / "0.png").touch()
    (folder / "2.heic").write_bytes(b"not decoded here")
    (folder / "3.png").symlink_to("nowhere")
    images = encode_images(folder, find_images(folder), [encoder], CPU, batch_size)
    assert images.paths == ["1.png", "4.png", "5.png"]
    torch.testing.assert_close(images.features[0], torch.eye(3), atol=0.01, rtol=0)


def test_templates_count_equally_whatever_their_embeddings_length(encoder):
    text = encode_prompts(encoder, [["red red red", "green"], ["blue"]], batch_size=3)
    torch.testing.assert_close(text, normalize(torch.tensor([[1.0, 1, 0], [0, 0, 1]])), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("capabilities", "dtype"),
    [
        ({"avx512_f": True, "avx512_bf16": False}, torch.float32),
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"neon": True, "bf16": True}, torch.bfloat16),
    ],
)
def test_a_cpu_uses_bfloat16_only_if_it_is_native(colour_folder, encoder, monkeypatch, capabilities, dtype):
    products = []

    def multiply(pixels):
        products.append(pixels.flatten(1) @ torch.eye(3))
        return products[-1]

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    encoder.encode_images = multiply
    images = encode_images(colour_folder, ["red/0.png"], [encoder], MixedPrecision("cpu"), batch_size=1)
    assert products[0].dtype == dtype
    assert images.features[0].dtype == torch.float32


@pytest.mark.parametrize(("generation", "dtype"), [(6, torch.float32), (7, torch.float16), (9, torch.bfloat16)])
def test_a_gpu_uses_what_its_tensor_cores_have(monkeypatch, generation, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    assert fastest_dtype(torch.device("cuda")) == dtype
