"""The steps that the labelling commands share. Under torchrun, rank 0 prints and writes."""

import argparse
import os
import tempfile
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sota_fast.cli.messages import summariser
from sota_fast.errors import InputError
from sota_fast.labelling.corrections import refuse_to_lose_labels
from sota_fast.labelling.table import check_output, write_labels

if TYPE_CHECKING:
    import torch

    from sota_fast.encoders.store import Index, StoredModel
    from sota_fast.labelling.encoding import Encoders
    from sota_fast.labelling.pipeline import Labelling
    from sota_fast.labelling.problem import Problem
    from sota_fast.team import Team


def rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


class Steps(ExitStack):
    """torch is loaded by the first step that needs it, so that the quick checks come first."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__()
        self.arguments, self.leads = arguments, rank_count() == 1 or os.environ["RANK"] == "0"
        self.progress = self.leads and not arguments.quiet
        self._table_checked: float | None = None  # the output's change time, when it was last read
        self.show = summariser(not self.progress)
        for name in "batch_size", "top":
            if (value := getattr(arguments, name, 1)) < 1:
                raise InputError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")

    @cached_property
    def named_models(self) -> "list[StoredModel]":
        from sota_fast.labelling.models import named_models

        return named_models(self.arguments.vlm, self.arguments.vfm)

    def models_for(self, store: Path | None) -> "list[StoredModel]":
        """To encode images with."""
        from sota_fast.encoders.store import Index
        from sota_fast.labelling.models import choose_models

        earlier = Index.read_if_any(store) if store and not self.arguments.domain else None
        return choose_models(self.named_models, earlier.models if earlier else [], self.arguments.domain)

    @cached_property
    def device(self) -> "torch.device":
        from sota_fast.encoders.devices import choose_device

        return choose_device(self.arguments.device, int(os.environ.get("LOCAL_RANK", 0)) if rank_count() > 1 else None)

    @cached_property
    def team(self) -> "Team":
        from sota_fast.team import Team, torchrun_team

        return self.enter_context(torchrun_team(self.device)) if rank_count() > 1 else Team()

    @cached_property
    def encoders(self) -> "Encoders":
        from sota_fast.labelling.encoding import Encoders

        return Encoders(self.named_models, self.device, self.arguments.batch_size, self.team, self.progress)

    @property
    def kernels(self) -> dict[str, Any]:
        return {"backend": self.arguments.backend, "device": "cpu" if self.arguments.backend == "cpu" else self.device}

    @cached_property
    def outputs(self) -> dict[str, Path]:
        """The files to write, by option."""
        given = {
            f"--{name}": getattr(self.arguments, name.replace("-", "_"), None)
            for name in ("output", "save-model", "report")
        }
        outputs = {option: path for option, path in given.items() if path}
        for (first, ours), (second, theirs) in combinations(outputs.items(), 2):
            if ours.resolve() == theirs.resolve():
                raise InputError(f"{second} and {first} are both {ours}. Choose two names.")
        return outputs

    def check_outputs(self, inputs: Iterable[Path | str] = ()) -> None:
        """Against those inputs, and the files that the options name."""
        from sota_fast.labelling.models import files_of

        if self.outputs and self.leads:
            named = (getattr(self.arguments, name, None) or "" for name in ("classes", "labels"))
            inputs = [*inputs, *named, *(file for model in self.named_models for file in files_of(model))]
            for option, path in self.outputs.items():
                check_output(path, inputs, option)

    def check_table(self, known: Mapping[str, int], classes: Sequence[str]) -> None:
        """At the start, and again before writing if the user has been at work on it meanwhile."""
        output = self.arguments.output
        if self.leads and output and output.is_file() and (changed := output.stat().st_ctime) != self._table_checked:
            refuse_to_lose_labels(output, known, classes)
            self._table_checked = changed

    def check_solver(self) -> None:
        """A back end that cannot run here should say so now, not after the encoding."""
        from sota_fast.backends import choose

        choose(home=self.device, **self.kernels)

    def cache_for(self, folder: Path, keep: bool = True) -> Path:
        from sota_fast.labelling.job import default_store

        if keep and not self.arguments.no_store:
            return self.arguments.store or default_store(folder)
        if rank_count() > 1:
            raise InputError("several ranks need a FOLDER, and a store that they share.")
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="sota-fast-store-")))

    def show_choices(self, models: Sequence[str], classes: Sequence[str] | None = None) -> None:
        if classes:
            self.show(
                "Classes", f"{len(classes)} ({textwrap.shorten(', '.join(classes[:60]), 60, placeholder=' ...')})"
            )
        self.show("Models", ", ".join(models))

    def embed(self, folder: Path, paths: Sequence[str], store: Path, models: "Sequence[StoredModel]") -> "Index":
        index, encoded = self.encoders.embed(folder, paths, store, models)
        stored, skipped = len(index.paths) - encoded, len(paths) - len(index.paths)
        self.show("Images", f"{encoded} encoded, {stored} already in the store, {skipped} skipped")
        return index

    def solve(self, problem: "Problem") -> None:
        from sota_fast.labelling.pipeline import remove_checkpoints, solve_problem

        self.encoders.free()
        arguments = self.arguments
        checkpoint = (
            None if arguments.no_checkpoint else arguments.output.with_name(f"{arguments.output.name}.checkpoint")
        )
        options = {"preset": arguments.preset, "memory_limit": arguments.memory_limit, "checkpoint": checkpoint}
        result = solve_problem(
            problem, self.team, arguments.top, self.progress, bool(arguments.report), **options, **self.kernels
        )
        resumed = f", resumed after iteration {result.resumed_after}" if result.resumed_after else ""
        self.show("Solver", f"preset {arguments.preset} on the {result.backend} back end{resumed}")
        self.write(result)
        if arguments.save_model and self.leads:
            result.model.save(arguments.save_model)
            self.show("Model", arguments.save_model)
        self.team.share(None)  # the checkpoints stay until the results are safe
        if checkpoint:
            remove_checkpoints(checkpoint)
        if arguments.report and self.leads:
            from sota_fast.report.page import write_report

            write_report(arguments.report, result, arguments.preset)
            self.show("Report", arguments.report)

    def write(self, result: "Labelling") -> None:
        if (accuracy := result.accuracy(result.ranked[:, 0])) is not None:
            zero_shot = result.accuracy(result.zero_shot)
            self.show("Accuracy", f"{accuracy:.1%}" + ("" if zero_shot is None else f" (zero-shot {zero_shot:.1%})"))
        self.check_table(result.problem.known, result.classes)
        if self.leads:
            arrays, problem = (result.ranked.numpy(), result.confidence.numpy()), result.problem
            write_labels(self.arguments.output, problem.row_names(), result.classes, *arrays, problem.known)
        self.show("Output", f"{self.arguments.output}, with {result.problem.count} labels")
