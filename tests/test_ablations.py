"""The script that runs the ablations."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from lidarseg.training.settings import TrainingSettings

spec = importlib.util.spec_from_file_location("ablations", Path(__file__).parents[1] / "benchmarks" / "ablations.py")
ablations = importlib.util.module_from_spec(spec)
spec.loader.exec_module(ablations)


def run_ablations(*arguments):
    result = CliRunner().invoke(ablations.main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if line.startswith("|")]
    return {row[0]: row[1:] for row in rows[2:]}, result.stderr.count(", seed ")


@pytest.fixture
def objects():
    Path("small.toml").write_text("batch = 2\n")
    points = np.random.default_rng(0).normal(size=(8, 140, 3))
    np.savez("set.npz", points=points, label=np.arange(8) % 2, split=np.arange(8) > 5)
    return "--data", "set.npz", "--config", "small.toml", "--steps", 8


def test_each_row_of_table_vii_is_another_network(objects):
    assert (
        len({TrainingSettings(network=row.network).build_architecture() for row in ablations.GROUPS["components"]}) == 9
    )
    table, training_count = run_ablations("components", *objects, "--seeds", 1)
    counts = {name: int(cells[2].replace(",", "")) for name, cells in table.items()}
    assert training_count == len(table) == 9
    assert counts["No GFL block"] < min(counts["No CSA"], counts["No PPSA"]) < counts["Whole network"]


def test_each_departure_is_another_network():
    assert (
        len({TrainingSettings(network=row.network).build_architecture() for row in ablations.GROUPS["departures"]}) == 6
    )


def test_finished_runs_are_cached_until_the_data_changes(objects):
    table, training_count = run_ablations("dropout", *objects, "--seeds", 1)
    assert (len(table), training_count) == (4, 1)
    assert run_ablations("dropout", *objects, "--seeds", 1) == (table, 0)
    assert run_ablations("k", *objects, "--seeds", 1)[1] == 5  # k = 20 is the model above
    table, training_count = run_ablations("dropout", *objects, "--seeds", 2)
    assert training_count == 1 and "±" in table["128 points"][0]
    Path("set.npz").touch()
    assert run_ablations("dropout", *objects, "--seeds", 1)[1] == 1


def test_channels_of_a_survey(titan):
    Path("small.toml").write_text("batch = 1\n[network]\npoints = 256\n")
    options = ("--classes", "titan", "--val", "area03*", "--config", "small.toml", "--steps", 8, "--seeds", 1)
    table, _ = run_ablations("channels", "--data", titan / "fused", *options)
    counts = [int(cells[2].replace(",", "")) for cells in table.values()]
    assert list(table) == ["All three bands", "No MIR", "No NIR", "No Green"]
    assert counts[0] > counts[1] == counts[2] == counts[3]
