import json

import pytest

import sota_fast as sf


def write_run(folder, data, scores):
    folder.mkdir(parents=True)
    runs = [{"seed": seed, "tuned": {"harmonic_mean": score}} for seed, score in enumerate(scores, 1)]
    content = {"tuned": runs[0]["tuned"], "runs": runs, "settings": {"version": 1, "data_digest": data}}
    (folder / "metrics.json").write_text(json.dumps(content))


def test_several_data_sets_are_paired_by_their_means(tmp_path, command):
    for n in range(7):  # the first method loses on one seed, but wins on every mean
        write_run(tmp_path / "a" / str(n), f"set {n}", [69, 73 + n])
        write_run(tmp_path / "b" / str(6 - n), f"set {n}", [70, 70])
    assert sf.compare(tmp_path / "a", tmp_path / "b").p_value == pytest.approx(2 / 2**7)
    assert "7, by data set" in command("compare a b").out


def test_one_data_set_is_paired_by_seed(tmp_path, command):
    write_run(tmp_path / "a", "set", [71, 72, 73])
    write_run(tmp_path / "b", "set", [70, 70, 70])
    assert "p = 0.25, two-sided; fewer than 6 pairs" in command("compare a b").out


def test_it_reads_what_tune_writes(command, data):
    command("tune data --shots 1 --epochs 1 --seed 1 2 --output out")
    assert "p = 1," in command("compare out out/metrics.json").out


def test_runs_that_do_not_pair_up_are_refused(tmp_path, command):
    write_run(tmp_path / "all" / "a", "set", [71, 72, 73])
    write_run(tmp_path / "all" / "b", "set", [70, 70])
    assert "all/b has no run with the images, the setting and the seed 3" in command("compare all/a all/b").err
    assert "both hold seed 1" in command("compare all all").err
    assert "holds no metrics.json" in command("compare none all").err
