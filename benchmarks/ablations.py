"""Run the papers' ablations and print their tables. Each row is the same command with one setting changed.

\b
Groups:
  components  3DGTN's Table VII
  departures  The default 3DGTN, with each of its savings undone
  channels    3DGTN's Table VI: a fused survey without each of its bands
  bands       A fused survey with each band alone, and with none
  colour      What red, green and blue add to geometry
  k           AGNet's Table 4
  dropout     AGNet's figure 8: one model, scored on ever fewer points of each object

Finished runs are kept in --work, so the same command resumes, and more --seeds add to it.

\b
Examples:
  python benchmarks/ablations.py components --data tiles/ --classes basic --val 'site9*' --steps 1000 --seeds 3
  python benchmarks/ablations.py k dropout --task classify --data ModelNet10/ --steps 1000
"""

import hashlib
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

import lidarseg
from lidarseg import shapes
from lidarseg.cli.options import PATH
from lidarseg.core.errors import LidarsegError
from lidarseg.inference.torch_runner import load_network
from lidarseg.io.atomic import write_atomic_output
from lidarseg.io.discovery import find_clouds
from lidarseg.io.model_file import Model
from lidarseg.schema.architecture import ARCHITECTURES, EncoderStage
from lidarseg.schema.features import FUSED_FIELDS
from lidarseg.shapes.model import load_shape_model
from lidarseg.shapes.settings import ShapeSettings
from lidarseg.training.settings import TrainingSettings

EPOCHS = 4  # that --steps is divided into: the loop freezes batch normalization only after the first
SCORES = {
    "survey": {"miou": "mIoU", "oa": "OA"},
    "classify": {"macc": "mAcc", "oa": "OA"},
    "parts": {"instance_miou": "Instance mIoU", "category_miou": "Category mIoU"},
}


@dataclass(frozen=True)
class Variant:
    name: str
    network: dict[str, Any] = field(default_factory=dict)
    features: tuple[str, ...] | None = None
    points: int | None = None  # kept of each object when it is scored


def _override_stages(change: Callable[[EncoderStage], EncoderStage]) -> dict[str, Any]:
    return {"stages": [asdict(change(stage)) for stage in ARCHITECTURES["3dgtn"].stages]}


GROUPS = {
    "components": [
        Variant("Whole network"),
        Variant("Graph convolution → standard MLP", {"graph": False}),
        Variant("Multi-scale → single-scale", {"multiscale": False}),
        Variant("FPS → random sampling", {"sampling": "random"}),
        Variant("No GFL block", {"ppsa": "none", "csa": "none"}),
        Variant("No CSA", {"csa": "none"}),
        Variant("No PPSA", {"ppsa": "none"}),
        Variant("PPSA → ordinary self-attention", {"ppsa": "point"}),
        Variant("No multi-level feature", {"multilevel": False}),
    ],
    "departures": [
        Variant("Whole network"),
        Variant("Three layers in each graph convolution", {"depth": 3}),
        Variant("Learned mix in CSA", {"csa": "learned"}),
        Variant("Attention at the densest level too", _override_stages(lambda stage: replace(stage, attention=True))),
        Variant("Twice the neighbors", _override_stages(lambda stage: replace(stage, k=tuple(2 * k for k in stage.k)))),
        Variant(
            "Twice the widths",
            _override_stages(lambda stage: replace(stage, widths=tuple(2 * d for d in stage.widths))),
        ),
    ],
    "channels": [
        Variant("All three bands", features=FUSED_FIELDS),
        *(
            Variant(f"No {name}", features=tuple(band for band in FUSED_FIELDS if band != omitted_band))
            for name, omitted_band in zip(("MIR", "NIR", "Green"), FUSED_FIELDS)
        ),
    ],
    "bands": [
        Variant("All three bands", features=FUSED_FIELDS),
        *(Variant(f"{name} alone", features=(band,)) for name, band in zip(("MIR", "NIR", "Green"), FUSED_FIELDS)),
        Variant("Geometry alone", features=("geometry",)),
    ],
    "colour": [
        Variant("Geometry alone", features=("geometry",)),
        Variant("With red, green and blue", features=("rgb",)),
    ],
    "k": [Variant(f"k = {k}", {"stem_k": k}) for k in (1, 2, 5, 10, 20, 40)],
    "dropout": [Variant(f"{points} points", points=points) for points in (1024, 512, 256, 128)],
}


