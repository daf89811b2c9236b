import json

import pytest
import torch
from safetensors.torch import save_file

import sota_fast as sf
from sota_fast.solver.heap import PeakMemory


@pytest.fixture
def tensors(tmp_path):
    generator = torch.Generator().manual_seed(0)
    content = {"labels": torch.arange(200) % 4}
    for name, width in ("a", 16), ("b", 24), ("c", 8):
        means = torch.randn(4, width, generator=generator)
        content[f"features.{name}"] = means[content["labels"]] + 2 * torch.randn(200, width, generator=generator)
        if name != "c":
            content[f"text.{name}"] = means + torch.randn(4, width, generator=generator)
    save_file(content, tmp_path / "set.safetensors")
    return content


def test_the_figures_are_those_of_the_python_calls(command, tensors, tmp_path):
    run = command("evaluate set.safetensors --subsets --output scores.json --quiet")
    result = json.loads((tmp_path / "scores.json").read_bytes())["sets"]["set.safetensors"]
    methods, truth = {row["method"]: row for row in result["methods"]}, tensors["labels"]

    def inputs(rows, names="abc"):
        zero_shots = [sf.ZeroShot(tensors[f"features.{n}"][rows], tensors[f"text.{n}"]) for n in names if n != "c"]
        return [tensors[f"features.{n}"][rows] for n in names], zero_shots

    def percent(labels, rows=slice(None)):
        return pytest.approx(100 * (labels == truth[rows]).double().mean().item())

    chances = torch.stack([y[:] for y in inputs(slice(None))[1]]).softmax(2)
    fitted, held = (x.sort().values for x in torch.randperm(200, generator=torch.Generator().manual_seed(0)).split(140))
    expected = {
        "zero-shot a": chances[0],
        "zero-shot b": chances[1],
        "mean ensemble": chances.mean(0),
        "max ensemble": chances.amax(0),
    }
    for name, scores in expected.items():
        assert methods[name]["transductive"] == percent(scores.argmax(1))
        assert methods[name]["inductive"] == percent(scores.argmax(1)[held], held)
    for preset in "adaptive", "released", "paper":
        assert methods[preset]["transductive"] == percent(sf.solve(*inputs(slice(None)), preset).labels)
        assert methods[preset]["inductive"] == percent(
            sf.solve(*inputs(fitted), preset).model.predict(*inputs(held)), held
        )
        assert f"| {methods[preset]['transductive']:.1f} " in run.out
    assert ["".join(row["models"]) for row in result["subsets"]] == ["a", "b", "ab", "ac", "bc", "abc"]
    assert result["subsets"][4]["released"] == percent(sf.solve(*inputs(slice(None), "bc"), "released").labels)


def test_a_folder_its_store_and_a_split_file(command, colour_folder, loaded_models, tmp_path):
    entries = [[f"{name}/{n}.png", k, name] for k, name in enumerate(["red", "green", "blue"]) for n in range(4)]
    entries[1][1:] = 1, "green"  # the file's word counts, not the folder's
    (tmp_path / "split.json").write_text(json.dumps({"train": entries[::2], "test": entries[1::2]}))
    command("embed images --output store")
    run = command("evaluate images store split.json --preset adaptive --output scores.json")
    sets = json.loads((tmp_path / "scores.json").read_bytes())["sets"].values()
    assert [(s["images"], round(s["methods"][0]["transductive"])) for s in sets] == [(12, 100), (12, 100), (6, 83)]
    assert "| zero-shot clip-vit-b16 | 94.4 " in run.out.partition("The mean of 3 sets")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [("images --classes cat,dog", "true classes are missing"), ("images gone", "gone does not exist")],
)
def test_bad_input_is_refused_before_any_model_loads(command, colour_folder, loaded_models, line, message):
    run = command(f"evaluate {line}")
    assert (run.code, loaded_models) == (2, [])
    assert message in run.err


def test_the_peak_counts_memory_that_was_freed_again():
    with PeakMemory(torch.device("cpu")) as peak:
        torch.ones(25_000_000).cumsum_(0)
    if peak.bytes is None:
        pytest.skip("this system does not tell")
    assert 90e6 < peak.bytes < 130e6
