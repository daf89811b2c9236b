"""`sota_fast.solve`."""

import os
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

from sota_fast import __version__
from sota_fast.backends import choose, load
from sota_fast.backends.block import Layout
from sota_fast.errors import InputError
from sota_fast.options import DEFAULT_PRESET
from sota_fast.solver.adaptive import AdaptiveGuide
from sota_fast.solver.checkpoints import Checkpoints
from sota_fast.solver.driver import fit
from sota_fast.solver.guide import Guide, Setting
from sota_fast.solver.inputs import Inputs
from sota_fast.solver.knowledge import Knowledge
from sota_fast.solver.memory import Demand, plan_memory
from sota_fast.solver.mixtures import Estimator
from sota_fast.solver.neighbours import find_graph
from sota_fast.solver.presets import Preset, find_preset
from sota_fast.solver.rows import Rows
from sota_fast.solver.solution import Solution
from sota_fast.solver.sums import Sums
from sota_fast.solver.survey import take_survey
from sota_fast.team import Team
from sota_fast.tensors import plain_arithmetic, widest_float
from sota_fast.transport import checks

ITERATIONS = 10
# Below it, float32's rounding of score / eps would decide the plan; above it, the plan is uniform.
EPS_RANGE = (1e-5, 1e5)
SAMPLE_ROWS = 512  # from which the features' variances and main directions are estimated


def solve(
    features: Any,
    logits: Any,
    preset: str | Preset = DEFAULT_PRESET,
    class_prior: Any = None,
    known_labels: Any = None,
    backend: str = "auto",
    eps: float = 0.01,
    iterations: int = ITERATIONS,
    device: torch.device | str | None = None,
    memory_limit: float | None = None,
    group: Any = None,
    *,
    objective: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    on_iteration: Callable[[int], None] | None = None,
) -> Solution:
    """Label N images with K classes by fusing several models' views of them.

    Args:
        features: one [N, D] matrix for each model, vision-language models included. Rows may have any length.
        logits: one [N, K] matrix or `ZeroShot` for each vision-language model; 100 x cosine for CLIP.
        preset: "adaptive", which finds out how even the classes are; "released", the method as its authors run it;
            or "paper", as they print it. The last two take all classes to be about equally present.
        class_prior: "uniform", or each class's proportion or count [K]. The plan's columns then meet them.
        known_labels: [N], with -1 for unknown. Those images keep their class, and pull similar ones along.
        backend: "auto", "reference", "cpu" or "triton".
        eps: the weight of the plan's entropy.
        iterations: of the MM loop.
        device: where to compute, by default where the inputs lie. Results lie where the inputs do.
        memory_limit: bytes that the solve may take on that device, beside the inputs; by default 60% of what is free.
        group: a torch.distributed process group. Every rank calls with its own rows, and gets their part of the result.
        objective: record the paper's objective in `history`, at the price of one more N x K matrix a model.
        checkpoint: a folder for the state after each iteration. The same call again goes on from there.
        on_iteration: called with the number of finished iterations.

    Raises:
        InputError: an argument cannot be used, or the job cannot fit in `memory_limit`.
    """
    team = Team(group)
    with team.agreeing():
        config, iterations = find_preset(preset), checks.count(iterations, "iterations")
        if not isinstance(eps, Real) or not EPS_RANGE[0] <= eps <= EPS_RANGE[1]:
            raise InputError(f"eps must be between {EPS_RANGE[0]:g} and {EPS_RANGE[1]:g}, not {eps!r}; 0.01 is usual")
        inputs = Inputs.of(features, logits, may_be_empty=team.size > 1)
        name, place = choose(backend, device, inputs.device)
    dtype, eps, adaptive = inputs.dtype_on(name), float(eps), config.temperature is None
    job = {"widths": inputs.widths, "classes": inputs.classes, "logits": len(inputs.logits), "type": dtype}
    job |= {
        "preset": config,
        "eps": eps,
        "iterations": iterations,
        "objective": objective,
        "checkpoint": checkpoint is not None,
    }
    shards = _agree_on(job, inputs.rows, team)

    precise = config.covariance == "full"  # its inverse would magnify the rounding of 16-bit features
    if precise and sum(shards) < inputs.classes + max(inputs.classes, *inputs.widths):
        # The covariance is then singular but for its ridge, and log-likelihoods reach 1e7. Among classes that share an
        # image, float32 would choose at random.
        name, dtype = "reference", widest_float(place)
    layout = Layout(inputs.widths, inputs.classes, place, dtype, precise, objective or config.weighting == "overlap")
    with plain_arithmetic(place):
        rows = Rows(layout, load(name).block_type, team, shards)
        knowledge = Knowledge.of(known_labels, class_prior, rows)
        with team.agreeing():
            needs = rows.block_type, len(inputs.logits), rows.local, rows.count, eps, adaptive, class_prior is not None
            plan = plan_memory(Demand(layout, *needs), memory_limit)
        checkpoints = None
        if checkpoint is not None:
            known = [x for x in (knowledge.rows, knowledge.classes, knowledge.targets) if x is not None]
            checkpoints = Checkpoints(checkpoint, rows, inputs, repr((__version__, job, shards, name)), known)

        survey = take_survey(inputs, rows, plan, knowledge, with_zero_shot=adaptive)
        sums = Sums(inputs, rows, knowledge, plan.block_rows)
        sample = sums.sample(SAMPLE_ROWS) if adaptive or config.data_variance else []
        setting = Setting(
            rows, survey, knowledge, config, eps, name if plan.has_spare_copies and team.size == 1 else None
        )
        guide = AdaptiveGuide(setting, find_graph(inputs, sample, rows)) if adaptive else Guide(setting)
        rows.heap.trim()
        estimator = Estimator(sums, survey, config, sample)
        result = fit(rows, guide, estimator, iterations, objective, checkpoints, on_iteration)
        return Solution(rows, result, guide.confidence(result.columns), name, inputs.device)


def _agree_on(job: dict[str, object], rows: int, team: Team) -> list[int]:
    """Each rank's number of rows, if all were given the same job."""
    jobs, shards = zip(*team.share((job, rows)), strict=True)
    for rank, other in enumerate(jobs[1:], 1):
        for name, value in jobs[0].items():
            if other[name] != value:
                raise InputError(f"the ranks differ in {name}: rank 0 has {value}, and rank {rank} has {other[name]}")
    if not any(shards):
        raise InputError("no rank has any rows; pass at least one image")
    return list(shards)
