"""`sota-fast models`."""

import argparse

from sota_fast.cli.messages import say, say_table
from sota_fast.encoders.catalog import DOMAINS, SHORT_NAMES

SUMMARY = "list the models and the domains"
DESCRIPTION = "List the models' short names, the other ways to name a model, and what each domain picks."
FORMS = {
    "ORG/NAME": "an open_clip, timm or transformers model on the Hugging Face Hub",
    "FOLDER": "such a model's files on disk",
    "ARCHITECTURE:TAG": "open_clip's own weights, as in ViT-L-14:datacomp_xl_s13b_b90k",
    "ARCHITECTURE:FILE": "a bare open_clip checkpoint, as in ViT-B-32:tuned.pt",
    "FILE.py:FUNCTION": "an encoder of your own",
    "prompts.safetensors": "CLIP with the prompts that tune wrote",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> None:
    say_table(
        [["Name", "Option", "Model"], *([name, entry.option, entry.about] for name, entry in SHORT_NAMES.items())]
    )
    say()
    for name, entry in SHORT_NAMES.items():
        if entry.advice:
            say(f"{name}: {entry.advice}")
    say()
    say_table([["Other names", "Meaning"], *FORMS.items()])
    say()
    rows = [["Domain", "Models", "Prompts"]]
    for name, (vlm, vfm, (first, *others)) in DOMAINS.items():
        rows += [[name, f"{vlm}, {vfm}", first], *(["", "", template] for template in others)]
    say_table(rows)
