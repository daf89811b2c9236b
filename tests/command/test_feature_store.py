import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from sota_fast.encoders.store import INDEX_FILE
from sota_fast.files import Format
from tests.support import full_disk

pytestmark = pytest.mark.usefixtures("loaded_models", "colour_folder")
EMBED = "embed images --vlm clip-vit-b32 --batch-size 2"


def labels(run):
    assert run.code == 0, run.err
    return {row["path"]: row["label"] for row in run.rows}


def test_embed_then_solve_is_classify(command):
    assert "12 encoded" in command("embed images").out
    solved = command("solve features")
    assert "100.0% (zero-shot 100.0%)" in solved.out
    assert solved.rows == command("classify images --no-store").rows
    assert not list(Path().glob("*.checkpoint"))


def test_other_class_names_encode_no_image_and_load_no_vision_only_model(command, encoder, loaded_models):
    command("classify images")
    encoder.batch_sizes.clear()
    loaded_models.clear()
    assert set(labels(command("classify images --classes red_thing,green_thing,blue_thing")).values()) == {
        "red_thing",
        "green_thing",
        "blue_thing",
    }
    assert (encoder.batch_sizes, loaded_models) == ([], ["clip-vit-b16"])


def test_only_new_content_is_encoded(command):
    command(EMBED)
    Path("images/red/0.png").rename("images/red/moved.png")
    shutil.copy("images/blue/0.png", "images/blue/copy.png")
    Path("images/green/0.png").unlink()
    for colour in "red", "blue":  # the second keeps the first's size and modification time
        Image.new("RGB", (8, 8), colour).save("images/red/edited.bmp")
        os.utime("images/red/edited.bmp", ns=(0, 0))
        assert "1 encoded, 12 already in the store" in command("embed images").out
        found = labels(command("solve features"))
        assert found["red/edited.bmp"] == colour
    assert (found["red/moved.png"], found["blue/copy.png"], "green/0.png" in found) == ("red", "blue", False)


def test_a_model_can_be_added_and_chosen(command, loaded_models):
    command(EMBED)
    command("embed images --vfm dinov2-base")
    assert loaded_models == ["clip-vit-b32", "dinov2-base"]
    assert "clip-vit-b32\n" in command("classify images --store features --vlm clip-vit-b32").out
    assert "clip-vit-b32, dinov2-base\n" in command("solve features").out
    assert "holds no features of clip-rn50" in command("solve features --vlm clip-rn50").err


def test_a_store_follows_a_moved_folder_but_is_not_taken_over(command):
    command(EMBED)
    shutil.copytree("images", "other")
    assert "Give other a store of its own" in command("embed other").err
    shutil.rmtree("images")
    assert len(labels(command("solve features"))) == 12
    assert "0 encoded" in command("embed other").out


def test_a_kill_leaves_an_unfinished_store_that_resumes(command):
    script = (
        "import os, sys, sota_fast.cli, sota_fast.labelling.encoding as encoding, tests.command.conftest as fakes\n"
        "import sota_fast.encoders.embedding as embedding\n"
        "class Dying(fakes.ColourEncoder):\n"
        "    def encode_images(self, pixels):\n"
        "        return os.kill(os.getpid(), 9) if len(self.batch_sizes) == 4 else super().encode_images(pixels)\n"
        "encoding._load, embedding.SHARD_SECONDS, embedding.SHARD_SHARE = lambda *_: Dying(), 0, 0\n"
        "sota_fast.cli.main()"
    )
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    killed = subprocess.run(
        [sys.executable, "-c", script, *EMBED.split(), "--quiet"], env=os.environ | root, timeout=120
    )
    assert killed.returncode == -signal.SIGKILL
    assert "not a finished feature store" in command("solve features").err
    assert "4 encoded, 8 already" in command(EMBED).out
    assert all(path.startswith(label) for path, label in labels(command("solve features")).items())


def test_ctrl_c_keeps_what_was_encoded(command, encoder, monkeypatch):
    def interrupt(pixels, encode=encoder.encode_images):
        if len(encoder.batch_sizes) == 3:
            raise KeyboardInterrupt
        return encode(pixels)

    with monkeypatch.context() as patch:
        patch.setattr(encoder, "encode_images", interrupt)
        assert command(EMBED).code == 130
    assert "6 encoded, 6 already" in command(EMBED).out


@pytest.mark.parametrize("room", [50, 450])  # too little for a shard, and for the index or the model
def test_a_full_disk_damages_nothing(command, room):
    command(EMBED)
    earlier = command("solve features --save-model model").rows
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    Image.new("RGB", (8, 8), "red").save("images/red/new.png")
    with full_disk(room):
        runs = command(EMBED), command("solve features --save-model model --no-checkpoint")
    assert [run.code for run in runs] == [1, 1]
    assert all(path.read_bytes() == content for path, content in files.items())
    assert not list(Path().rglob(".*"))
    assert command("solve features").rows == earlier


def test_a_damaged_shard_is_named_and_made_again(command):
    command(EMBED)
    (shard,) = Path("features/clip-vit-b32").iterdir()
    shard.write_bytes(shard.read_bytes()[:-1])
    run = command("solve features")
    assert (run.code, shard.name in run.err, "lacks the features of 12 images" in run.err) == (2, True, True)
    assert "12 encoded" in command(EMBED).out


def test_a_newer_store_is_left_alone(command):
    Path("features").mkdir()
    Format("sota-fast-store", "2", "").write(Path("features", INDEX_FILE), {})
    assert "format version 2; upgrade" in command(EMBED).err


def test_a_saved_model_labels_new_images_and_stores(command, make_images, encoder):
    command("classify images --save-model model.safetensors")
    make_images({"new/a.png": "blue", "new/b.png": "red"})
    encoder.texts.clear()
    assert labels(command("predict model.safetensors images/new")) == {"a.png": "blue", "b.png": "red"}
    command("embed images/new")
    run = command("predict model.safetensors features --top 2")
    assert labels(run) == {"a.png": "blue", "b.png": "red"}
    assert all(row["label_2"] != row["label"] and float(row["confidence"]) > 0.5 for row in run.rows)
    assert encoder.texts == []
    assert "one of the inputs" in command("solve features --save-model features/index.safetensors").err
