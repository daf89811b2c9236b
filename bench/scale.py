"""Time and peak memory of one solve on mapped float16 features of widths 512 + 1,024 + 1,024. Linux only.

    python -m bench.scale FOLDER IMAGES CLASSES PRESET [--memory-limit 4GB] [--iterations 10]

The features are generated into FOLDER once, by a process of their own, and take 5 kB an image.
"""

import argparse
import json
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np
import torch

import sota_fast as sf
from bench.workloads import Shape, Workload
from sota_fast.cli.arguments import byte_count
from sota_fast.solver.heap import PeakMemory

WIDTHS = 512, 1024, 1024


def generate(folder: Path, images: int, classes: int) -> None:
    workload = Workload(Shape(images, classes, WIDTHS[:1], WIDTHS[1:]))
    folder.mkdir(parents=True, exist_ok=True)
    files = [
        np.lib.format.open_memmap(folder / f"{v}.npy", "w+", np.float16, (images, w)) for v, w in enumerate(WIDTHS)
    ]
    labels, first = [], 0
    for features, truth in workload.chunks():
        for file, x in zip(files, features, strict=True):
            file[first : first + len(x)] = x.numpy()
        labels.append(truth)
        first += len(truth)
    np.save(folder / "text.npy", workload.texts[0].numpy())
    np.save(folder / "labels.npy", torch.cat(labels).numpy())


def product_seconds(features: list[np.ndarray], classes: int) -> float:
    """One E-step's products through `torch.matmul` in float32, scaled up from 2,048 rows."""
    pairs = [(torch.tensor(x[:2048]).float(), torch.randn(classes, x.shape[1])) for x in features]
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for x, slopes in pairs:
            torch.mm(x, slopes.T)
        times.append(time.perf_counter() - start)
    return min(times) * len(features[0]) / len(pairs[0][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in ("folder", Path), ("images", int), ("classes", int), ("preset", str):
        parser.add_argument(name, type=kind)
    parser.add_argument("--memory-limit", type=byte_count, default="4GB")
    parser.add_argument("--iterations", type=int, default=10)
    arguments = parser.parse_args()
    folder = arguments.folder / f"{arguments.images}x{arguments.classes}"
    if not (folder / "labels.npy").exists():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(generate, (folder, arguments.images, arguments.classes))

    features = [np.load(folder / f"{v}.npy", mmap_mode="r") for v in range(len(WIDTHS))]
    logits = [sf.ZeroShot(features[0], np.load(folder / "text.npy"))]
    solve = sf.solve  # its modules load now, and not on the clock
    peak, start, ends = PeakMemory(torch.device("cpu"), 0.01), time.perf_counter(), []

    def note(done: int) -> None:
        ends.append(time.perf_counter())
        print(
            f"iteration {done}: {ends[-1] - start:.0f} s, {(peak.before + peak.bytes) / 1e9:.2f} GB",
            file=sys.stderr,
            flush=True,
        )

    options = {"memory_limit": arguments.memory_limit, "iterations": arguments.iterations}
    with peak:
        solution = solve(features, logits, arguments.preset, on_iteration=note, **options)
        seconds = time.perf_counter() - start
        solution.top(5)
    figures = vars(arguments) | {"seconds": seconds, "microseconds_an_image": 1e6 * seconds / arguments.images}
    figures |= {
        "peak_gb": (peak.before + peak.bytes) / 1e9,
        "iteration_seconds": np.diff([start, *ends]).round(1).tolist(),
    }
    figures |= {"rounds": [step.rounds for step in solution.history]}
    figures["accuracy"] = 100 * (solution.labels.numpy() == np.load(folder / "labels.npy")).mean()
    del solution
    figures["multiple_of_products"] = seconds / (arguments.iterations * product_seconds(features, arguments.classes))
    print(json.dumps(figures, default=str))


if __name__ == "__main__":
    main()
