import csv
import json
import shutil
import statistics
from pathlib import Path

import pytest
import torch

import sota_fast as sf
from sota_fast.prompt.experiment import plan_experiment
from sota_fast.prompt.recipe import Recipe
from sota_fast.prompt.training import Trainer
from tests.prompt.conftest import HUES

pytestmark = pytest.mark.usefixtures("data", "tiny_models")
QUICK = "tune data --shots 3 --epochs 3 --output "
LEARNING = "tune data --shots 4 --epochs 30 --learning-rate 2e-4 --loss none --output out "  # a rate for random weights


def prompts(folder):
    saved = sf.PromptedCLIP.from_pretrained(f"{folder}/prompts.safetensors")
    return torch.cat([saved.text_prompts.flatten(), saved.vision_prompts.flatten()])


def plan(data, seed=1, images=None, **recipe):
    return plan_experiment(data, "clip-vit-b32", data.parent / "out", Recipe.of(**recipe), [seed], images, []).runs[0]


def write_split(data, change=lambda split: None):
    entries = [[[f"{name}/{n}.png", 4 - k, name] for k, name in enumerate(HUES)] for n in range(8)]
    split = {"train": [e for row in entries[:4] for e in row], "val": entries[4], "test": entries[5] + entries[6]}
    change(split)
    (data.parent / "split.json").write_text(json.dumps(split))
    return data.parent / "split.json"


def test_base_to_novel_learns_the_base_classes(command):
    run = command(LEARNING)
    assert run.code == 0, run.err
    for scores in run.metrics["zero_shot"], run.metrics["tuned"]:
        base, novel, harmonic_mean = (scores[key] for key in ("base", "novel", "harmonic_mean"))
        assert harmonic_mean * (base + novel) == pytest.approx(2 * base * novel)
    assert run.metrics["zero_shot"]["base"] < 70 < 90 < run.metrics["tuned"]["base"]
    assert "12 images of 3 classes" in run.out
    assert "90/90" in run.err


def test_shots_follow_the_seed_and_are_never_tested(data):
    first, again, other = (plan(data, seed, shots=3) for seed in (1, 1, 2))
    assert first.shots == again.shots != other.shots
    assert first.shots.labels == [0] * 3 + [1] * 3 + [2] * 3
    assert not set(first.shots.paths) & set(first.tests["base"].paths)
    assert (len(first.tests["base"].paths), first.tests["novel"].classes) == (15, ["violet", "yellow"])
    assert first.tests["novel"].labels == [0] * 8 + [1] * 8


def test_the_same_seed_gives_the_same_prompts_alone_among_others_and_from_python(command):
    command(QUICK + "alone --seed 2")
    state = torch.get_rng_state()
    sf.tune("data", output="python", shots=3, epochs=3, seed=2, progress=False)
    assert torch.equal(state, torch.get_rng_state())
    run = command(QUICK + "out --seed 1 2")
    assert torch.equal(prompts("alone"), prompts("out/seed-2"))
    assert torch.equal(prompts("alone"), prompts("python"))
    assert not torch.equal(prompts("alone"), prompts("out/seed-1"))
    bases = [one["tuned"]["base"] for one in run.metrics["runs"]]
    assert run.metrics["tuned"]["base"] == pytest.approx(statistics.mean(bases))
    assert run.metrics["spread"]["tuned"]["base"] == pytest.approx(statistics.stdev(bases))


@pytest.mark.parametrize("dtype", [torch.int16, torch.float16], ids=str)  # float16 has a loss scale to carry over
def test_an_interrupted_run_resumes_to_the_same_result(command, monkeypatch, dtype):
    monkeypatch.setattr("sota_fast.encoders.precision.fastest_dtype", lambda device: dtype)
    command(QUICK + "whole")
    steps = []

    def step(*arguments, step=Trainer.step):
        steps.append(1)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", step)
    cut = command(QUICK + "out")
    assert (cut.code, cut.metrics, Path("out/prompts.safetensors").exists()) == (130, False, False)
    assert command(QUICK + "out").metrics == json.loads(Path("whole/metrics.json").read_bytes())
    assert len(steps) == 4 + 4  # the first of three epochs was kept
    assert torch.equal(prompts("out"), prompts("whole"))


def test_another_run_or_foreign_files_are_never_overwritten(command, data):
    metrics = command(QUICK + "out").metrics
    run = command(QUICK + "out --loss none")
    assert (run.code, run.metrics) == (2, metrics)
    assert "whose loss is 'joint', not 'none'" in run.err
    (data / "blue/0.png").unlink()
    assert "holds another run" in command(QUICK + "out").err
    Path("out/settings.json").unlink()
    assert "metrics.json would be overwritten" in command(QUICK + "out").err