@dataclass(frozen=True)
class Study:
    data: tuple[Path, ...]
    task: str
    config: Path | None
    work: Path
    device: str
    options: dict[str, Any]

    def resolve_settings(self, group: str, variant: Variant, seed: int) -> tuple[dict[str, Any], TrainingSettings]:
        """Return the options of one run, and the settings that they resolve to."""
        settings_type = TrainingSettings if self.task == "survey" else ShapeSettings
        options = self.options | ({} if self.task == "survey" else {"task": self.task})
        base = settings_type.from_config(self.config, options)
        arch = base.arch or ("agnet" if group in ("k", "dropout") else "3dgtn")
        options |= {"arch": arch, "seed": seed, "network": base.network | variant.network, "features": variant.features}
        return options, settings_type.from_config(self.config, options).with_recipe(arch)

    def run_variant(self, group: str, variant: Variant, seed: int) -> dict[str, Any]:
        options, settings = self.resolve_settings(group, variant, seed)
        identity = [
            asdict(settings) | {"network": asdict(settings.build_architecture())},
            self.describe_inputs(settings),
        ]
        model = self.work / f"{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}.safetensors"
        training_path, scores_path = (
            model.with_suffix(".run.json"),
            model.with_suffix(f".{variant.points or 'all'}.json"),
        )
        if not training_path.exists():
            click.echo(f"{variant.name}, seed {seed}", err=True)
            write_atomic_output(training_path, json.dumps(self.train_model(model, options)), overwrite=True)
        if self.task != "survey" and not scores_path.exists():
            scores = shapes.evaluate(self.data, model=model, split="test", points=variant.points, device=self.device)
            write_atomic_output(scores_path, json.dumps({"scores": scores, "on": "the test split"}), overwrite=True)
        return json.loads(training_path.read_text()) | (
            json.loads(scores_path.read_text()) if scores_path.exists() else {}
        )

    def describe_inputs(self, settings: TrainingSettings) -> list[Any]:
        """Return the input files' names, sizes and times, so that changed data invalidates the cached results."""
        setting_paths = [Path(name) for name in (settings.classes, settings.start) if name and Path(name).exists()]
        files = []
        for path in (*self.data, *setting_paths):
            files += sorted(path.rglob("*")) if path.is_dir() else find_clouds(path)
        work_directory = self.work.resolve()
        return [
            (str(file), file.stat().st_size, file.stat().st_mtime_ns)
            for file in map(Path.resolve, files)
            if file.is_file() and not file.is_relative_to(work_directory)
        ]

    def train_model(self, model: Path, options: dict[str, Any]) -> dict[str, Any]:
        clocks: list[tuple[float, float]] = []
        result = (lidarseg.train if self.task == "survey" else shapes.train)(
            self.data,
            model,
            config=self.config,
            overwrite=True,
            device=self.device,
            progress=lambda _: clocks.append((time.perf_counter(), time.process_time())),
            **options,
        )
        seconds_per_step, cpu_seconds_per_step = compute_step_seconds(clocks, result.history)
        network = load_network(Model.from_source(model)) if self.task == "survey" else load_shape_model(model)[1]
        return {
            "scores": result.test or result.validation,
            "on": "the test files" if result.test else "a sample of the validation areas",
            "parameters": sum(parameter.numel() for parameter in network.parameters()),
            "seconds_per_step": seconds_per_step,
            "cpu_seconds_per_step": cpu_seconds_per_step,
        }


