import subprocess
import sys

import pytest
from PIL import Image

import sota_fast
from sota_fast.cli import main

pytestmark = pytest.mark.usefixtures("loaded_models")


def labels(run):
    assert run.code == 0, run.err
    return {row["path"]: row["label"] for row in run.rows}


def test_subfolders_are_the_classes(classify, colour_folder):
    run = classify(colour_folder, "--backend", "reference")
    assert list(labels(run).items()) == [(f"{c}/{n}.png", c) for c in ("blue", "green", "red") for n in range(4)]
    assert all(0.5 < float(row["confidence"]) <= 1 for row in run.rows)
    assert "100.0% (zero-shot 100.0%)" in run.out
    assert "on the reference back end" in run.out
    assert "12/12" in run.err


def test_the_accuracy_stands_beside_zero_shots(classify, make_images):
    """One of the greens is slightly more red than green, but lies with its class."""
    reds = {f"red/{n}.png": f"rgb(250, {5 * n}, 20)" for n in range(4)}
    greens = {f"green/{n}.png": f"rgb({red}, 200, 20)" for n, red in enumerate((150, 160, 170, 203))}
    run = classify(make_images(reds | greens), "--classes", "Red,Green", "--preset", "released")
    assert "100.0% (zero-shot 87.5%)" in run.out


def test_other_subfolders_give_no_accuracy(classify, make_images):
    run = classify(make_images({"2024/a.png": "red", "blue/b.png": "blue"}), "--classes", "blue,red")
    assert labels(run) == {"2024/a.png": "red", "blue/b.png": "blue"}
    assert "Accuracy" not in run.out


def test_prompts_say_words_and_the_output_keeps_the_folders_names(classify, make_images, encoder):
    run = classify(make_images({"SeaLake/a.png": "blue", "golden_retriever/b.png": "gold"}), "--template", "a {}")
    assert encoder.texts == ["a sea lake", "a golden retriever"]
    assert set(labels(run).values()) <= {"SeaLake", "golden_retriever"}