def test_prompts_serve_other_folders_and_classify(command, data):
    for name, new in ("blue", "Sky"), ("green", "grass"):
        shutil.copytree(data / name, data.parent / "other" / new)
    run = command(LEARNING + "--setting all --test other --test data")
    assert list(run.metrics["tuned"]) == ["accuracy"]
    assert sf.evaluate_prompts("out/prompts.safetensors", "other", progress=False) == run.metrics["transfer"]["other"]
    scores = run.metrics["transfer"]["data"]
    assert scores["tuned"] > scores["zero_shot"]
    assert f"(zero-shot {scores['zero_shot']:.1f}%)" in command("classify data --vlm clip-vit-b16").out
    assert (
        f"(zero-shot {scores['tuned']:.1f}%)"
        in command("classify data --vlm out/prompts.safetensors --template x{}").out
    )
    assert len(list(csv.DictReader(Path("labels.csv").read_text().splitlines()))) == 40
    assert (
        "one of the inputs"
        in command("classify data --vlm out/prompts.safetensors --output out/prompts.safetensors").err
    )


def test_a_class_with_fewer_images_than_shots_trains_on_what_can_be_read(command, data):
    for n in range(2, 8):
        (data / f"blue/{n}.png").write_bytes(b"damaged")
    run = command("tune data --shots 3 --epochs 1 --output out")
    assert run.code == 0
    assert "8 images of 3 classes" in run.out
    assert "'blue' trains on 2 images for 3 shots" in run.err
    assert "skipped blue/2.png" in run.err


def test_fewer_images_than_a_batch_still_train(command):
    assert len(command("tune data --shots 1 --epochs 2 --output out").metrics["runs"][0]["losses"]) == 2


def test_a_run_that_diverges_writes_no_prompts(command):
    run = command(QUICK + "out --learning-rate 1e30")
    assert (run.code, Path("out/prompts.safetensors").exists()) == (2, False)
    assert "Lower the learning rate" in run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("one", "only one subfolder"),
        ("three", "two classes in each half"),
        ("data/blue", "in no subfolder"),
        ("missing", "does not exist"),
        ("data/blue/0.png", "is not JSON"),
        ("data", "leave no test image"),
        ("data --shots 0", "shots must be a whole number"),
        ("data --shots 2 --seed -1", "seeds must be whole numbers"),
        ("data --shots 2 --learning-rate nan", "learning_rate must be a positive number"),
        ("data --shots 2 --template {}", "needs words"),
        ("data --shots 2 --vlm clip", "unknown model"),
        ("data --shots 2 --test missing", "does not exist"),
        ("data --shots 2 --device gpu", "--device"),
        ("data --shots 2 --output data/blue/0.png", "is a file"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(command, data, tiny_models, arguments, message):
    for folder, count in ("one", 1), ("three", 3):
        for name in list(HUES)[:count]:
            shutil.copytree(data / name, data.parent / folder / name)
    run = command(f"tune --output out {arguments}")
    assert (run.code, tiny_models, Path("out").exists(), run.err.count("\n")) == (2, [], False, 1)
    assert message in run.err


def test_a_split_file_orders_classes_by_label_and_keeps_its_test_set(data):
    run = plan(write_split(data), shots=2)
    assert (run.shots.folder, run.shots.classes) == (data, ["yellow", "violet", "orange_red"])
    assert all(path[-5] in "0123" for path in run.shots.paths)
    assert run.tests["novel"].paths == ["blue/5.png", "green/5.png", "blue/6.png", "green/6.png"]
    assert run.tests["novel"].labels == [1, 0, 1, 0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_split_file_from_windows_gives_the_same_run(data, encoding):
    path = write_split(data)
    clean = plan(path, shots=2)
    path.write_text(path.read_text().replace("/", "\\\\"), encoding)
    assert plan(path, images=data, shots=2) == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda split: split.pop("test"), "no 'test' list"),
        (lambda split: split["train"].append(["blue/7.png", 4]), "entry 21 of 'train'"),
        (lambda split: split["train"].append(["blue/7.png", 4, "navy"]), "both 'blue' and 'navy'"),
        (lambda split: split["test"].append(["blue/9.png", 4, "blue"]), "lists blue/9.png, which is not in"),
        (lambda split: split.update(train=split["train"][:4]), "'yellow' has no readable training image"),
        (lambda split: split.update(train=split["train"][:1], test=split["test"][:1]), "only one class"),
    ],
)
def test_a_faulty_split_file_is_explained(data, change, message):
    with pytest.raises(sf.InputError, match=message):
        plan(write_split(data, change))
