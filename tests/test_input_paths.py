"""Input discovery, output validation and file patterns."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    assert_cli_error,
    compute_agreement,
    generate_scene,
    invoke_cli,
    read_classification,
    run_cli,
    write_scene,
)

import lidarseg
from lidarseg.core.patterns import find_input_root, matches_file_patterns


@pytest.fixture
def small_cloud():
    return write_scene("in.las", generate_scene(10))


def list_files():
    return sorted(str(path) for path in Path().rglob("*"))


def test_a_directory_with_one_bad_file():
    Path("in").mkdir()
    for index, name in enumerate(("a.laz", "b.laz", "c.laz")):
        write_scene(f"in/{name}", generate_scene(10), corner=(10.0 * index, 0, 0))
    Path("in/b.laz").write_bytes(Path("in/b.laz").read_bytes()[:3000])
    result = invoke_cli("predict", "in", "-o", "out")
    assert result.status == 1 and "b.laz: is truncated" in result.stderr
    assert sorted(os.listdir("out")) == ["a.laz", "c.laz"] and len(read_classification("out/c.laz")) == 800


@pytest.mark.parametrize(
    ("output", "cause", "status"),
    [
        ("out.lsa", "must end in", 2),
        ("missing/out.las", "does not exist", 1),
        ("in.las", "also an input", 1),
        ("soft.las", "also an input", 1),
        ("hard.las", "also an input", 1),
        ("model.las", "also an input", 1),
    ],
)
def test_an_output_that_must_not_be_written(small_cloud, output, cause, status):
    shutil.copy(Path(lidarseg.__file__).with_name("bundled.safetensors"), "mine.safetensors")
    os.symlink(small_cloud, "soft.las"), os.link(small_cloud, "hard.las"), os.symlink("mine.safetensors", "model.las")
    before = {name: Path(name).read_bytes() for name in list_files()}
    assert cause in assert_cli_error(
        "predict", small_cloud, "-o", output, "--model", "mine.safetensors", "--overwrite", status=status
    )
    assert {name: Path(name).read_bytes() for name in list_files()} == before


@pytest.mark.parametrize("command", ["predict {} -o out", "fuse {} -o out", "train --data {}", "info {}"])
@pytest.mark.parametrize(("source", "cause"), [("empty", "no point clouds"), ("*.laz", "matches no file")])
def test_a_source_without_clouds_is_refused(command, source, cause):
    Path("empty").mkdir()
    assert cause in assert_cli_error(*command.format(source).split())
    assert list_files() == ["empty"]


def test_capitals_spaces_and_accents(small_cloud):
    directory = Path("Relevé [été] 2024")
    directory.mkdir()
    write_scene(directory / "Dalle n° 1.LAZ", generate_scene(10))
    run_cli("predict", directory, "-o", "résultat final"), run_cli("predict", small_cloud, "-o", "out.las")
    assert Path("résultat final/Dalle n° 1.LAZ").read_bytes()[104] & 128
    assert compute_agreement("résultat final/Dalle n° 1.LAZ", "out.las") == 1


def test_a_read_only_installation_and_home(small_cloud):
    """Files occupy the paths of the cache directories, which prevents even root from creating them."""
    package = Path(lidarseg.__file__).parent
    shutil.copytree(package, "site/lidarseg", ignore=shutil.ignore_patterns("__pycache__"))
    for directory in [path for path in Path("site").rglob("*") if path.is_dir()]:
        (directory / "__pycache__").touch()
    Path("home").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "XDG"))}
    environment |= {"HOME": str(Path("home").absolute()), "PYTHONPATH": str(Path("site").absolute())}
    write_scene("other.las", generate_scene(10, seed=1))
    code = "import lidarseg; assert 'site' in lidarseg.__file__;"
    code += "lidarseg.fuse(mir='in.las', nir='other.las', output='o.las')"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert len(read_classification("o.las")) == 1600


def test_the_copc_index_that_qgis_writes_beside_a_tile_is_not_a_second_tile():
    Path("in").mkdir()
    for name in ("a.laz", "a.copc.laz", "b.copc.laz"):
        write_scene(f"in/{name}", generate_scene(5))
    result = run_cli("predict", "in", "-o", "out", "--independent", "--json")
    assert [Path(file["input"]).name for file in result.json["files"]] == ["a.laz", "b.copc.laz"]
    assert "a.copc.laz is skipped" in result.stderr


TILE = "nl_project/tiles/site9/line2/Fr_1.laz"


@pytest.mark.parametrize(
    ("source", "pattern", "expected"),
    [
        ("nl_project/tiles", "fr_*", True),
        ("nl_project/tiles", "FR_1", True),
        ("nl_project/tiles", "site9*", True),
        ("nl_project/tiles", "site9/*", True),
        ("nl_project/tiles", "line2/*.laz", True),
        ("nl_project/tiles", "tiles/site9/*", True),
        ("nl_project/tiles", "./nl_project/tiles/site9*", True),
        ("nl_project/tiles", "{cwd}/" + TILE, True),
        ("{cwd}/nl_project/tiles", TILE, True),
        ("nl_project/tiles/*/*/*.laz", "site9*", True),
        (TILE, "line2/*", True),
        ("nl_project", "nl_*", False),
        ("nl_project/tiles", "nl_*", False),
        ("nl_project/tiles", "nl_*/*", False),
        ("nl_project/tiles", "*project*", False),
        ("{cwd}/nl_project/tiles", "*/nl_project/*", False),
        ("nl_project/tiles/*/*/*.laz", "nl_*", False),
        (TILE, "site9*", False),
        (TILE, "line2*", False),
        ("nl_project/tiles", "site8/*", False),
    ],
)
def test_patterns_match_no_directory_above_the_input(source, pattern, expected):
    Path(TILE).parent.mkdir(parents=True)
    Path(TILE).touch()
    source, pattern = (text.format(cwd=Path.cwd()) for text in (source, pattern))
    path = Path(TILE).absolute() if Path(source).is_absolute() else Path(TILE)
    assert matches_file_patterns(path, [pattern], find_input_root(path, [source])) == expected


def test_a_class_map_rule_ignores_the_name_of_the_project_directory():
    Path("nl_project").mkdir()
    write_scene("nl_project/fr_1.laz", generate_scene(20))
    accuracies = []
    for pattern in ("nl_*", "fr_*"):
        Path("map.toml").write_text(f'[[group]]\nfiles = ["{pattern}"]\nmap = {{ 6 = 5 }}\n')
        arguments = ("nl_project", "--truth", Path("nl_project").absolute(), "--classes", "map.toml", "--json")
        accuracies.append(run_cli("evaluate", *arguments).json["oa"])
    assert accuracies[0] == 1 and accuracies[1] < 0.9