def test_a_jpeg_cut_in_half_is_named_and_the_rest_are_labelled(classify, make_images):
    folder = make_images({"a.jpg": "red", "b.jpg": "red", "c.jpg": "lime", "d.jpg": "blue"})
    Image.effect_noise((128, 128), 50).save(folder / "b.jpg")
    whole = (folder / "b.jpg").read_bytes()
    (folder / "b.jpg").write_bytes(whole[: len(whole) // 2])
    run = classify(folder, "--classes", "red,green,blue", "--quiet")
    assert labels(run) == {"a.jpg": "red", "c.jpg": "green", "d.jpg": "blue"}
    assert run.out == ""
    assert run.err.startswith("sota-fast: warning: skipped b.jpg: ")
    assert run.err.count("\n") == 1


def test_no_readable_image_is_an_error(classify, tmp_path):
    (tmp_path / "a.jpg").touch()
    run = classify(tmp_path, "--classes", "red,blue")
    assert (run.code, run.rows) == (2, None)
    assert "none of the images" in run.err


def test_a_repeated_class_is_named_and_draws_no_extra_share(classify, colour_folder):
    run = classify(colour_folder, "--classes", "red,green,blue,red")
    assert "'red' repeats" in run.err
    assert all(path.startswith(label) for path, label in labels(run).items())


@pytest.mark.parametrize("classes", ["blue", "red,green,blue"])
def test_one_image(classify, make_images, classes):
    assert labels(classify(make_images({"a.png": "blue"}), "--classes", classes)) == {"a.png": "blue"}


@pytest.mark.parametrize(
    ("options", "models"),
    [
        ("", "clip-vit-b16 dinov2-small"),
        ("--vfm dinov2-base", "clip-vit-b16 dinov2-base"),
        ("--vlm clip-rn50", "clip-rn50"),
        ("--domain pathology", "plip dinov2-small"),
        ("--domain remote-sensing --vfm timm/resnet18.a1_in1k", "georsclip timm/resnet18.a1_in1k"),
        (
            "--vfm dinov2-large --vlm clip-rn50 --vlm clip-vit-b32 --vlm clip-rn50",
            "clip-rn50 clip-vit-b32 dinov2-large",
        ),
    ],
)
def test_which_models_run(classify, colour_folder, loaded_models, options, models):
    assert classify(colour_folder, *options.split()).code == 0
    assert loaded_models == models.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing does not exist"),
        ("empty", "empty holds no images"),
        ("classes.txt", "classes.txt is not a folder"),
        ("images/red", "Name the classes with --classes"),
        (".", "only one subfolder"),
        ("images --classes ,", "no class names"),
        ("images --template photo", "'photo' has no {}"),
        ("images --vlm clip", "unknown model 'clip'. --vlm takes clip-vit-b16, clip-vit-b32"),
        ("images --vlm dinov2-small", "dinov2-small goes with --vfm"),
        ("images --vlm conch", "ask for access at https://huggingface.co/MahmoodLab/conch"),
        ("images --vlm skyclip50", "then give ViT-B-32:FILE"),
        ("images --vlm classes.txt", "an architecture: ViT-B-32:classes.txt"),
        ("images --vlm ViT-B-32:gone.pt", "there is no file gone.pt"),
        ("images --vfm gone.py:load", "there is no file gone.py"),
        ("images --report labels.csv", "--report and --output are both"),
        ("images --report images/red/0.png", "one of the inputs"),
        ("images --labels gone.csv", "cannot read gone.csv"),
        ("images --batch-size 0", "--batch-size must be at least 1"),
        ("images --device gpu", "--device"),
        ("images --device cuda:99", "--device"),
        ("images --output missing/labels.csv", "cannot write missing/labels.csv"),
        ("images --output empty", "is a folder"),
        ("images --output images/red/0.png", "one of the inputs"),
        ("images --classes classes.txt --output classes.txt", "one of the inputs"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(classify, colour_folder, loaded_models, arguments, message):
    (colour_folder.parent / "empty").mkdir()
    (colour_folder.parent / "classes.txt").write_text("red\nblue\n")
    run = classify(*arguments.split())
    assert (run.code, run.rows, loaded_models) == (2, None, [])
    assert run.err.startswith("sota-fast: error: ")
    assert run.err.count("\n") == 1
    assert message in run.err


def test_a_back_end_that_cannot_run_is_refused_before_any_model_loads(
    classify, colour_folder, loaded_models, monkeypatch
):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    run = classify(colour_folder, "--backend", "triton", "--device", "cpu")
    assert (run.code, loaded_models) == (2, [])
    assert "triton" in run.err.lower()


@pytest.mark.parametrize(
    ("failure", "code", "message"),
    [
        (KeyboardInterrupt, 130, "interrupted"),
        (MemoryError, 1, "out of memory"),
        (KeyError("x"), 1, "KeyError: 'x'. Set SOTA_FAST_DEBUG=1 to see where."),
    ],
)
def test_a_run_cut_short_keeps_the_earlier_output(classify, colour_folder, encoder, failure, code, message):
    def fail(pixels):
        raise failure

    earlier = classify(colour_folder).rows
    encoder.encode_images = fail
    run = classify(colour_folder, "--quiet", "--no-store")
    assert (run.code, run.err, run.rows) == (code, f"sota-fast: error: {message}\n", earlier)


def test_a_domain_brings_its_prompts_unless_a_template_is_given(classify, colour_folder, encoder):
    classify(colour_folder, "--domain", "remote-sensing", "--vlm", "clip-rn50")
    assert len(encoder.texts) == 12
    assert "an aerial photograph of red." in encoder.texts
    classify(colour_folder, "--domain", "remote-sensing", "--template", "just {}")
    assert encoder.texts[12:] == ["just blue", "just green", "just red"]


def test_a_class_with_prompts_of_its_own_takes_no_template(classify, make_images, encoder, tmp_path):
    (tmp_path / "c.csv").write_text("class,prompt\nSky,deep blue {}\nred,\nSky,a blue day\n")
    run = classify(make_images({"a.png": "blue", "b.png": "red"}), "--classes", "c.csv")
    assert encoder.texts == ["deep blue sky", "a blue day", "a photo of a red."]
    assert labels(run) == {"a.png": "Sky", "b.png": "red"}


@pytest.mark.parametrize(("shares", "reds"), [(("90%", "10%"), 9), (("0,5", "0,5"), 5)])
def test_proportions_are_met(classify, make_images, tmp_path, shares, reds):
    (tmp_path / "c.csv").write_text("class;proportion\nred;{}\nblue;{}\n".format(*shares))
    folder = make_images({f"{n}.png": f"rgb(200, 0, {20 * n})" for n in range(10)})
    assert list(labels(classify(folder, "--classes", "c.csv")).values()) == ["red"] * reds + ["blue"] * (10 - reds)


def test_a_name_cannot_steer_the_terminal(classify, colour_folder):
    (colour_folder / "red" / "\x1b[2J.png").touch()
    assert "skipped red/\\x1b[2J.png" in classify(colour_folder, "--quiet").err


def test_the_list_of_models(command):
    run = command("models")
    for part in "| georsclip ", "dinov3-large: It is gated", "ARCHITECTURE:FILE", "| pathology ":
        assert part in run.out


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"sota-fast {sota_fast.__version__}\n"


@pytest.mark.parametrize(("argument", "code"), [("--help", 0), ("no-such-folder", 2)])
def test_help_and_quick_checks_do_not_wait_for_torch(argument, code):
    command = [sys.executable, "-X", "importtime", "-m", "sota_fast", "classify", argument]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == code
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "sota_fast.cli" in imported
    assert "torch" not in imported
