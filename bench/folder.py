"""From a folder of class folders to a CSV: the command against a plain float32 loop over the same models.

    python -m bench.folder FOLDER TEMPLATE [--vlm clip-vit-b16] [--vfm dinov2-small] [--store DIR]

Each runs in a process of its own, from its start to its end, with the weights already downloaded. The plain loop
decodes in a DataLoader and solves with the reference back end. The command then runs again with other class names.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sota_fast.encoders.catalog import DEFAULT_VFM, DEFAULT_VLM, find_model
from sota_fast.encoders.names import spoken


def plain_loop(arguments: argparse.Namespace) -> None:
    import open_clip
    import torch
    from torchvision.datasets import ImageFolder
    from transformers import AutoImageProcessor, AutoModel

    import sota_fast as sf

    vlm, repository = find_model(arguments.vlm), find_model(arguments.vfm, "--vfm").location
    device = "cuda" if torch.cuda.is_available() else "cpu"
    clip, transform = open_clip.create_model_from_pretrained(vlm.architecture, vlm.weights, device=device)
    dino, processor = AutoModel.from_pretrained(repository).to(device), AutoImageProcessor.from_pretrained(repository)
    images = ImageFolder(arguments.folder, lambda x: (transform(x), processor(x, return_tensors="pt").pixel_values[0]))
    prompts = open_clip.get_tokenizer(vlm.architecture)([arguments.template.format(spoken(c)) for c in images.classes])
    with torch.inference_mode():
        text, loader = (
            clip.eval().encode_text(prompts.to(device)),
            torch.utils.data.DataLoader(images, 32, num_workers=1),
        )
        batches = [(clip.encode_image(a.to(device)), dino(b.to(device)).pooler_output) for (a, b), _ in loader]
        features = [torch.cat(parts) for parts in zip(*batches, strict=True)]
        labels = sf.solve(
            features, [sf.ZeroShot(features[0], text, clip.logit_scale.exp())], backend="reference"
        ).labels
    with arguments.plain.open("w", newline="") as file:
        paths = (Path(path).relative_to(arguments.folder).as_posix() for path, _ in images.samples)
        csv.writer(file).writerows([("path", "label"), *zip(paths, (images.classes[k] for k in labels), strict=True)])


def timed(*command: object) -> tuple[float, str]:
    start = time.perf_counter()
    process = subprocess.run([sys.executable, "-m", *map(str, command)], stdout=subprocess.PIPE, text=True, check=True)
    return time.perf_counter() - start, process.stdout


def accuracy(table: Path) -> float:
    with table.open(newline="") as file:
        right = [row["path"].partition("/")[0] == row["label"] for row in csv.DictReader(file)]
    return 100 * sum(right) / len(right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("template")
    parser.add_argument("--vlm", default=DEFAULT_VLM)
    parser.add_argument("--vfm", default=DEFAULT_VFM)
    parser.add_argument("--store", type=Path, help="a new folder in which to keep the features")
    parser.add_argument("--plain", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.plain:
        return plain_loop(arguments)
    if arguments.store and arguments.store.exists():
        parser.error("the store must be new, or the command would not encode")
    with tempfile.TemporaryDirectory() as scratch:
        table, figures = Path(scratch, "labels.csv"), {}
        command = ["sota_fast", "classify", arguments.folder, "--template", arguments.template, "--output", table]
        command += [
            "--vlm",
            arguments.vlm,
            "--vfm",
            arguments.vfm,
            "--store",
            arguments.store or Path(scratch, "store"),
        ]
        for name, line in ("plain", ["bench.folder", *sys.argv[1:], "--plain", table]), ("command", command):
            figures[name] = {"seconds": timed(*line)[0], "accuracy": accuracy(table)}
        seconds, summary = timed(*command, "--classes", "water,fields,buildings")
    figures["again"] = {"seconds": seconds, "images": next(x for x in summary.splitlines() if x.startswith("Images"))}
    print(json.dumps(figures | {"ratio": figures["plain"]["seconds"] / figures["command"]["seconds"]}))


if __name__ == "__main__":
    main()