def compute_step_seconds(clocks: list[tuple[float, float]], history: list[dict[str, Any]]) -> list[float]:
    """Return the mean wall and CPU seconds per step, from both `clocks` after each step.

    Only intervals within an epoch count, which leaves out loading, compiling and validation.
    """
    epoch_starts = np.cumsum([epoch["steps"] for epoch in history])[:-1]
    intervals = np.concatenate([np.diff(epoch, axis=0) for epoch in np.split(np.array(clocks), epoch_starts)])
    return (intervals.sum(axis=0) / max(len(intervals), 1)).tolist()


def format_mean(values: list[float]) -> str:
    """Return the mean in percent and, for several seeds, their standard deviation."""
    deviation = f" ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * statistics.mean(values):.1f}{deviation}"


def format_table(group: str, task: str, results: dict[str, list[dict[str, Any]]]) -> str:
    header = [group, *(f"{name} %" for name in SCORES[task].values()), "Parameters", "s/step", "CPU s/step"]
    lines = [header, ["---", *["--:"] * (len(header) - 1)]]
    for name, runs in results.items():
        scores = [format_mean([run["scores"][key] for run in runs]) for key in SCORES[task]]
        times = [statistics.median(run[key] for run in runs) for key in ("seconds_per_step", "cpu_seconds_per_step")]
        lines.append([name, *scores, f"{runs[0]['parameters']:,}", *(f"{seconds:.3f}" for seconds in times)])
    note = f"Scored on {runs[0]['on']}. Seeds: {len(runs)}; ± is their standard deviation.\n"
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", note])


@click.command(help=__doc__)
@click.argument("groups", nargs=-1, required=True, type=click.Choice(list(GROUPS)))
@click.option("--data", required=True, multiple=True, type=PATH, help="Labelled clouds, or a set of objects.")
@click.option("--task", type=click.Choice(list(SCORES)), help="Default: survey, but classify for an .npz file.")
@click.option("--classes", metavar="MAP", help="A survey's class map.")
@click.option("--val", multiple=True, metavar="GLOB", help="A survey's files to validate on.")
@click.option("--test", multiple=True, metavar="GLOB", help="A survey's files to score whole, instead of those.")
@click.option("--arch", help="Default: 3dgtn, but agnet for k and dropout.")
@click.option("--config", type=PATH, help="Settings that all runs share, such as a recipe.")
@click.option("--steps", type=click.IntRange(2 * EPOCHS), help="For each run. Default: the epochs of --config.")
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="Runs for each row.")
@click.option("--work", type=PATH, default="ablations", show_default=True, help="The directory for models and results.")
@click.option("--device", default="auto", show_default=True)
def main(
    groups: tuple[str, ...],
    data: tuple[Path, ...],
    task: str | None,
    config: Path | None,
    steps: int | None,
    seeds: int,
    work: Path,
    device: str,
    **options: Any,
) -> None:
    task = task or ("classify" if data[0].suffix == ".npz" else "survey")
    supported_groups = GROUPS.keys() - {"dropout"} if task == "survey" else {"components", "k", "dropout"}
    if not set(groups) <= supported_groups:
        raise click.UsageError(
            "dropout is for objects, components and k for both, and the rest for surveys; see --task"
        )
    budget = {"epochs": EPOCHS, "steps": steps // EPOCHS} if steps else {}
    study = Study(data, task, config, work, device, options | budget)
    try:
        if not all(
            study.resolve_settings(group, variant, 0)[1].epochs for group in groups for variant in GROUPS[group]
        ):
            raise click.UsageError("equal budgets need --steps, or a --config with 'epochs'")
        work.mkdir(parents=True, exist_ok=True)
        for group in groups:
            results: dict[str, list[dict[str, Any]]] = {variant.name: [] for variant in GROUPS[group]}
            for seed in range(seeds):  # the outer loop, so that an interrupted run has whole tables
                for variant in GROUPS[group]:
                    results[variant.name].append(study.run_variant(group, variant, seed))
            click.echo(format_table(group, task, results))
    except LidarsegError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
