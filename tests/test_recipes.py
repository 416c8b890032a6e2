"""The papers' recipes, the sizes of their networks, and the learning rate schedule."""

from pathlib import Path

import numpy as np
import pytest
from support import run_cli

from lidarseg import shapes
from lidarseg.shapes.model import ShapeModelMetadata
from lidarseg.shapes.settings import ShapeSettings
from lidarseg.training.optimizer import Optimizer
from lidarseg.training.settings import TrainingSettings

RECIPES = Path(__file__).parents[1] / "recipes" / "papers"
OBJECT_RECIPES = sorted(path for path in RECIPES.glob("*.toml") if "lidarseg shapes train" in path.read_text())


@pytest.fixture
def objects():
    rng = np.random.default_rng(0)
    np.savez("set.npz", points=rng.normal(size=(6, 160, 3)), label=np.arange(6) % 2, part=rng.integers(0, 2, (6, 160)))
    return "set.npz"


@pytest.mark.parametrize(("name", "published_count"), [("3dgtn", 5.21e6), ("agnet", 2.03e6)])
def test_parameter_counts_are_near_the_papers(name, published_count):
    settings = ShapeSettings.from_config(RECIPES / f"{name}-modelnet40.toml", {})
    metadata = ShapeModelMetadata(
        "classify", settings.build_architecture(), settings.features[1:], 1024, tuple(map(str, range(40)))
    )
    assert sum(p.numel() for p in metadata.build_network().parameters()) == pytest.approx(published_count, rel=0.15)


@pytest.mark.parametrize("recipe", OBJECT_RECIPES, ids=lambda path: path.stem)
def test_recipe_runs(recipe, objects):
    result = shapes.train(objects, config=recipe, epochs=1, steps=1, batch=2)
    assert result.settings["optimiser"] == "sgd" and result.settings["arch"].endswith("-paper")
    assert shapes.evaluate(objects, votes=1)["objects"] == 6


def test_survey_recipe():
    settings = TrainingSettings.from_config(RECIPES / "3dgtn-titan.toml", {})
    assert (settings.build_architecture().name, settings.epochs, settings.batch) == ("3dgtn-paper", 500, 16)


def test_schedule_ends_at_final_learning_rate(objects, monkeypatch):
    factors = []
    monkeypatch.setattr(Optimizer, "apply_gradients", lambda self, factor: factors.append(factor))
    Path("run.toml").write_text("steps = 20\nbatch = 2\nlearning_rate = 0.1\nfinal_learning_rate = 0.015")
    run_cli("shapes", "train", objects, "--config", "run.toml", "--epochs", 1, "--task", "classify")
    assert max(factors) > 0.98 and factors[-1] == pytest.approx(0.15, abs=0.01)
