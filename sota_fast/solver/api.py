"""`sota_fast.solve`."""

from numbers import Integral, Real
from typing import Any

import torch

from sota_fast.backends import choose
from sota_fast.backends.block import Layout
from sota_fast.errors import InputError
from sota_fast.options import DEFAULT_PRESET
from sota_fast.solver.adaptive import AdaptiveGuide
from sota_fast.solver.driver import fit
from sota_fast.solver.guide import Guide
from sota_fast.solver.inputs import Inputs
from sota_fast.solver.knowledge import Knowledge
from sota_fast.solver.mixtures import Estimator
from sota_fast.solver.neighbours import find_graph
from sota_fast.solver.presets import Preset, find_preset
from sota_fast.solver.rows import Rows, load_blocks
from sota_fast.solver.solution import Solution
from sota_fast.tensors import plain_arithmetic, widest_float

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
    iterations: int = 10,
    device: torch.device | str | None = None,
    *,
    objective: bool = False,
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
        objective: record the paper's objective in `history`, at the price of one more N x K matrix a model.

    Raises:
        InputError: an argument cannot be used.
    """
    config = find_preset(preset)
    if not isinstance(eps, Real) or not EPS_RANGE[0] <= eps <= EPS_RANGE[1]:
        raise InputError(f"eps must be between {EPS_RANGE[0]:g} and {EPS_RANGE[1]:g}, not {eps!r}; 0.01 is usual")
    if not isinstance(iterations, Integral) or iterations < 1:
        raise InputError(f"iterations must be a whole number of at least 1, not {iterations!r}")
    inputs = Inputs.of(features, logits)
    name, place = choose(backend, device, inputs.device)
    precise = config.covariance == "full"  # its inverse would magnify the rounding of 16-bit features
    dtype = inputs.dtype_on(name)
    if precise and inputs.rows < inputs.classes + max(inputs.classes, *inputs.widths):
        # The covariance is then singular but for its ridge, and log-likelihoods reach 1e7. Among classes that share an
        # image, float32 would choose at random.
        name, dtype = "reference", widest_float(place)
    layout = Layout(inputs.widths, inputs.classes, place, dtype, precise, objective or config.weighting == "overlap")
    knowledge = Knowledge.of(known_labels, class_prior, inputs.rows, layout)
    with plain_arithmetic(place):
        rows = Rows(list(load_blocks(inputs, name, layout)))
        for block in rows.blocks:
            knowledge.correct_zero_shot(block)
        adaptive = config.temperature is None
        sample = inputs.sample(SAMPLE_ROWS, place, dtype) if adaptive or config.data_variance else []
        setting = rows, knowledge, config, float(eps), name
        guide = AdaptiveGuide(*setting, find_graph(inputs, sample, rows)) if adaptive else Guide(*setting)
        result = fit(rows, guide, Estimator(rows, config, knowledge, sample), iterations, objective)
        return Solution(rows, result, guide.confidence(result.columns), name, inputs.device)
