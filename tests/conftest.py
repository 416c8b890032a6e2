"""Fixtures shared by all tests."""

import os
from pathlib import Path

import pytest
from support import read_classification, run_cli, write_scene

CORPUS = Path(os.environ.get("LIDARSEG_CORPUS", Path(__file__).parents[2] / "shared" / "data")).absolute()


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """Run each test in an empty directory, with no model selected by the environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LIDARSEG_MODEL", raising=False)


@pytest.fixture(scope="session")
def corpus():
    """The directory of real data. Tests that use it are skipped where it is absent."""
    if not CORPUS.is_dir():
        pytest.skip("the real data is not here; set LIDARSEG_CORPUS")
    return CORPUS


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The generated scene as LAS 1.4, point format 6, EPSG:32617, with its ground-truth classes."""
    return write_scene(tmp_path_factory.mktemp("base") / "base.las")


@pytest.fixture(scope="session")
def base_labels(base):
    """The class codes that the bundled model predicts for `base`."""
    run_cli("predict", base, "-o", base.with_name("labelled.las"), "--model", "bundled")
    return read_classification(base.with_name("labelled.las"))


@pytest.fixture(scope="session")
def titan(tmp_path_factory):
    """A directory with three small simulated areas, in raw/ and in fused/."""
    directory = tmp_path_factory.mktemp("titan")
    run_cli("simulate", "-o", directory / "raw", "--areas", 3, "--size", 70)
    run_cli("fuse", directory / "raw", "-o", directory / "fused")
    return directory


@pytest.fixture(scope="session")
def titan_model(titan):
    """A model trained briefly on the first two areas of `titan`."""
    (titan / "short.toml").write_text("steps = 100\n")
    model = titan / "titan.safetensors"
    options = ("--classes", "titan", "--epochs", 1, "--config", titan / "short.toml")
    run_cli("train", "--data", titan / "fused" / "area0[12].laz", *options, "-o", model)
    return model
