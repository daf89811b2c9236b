"""What each process of test_ranks.py runs: `python -m tests.scale.ranks FOLDER JOB SHARE...`."""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch

import sota_fast as sf
from sota_fast.solver import neighbours
from sota_fast.team import torchrun_team
from tests.support import make_problem

IMAGES = 2300  # more than one group of the neighbour search
PRIOR = [3, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1]
CASES = {
    "adaptive": {},
    "released": {"preset": "released"},
    "paper": {"preset": "paper", "objective": True, "iterations": 3},
    "known": {"known_labels": True},
    "prior": {"preset": "released", "class_prior": PRIOR, "known_labels": True, "iterations": 3},
    "tight": {"preset": "released", "memory_limit": 6e5, "iterations": 3},
    "regions": {"region_rows": 300},
    "reference": {"backend": "reference", "iterations": 3},
}
assert IMAGES > neighbours.GROUP_ROWS


def solve(rows=slice(None), known_labels=False, region_rows=neighbours.REGION_ROWS, **options):
    problem = make_problem(IMAGES, len(PRIOR), (48,), (70,))
    known = problem.labels.where(torch.arange(IMAGES) % 97 == 0, -1)[rows] if known_labels else None
    problem = problem.rows(rows)
    with mock.patch.object(neighbours, "REGION_ROWS", region_rows):
        solution = sf.solve(problem.features, problem.logits, known_labels=known, **options)
    return {"labels": solution.labels, "confidence": solution.confidence, "top": solution.top(2).classes} | {
        "means": solution.model.means[1],
        "rounds": [step.rounds for step in solution.history],
    }


def traffic(rows, preset, group):
    """The bytes of all tensors that the second iteration gave to collectives, and its Sinkhorn rounds."""
    sizes, marks = [], []

    def counting(collective):
        return lambda tensor, *arguments, **options: (
            sizes.append(tensor.nbytes) or collective(tensor, *arguments, **options)
        )

    names = "all_reduce", "broadcast", "all_to_all_single"
    with mock.patch.multiple(torch.distributed, **{name: counting(getattr(torch.distributed, name)) for name in names}):
        result = solve(rows, preset=preset, group=group, iterations=2, on_iteration=lambda _: marks.append(sum(sizes)))
    return marks[1] - marks[0], result["rounds"][1]


def refusal(call):
    try:
        call()
    except sf.InputError as error:
        return str(error)


def main(folder, job, *shares):
    with torchrun_team(torch.device("cpu")) as team:
        first, last = sum(map(int, shares[: team.rank])), team.rank == team.size - 1
        rows, ran = slice(first, first + int(shares[team.rank])), []

        def count(done):
            ran.append(done)
            if job == "die" and last and done == 4:
                os.kill(os.getpid(), signal.SIGKILL)

        if job == "cases":
            results = {name: solve(rows, group=team.group, **options) for name, options in CASES.items()}
            results["traffic"] = {preset: traffic(rows, preset, team.group) for preset in ("released", "adaptive")}
            x = torch.eye(3).fill_(torch.nan) if last else torch.eye(3)
            results["nan"] = refusal(lambda: sf.solve([x], [5 * torch.eye(3)], group=team.group))
            results["eps"] = refusal(lambda: solve(rows, eps=0.02 if last else 0.01, group=team.group))
        else:
            results = solve(rows, group=team.group, checkpoint=folder, on_iteration=count) | {"ran": ran}
        torch.save(results, Path(folder, f"{team.rank}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
