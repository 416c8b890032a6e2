"""Time commands as whole processes, with their peak memory, beside baselines from the same run. Prints Markdown."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import click
from cases import CASES, DERIVED_INPUTS, Case
from inputs import DATASETS, INPUT_WRITERS, prepare_inputs

THREAD_VARIABLES = ("LIDARSEG_THREADS", "RAYON_NUM_THREADS", "OMP_NUM_THREADS")
MAX_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
DEFAULT_CACHE_DIRECTORY = Path(tempfile.gettempdir(), "lidarseg-benchmarks")


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float  # of the largest process


def measure_command(command: str, directory: Path, device: str, thread_count: int | None) -> Measurement | None:
    """Run a shell command with an empty `out/`, on `thread_count` cores or all. Returns None if it fails."""
    shutil.rmtree(directory / "out", ignore_errors=True)
    (directory / "out").mkdir()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment["DEVICE"] = device
    arguments = ["sh", "-c", command]
    if thread_count:
        environment |= dict.fromkeys(THREAD_VARIABLES, str(thread_count))
        if sys.platform == "linux":
            cores = sorted(os.sched_getaffinity(0))[:thread_count]
            arguments = ["taskset", "--cpu-list", ",".join(map(str, cores)), *arguments]
    start_time = time.perf_counter()
    process = subprocess.Popen(arguments, cwd=directory, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if status:
        click.echo(f"Failed: {command}", err=True)
        return None
    return Measurement(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * MAX_RSS_UNIT_BYTES / 1e6)


def select_cases(patterns: Sequence[str], with_baselines: bool) -> dict[str, Case]:
    """Return the cases that match `patterns`, in the order of `CASES`."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in CASES):
            raise click.BadParameter(f"'{pattern}' matches no case", param_hint="--case")
    names = {name for name in CASES if any(fnmatchcase(name, pattern) for pattern in patterns)}
    baselines = {CASES[name].baseline for name in names} if with_baselines else set()
    return {name: case for name, case in CASES.items() if name in names or name in baselines}


def prepare_directory(dataset_name: str, cases: Iterable[Case], directory: Path, device: str) -> None:
    """Create the inputs that the commands of `cases` name, unless they are cached in `directory`."""
    commands = " ".join(case.command for case in cases)
    derived_names = [name for name in DERIVED_INPUTS if name in commands and not (directory / name).exists()]
    commands += " ".join(DERIVED_INPUTS[name] for name in derived_names)
    input_names = [name for name in INPUT_WRITERS if name in commands]
    with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts from its parent's, which must stay small
        pool.submit(prepare_inputs, dataset_name, input_names, directory).result()
    for name in derived_names:
        measure_command(DERIVED_INPUTS[name], directory, device, None)


def measure_cases(
    cases: Mapping[str, Case], directory: Path, device: str, thread_count: int | None, round_count: int
) -> dict[str, Measurement]:
    """Return the fastest run of each case that never fails. Rounds alternate the cases, as machine speed drifts."""
    runs: dict[str, list[Measurement]] = {name: [] for name in cases}
    for _ in range(round_count):
        for name in list(runs):
            if measurement := measure_command(cases[name].command, directory, device, thread_count):
                runs[name].append(measurement)
            else:
                del runs[name]
    return {name: min(measurements) for name, measurements in runs.items()}


def format_table(
    cases: Mapping[str, Case],
    results: Mapping[str, Measurement],
    single_thread_results: Mapping[str, Measurement],
    thread_count: int | None,
) -> str:
    """Return a Markdown table. With `single_thread_results`, it has the serial fraction by Amdahl's law."""
    header = ["Case", "Seconds", "CPU seconds", "Peak MB", "Time against"]
    if single_thread_results:
        header.append("Serial fraction")
    rows = [header, ["---", "---:", "---:", "---:", "---", "---:"][: len(header)]]
    for name, case in cases.items():
        if name not in results:
            rows.append([name, "failed", *[""] * (len(header) - 2)])
            continue
        seconds, cpu_seconds, peak_megabytes = results[name]
        ratio = (
            f"{seconds / results[case.baseline].seconds:.2f} times {case.baseline}" if case.baseline in results else ""
        )
        rows.append([name, f"{seconds:.2f}", f"{cpu_seconds:.2f}", f"{peak_megabytes:,.0f}", ratio])
        if thread_count and name in single_thread_results:
            relative_time = seconds / single_thread_results[name].seconds
            rows[-1].append(f"{(thread_count * relative_time - 1) / (thread_count - 1):.0%}")
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@click.command(help=__doc__)
@click.option("--size", "sizes", type=click.Choice(list(DATASETS)), multiple=True, default=("small", "dense"))
@click.option("--case", "patterns", multiple=True, default=("*",), help=f"Patterns for: {'; '.join(CASES)}.")
@click.option("--baselines/--no-baselines", default=True, help="Also run the cases that the chosen ones compare with.")
@click.option("--threads", "thread_counts", type=click.IntRange(1), multiple=True, help="Cores to use. Default: all.")
@click.option("--device", default="cpu", show_default=True, help="For the commands that run a network.")
@click.option("--peer", metavar="COMMAND", help="Another classifier's command line, with {input} and {output}.")
@click.option(
    "--repeat", type=click.IntRange(0), default=3, show_default=True, help="Rounds; 0 only caches the inputs."
)
@click.option("--work", type=click.Path(path_type=Path), default=DEFAULT_CACHE_DIRECTORY, help="The input cache.")
def main(
    sizes: tuple[str, ...],
    patterns: tuple[str, ...],
    baselines: bool,
    thread_counts: tuple[int, ...],
    device: str,
    peer: str | None,
    repeat: int,
    work: Path,
) -> None:
    selected_cases = select_cases(patterns, baselines)
    has_failures = False
    for size in sizes:
        dataset, directory = DATASETS[size], work.absolute() / size
        cases = {name: case for name, case in selected_cases.items() if case.can_run_on(dataset)}
        peer_cases = {}
        if peer:
            paths = {"input": directory / "in.laz", "output": directory / "out" / "a.laz"}
            command = peer.format(**{key: shlex.quote(str(path)) for key, path in paths.items()})
            peer_cases["peer"] = Case(command, "predict")
        all_cases = cases | peer_cases
        prepare_directory(size, all_cases.values(), directory, device)
        if not repeat:
            continue
        single_thread_results: dict[str, Measurement] = {}
        for thread_count in sorted(set(thread_counts)) or [None]:
            results = measure_cases(cases, directory, device, thread_count, repeat)
            results |= measure_cases(peer_cases, directory, device, thread_count, 1)  # peers take minutes
            has_failures |= len(results) < len(all_cases)
            click.echo(f"\n### {dataset.description}; device {device}; cores: {thread_count or 'all'}\n")
            click.echo(format_table(all_cases, results, single_thread_results, thread_count))
            if thread_count == 1:
                single_thread_results = results
    sys.exit(1 if has_failures else 0)


if __name__ == "__main__":
    main()
