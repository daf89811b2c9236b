import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import sota_fast as sf
from bench.workloads import Shape, Workload
from sota_fast.cli.arguments import byte_count

CLASSES = ["crane", "=dog", "crane"]


@pytest.fixture(autouse=True)
def expected(command):
    """Writes one problem in every form, and returns its solution."""
    workload = Workload(Shape(120, 3, (40,), (24,)))
    problem, text = workload.problem(), workload.texts[0]
    clip, dino = (x.half() for x in problem.features)
    named = {"features.z_clip": clip, "features.dino": dino, "text.z_clip": text, "labels": problem.labels}
    save_file(named, "set.safetensors", {"classes": json.dumps(CLASSES)})
    torch.save(named | {"classes": CLASSES}, "set.pt")
    np.save("clip.npy", np.asfortranarray(clip.numpy()))
    np.save("logits.npy", problem.logits[0].numpy())
    torch.save(dino, "dino.pt")
    save_file({"anything": text}, "text.safetensors")
    return sf.solve([clip, dino], [sf.ZeroShot(clip, text)])


@pytest.mark.parametrize(
    "features",
    [
        "set.safetensors",
        "set.pt --memory-limit 100MB",
        "clip.npy dino.pt --text text.safetensors --classes crane,=dog,crane",
        "clip.npy dino.pt --logits logits.npy --classes crane,=dog,crane",
    ],
)
def test_every_form_gives_the_solvers_labels(command, expected, features):
    run = command(f"solve {features} --top 5")
    names = ["crane", "'=dog", "crane"]
    assert [row["path"] for row in run.rows] == list(map(str, range(120)))
    assert [[row[c] for c in ("label", "label_2", "label_3")] for row in run.rows] == [
        [names[k] for k in ranked] for ranked in expected.top(3).classes.tolist()
    ]
    assert ("Accuracy" in run.out) == features.startswith("set")


def test_a_saved_model_predicts_from_the_command_and_from_python(command, expected):
    command("solve clip.npy dino.pt --text text.safetensors --save-model model")
    model, features = sf.load("model"), [np.load("clip.npy"), torch.load("dino.pt")]
    logits = [sf.ZeroShot(features[0], model.origin.texts[0].features)]
    chances, labels = expected.model.predict_proba(features, logits).max(1)
    assert torch.equal(model.predict(features, logits), labels)
    rows = command("predict model clip.npy dino.pt").rows
    assert [(row["label"], row["confidence"]) for row in rows] == [
        (str(int(k)), f"{p:.4f}") for k, p in zip(labels, chances, strict=True)
    ]
    assert "needs 2 models' features, not 1" in command("predict model clip.npy").err
    assert "needs 2 models' features, not 3" in command("predict model clip.npy dino.pt dino.pt").err
    assert "same models in the same order" in command("predict model clip.npy clip.npy").err
    assert "unknown models" in command("predict model .").err


def test_the_model_that_made_a_matrix_can_encode_the_class_names(command, loaded_models):
    np.save("colours.npy", np.eye(3)[[2, 0, 1]])
    rows = command("solve colours.npy --vlm clip-rn50 --classes red,green,blue").rows
    assert [row["label"] for row in rows] == ["blue", "red", "green"]


def test_an_interrupted_solve_resumes(command, monkeypatch):
    whole = command("solve set.safetensors").rows
    with monkeypatch.context() as patch:
        patch.setattr("sota_fast.cli.steps.write_labels", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert command("solve set.safetensors").code == 130
    run = command("solve set.safetensors")
    assert ("resumed after iteration 9" in run.out, run.rows) == (True, whole)
    assert not Path("labels.csv.checkpoint").exists()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trap.pt --logits logits.npy", "could run code"),
        ("trap.npy --logits logits.npy", "holds no plain arrays"),
        ("cut.safetensors", "cut.safetensors is damaged"),
        ("missing.npy", "there is no file"),
        ("clip.npy", "Give text features with --text"),
        ("clip.npy text.safetensors --logits logits.npy", "text.safetensors has 3 rows, and clip.npy 120"),
        ("dino.pt --text text.safetensors", "width 24 but text_features 40"),
        ("clip.npy --logits logits.npy --classes a,b", "2 class names, but"),
        ("set.safetensors --classes a,b,c", "text features of its own classes"),
        ("set.safetensors --memory-limit 1kB", "needs at least"),
        ("set.safetensors --vfm dinov2-small", "give --text, or else the --vlm"),
        ("clip.npy --vlm clip-rn50", "the names in --classes"),
        ("set.safetensors --save-model set.safetensors", "one of the inputs"),
        ("set.safetensors --save-model labels.csv", "Choose two names"),
    ],
)
def test_bad_input_gets_one_line(command, arguments, message):
    torch.save(Trap(), "trap.pt")
    np.save("trap.npy", np.array([Trap()]))
    Path("cut.safetensors").write_bytes(Path("set.safetensors").read_bytes()[:-5])
    run = command(f"solve {arguments}")
    assert (run.code, run.rows, run.err.count("\n"), Path("sprung").exists()) == (2, None, 1, False)
    assert message in run.err


def test_sizes():
    assert list(map(byte_count, ["4GB", "4 GiB", "0.5g", "4e9", "300mb"])) == [4e9, 2**32, 5e8, 4e9, 3e8]
