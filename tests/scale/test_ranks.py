"""Several processes on loopback, over gloo."""

import csv
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sota_fast.cli import main
from tests.scale.ranks import CASES, IMAGES, solve
from tests.support import close

ROOT = Path(__file__).parents[2]


def run_ranks(count, *arguments):
    """Each one's exit code and standard error. No launcher stands by to end them if one hangs."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    ranks = [
        subprocess.Popen(
            command, cwd=ROOT, env=os.environ | shared | {"RANK": str(r)}, stderr=subprocess.PIPE, text=True
        )
        for r in range(count)
    ]
    try:
        errors = [rank.communicate(timeout=240)[1] for rank in ranks]
        return [rank.returncode for rank in ranks], errors
    finally:
        for rank in ranks:
            rank.kill()


def run_job(folder, job, *shares):
    codes, errors = run_ranks(len(shares), "-m", "tests.scale.ranks", folder, job, *shares)
    assert not any(codes), errors
    return [torch.load(folder / f"{rank}.pt") for rank in range(len(shares))]


def assert_same(parts, whole, name=""):
    joined = {key: torch.cat([part[key] for part in parts]) for key in ("labels", "confidence", "top")}
    assert (joined["labels"] == whole["labels"]).double().mean() >= 0.999, name
    assert (joined["top"] == whole["top"]).double().mean() >= 0.995, name
    assert (joined["confidence"] - whole["confidence"]).abs().mean() < 1e-3, name
    for part in parts:
        close(part["means"], whole["means"], atol=1e-3)
        assert part["rounds"] == whole["rounds"], name


@pytest.mark.parametrize("shares", [(IMAGES - 5, 5), (0, 900, IMAGES - 900)], ids=["2 ranks", "3 ranks, one empty"])
def test_ranks_give_the_answer_of_one_process(tmp_path, shares):
    ranks = run_job(tmp_path, "cases", *shares)
    for name, options in CASES.items():
        assert [len(rank[name]["labels"]) for rank in ranks] == list(shares)
        assert_same([rank[name] for rank in ranks], solve(**options | {"memory_limit": None}), name)
    for preset, (sent, rounds) in ranks[0]["traffic"].items():  # the formula of docs/scale.md
        classes, models, width = 12, 2, 128
        own = 4 * len(shares) * classes if preset == "released" else 4 * IMAGES + 4 * classes + 8
        assert sent == 4 * classes * (models * width + 1) + 4 * rounds * (classes + 1) + 4 * (models + 1) + 8 + own
    assert all("features[0]: row 0 holds NaN" in rank["nan"] for rank in ranks)
    assert f"on rank {len(shares) - 1}" in ranks[0]["nan"]
    assert all("the ranks differ in eps" in rank["eps"] for rank in ranks)


def test_a_killed_rank_ends_the_others_and_a_new_start_resumes(tmp_path):
    shares = 1000, IMAGES - 1000
    codes, errors = run_ranks(2, "-m", "tests.scale.ranks", tmp_path, "die", *shares)
    assert codes == [1, -9]
    assert "RuntimeError" in errors[0]
    max(tmp_path.glob("solve-*-1-0.safetensors")).unlink()  # as if it had died just before it saved iteration 4
    ranks = run_job(tmp_path, "resume", *shares)
    assert ranks[0]["ran"] == ranks[1]["ran"] == list(range(4, 11))
    assert_same(ranks, solve())


def test_torchrun_classifies_as_one_process_does(colour_folder, loaded_models, tmp_path):
    (colour_folder / "red/damaged.png").touch()
    script = tmp_path / "with_colour_encoder.py"
    script.write_text(
        "import sys, sota_fast.cli, sota_fast.labelling.encoding, tests.command.conftest as fakes\n"
        "sota_fast.labelling.encoding._load = lambda *_: fakes.ColourEncoder()\n"
        "sys.exit(sota_fast.cli.main())\n"
    )
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    common = ["classify", str(colour_folder), "--device", "cpu", "--top", "2", "--output"]
    command = [sys.executable, *launcher.split(), script, *common, tmp_path / "two.csv", "--store", tmp_path / "store"]
    run = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=240
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("12 encoded, 0 already in the store, 1 skipped") == 1
    assert main([*common, str(tmp_path / "one.csv")]) == 0
    one, two = (list(csv.reader((tmp_path / name).read_text().splitlines())) for name in ("one.csv", "two.csv"))
    assert [row[:2] for row in one] == [row[:2] for row in two]
    assert not list(tmp_path.glob("*.checkpoint"))
