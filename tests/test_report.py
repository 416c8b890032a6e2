"""The report directory of `evaluate`, `predict` and `train`."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
import shapely
from PIL import Image
from report_page import ReportPage, read_findings
from support import (
    SCENE_ORIGIN,
    assert_cli_error,
    generate_scene,
    invoke_cli,
    run_cli,
    run_cli_process,
    select_points,
    write_scene,
)

from lidarseg import __version__
from lidarseg.evaluation.sampling import MAX_DETAILED_FILES, MAX_SAMPLE_POINTS, allocate_sample_budgets
from lidarseg.io.model_file import BUNDLED_MODEL_PATH
from lidarseg.report.colors import ERROR_RAMP, parse_hex_colors
from lidarseg.schema.class_colors import CLASS_COLORS


def get_map_color(image, x, y, scene_size=60):
    """Return the median color around a position in meters from the scene's south-west corner."""
    row, column = int((1 - y / scene_size) * len(image)), int(x / scene_size * image.shape[1])
    return np.median(image[row - 2 : row + 3, column - 2 : column + 3], (0, 1))


def has_color(image, x, y, expected_color):
    """The tolerance covers the hillshade."""
    return np.abs(get_map_color(image, x, y) - parse_hex_colors([expected_color])[0]).max() < 40


def write_tiles(directory, offsets, size=24):
    os.mkdir(directory)
    for index, offset in enumerate(offsets):
        points = generate_scene(size, seed=index, roof=(4, 4, 12, 10))
        write_scene(f"{directory}/tile{index}.las", points | {"xyz": points["xyz"] + (*offset, 0)})


def test_maps_and_metrics_locate_the_errors(base):
    points = generate_scene()
    x = points["xyz"][:, 0]
    is_error = (points["classification"] == 6) & (x < 20)
    write_scene("predicted.las", points, classification=np.where(is_error, 2, points["classification"]))
    scores = run_cli("evaluate", "predicted.las", "--truth", base, "--report", "report", "--json").json
    page = ReportPage()
    assert scores.items() <= page.metrics.items() and f"{100 * scores['oa']:.2f}%" in page.text
    (truth,), (predicted,), (errors,) = map(page.read_maps, ("Truth", "Prediction", "Errors"))
    assert has_color(truth, 15, 20, CLASS_COLORS[6]) and has_color(predicted, 15, 20, CLASS_COLORS[2])
    assert has_color(truth, 15, 40, CLASS_COLORS[2]) and has_color(predicted, 25, 20, CLASS_COLORS[6])
    assert has_color(errors, 15, 20, ERROR_RAMP[-1]) and has_color(errors, 25, 20, ERROR_RAMP[0])
    rows = list(csv.reader(Path("report/confusion.csv").read_text().splitlines()))
    assert [[int(cell) for cell in row[1:]] for row in rows[1:]] == scores["matrix"]
    assert rows[0][1:] == [row[0] for row in rows[1:]] == ["Ground", "High vegetation", "Building"]
    assert all(Image.open(f"report/{name}.png").width > 300 for name in ("confusion", "overview"))
    for expected_text in (
        "Cross-section",
        "each column",
        "10 m",
        __version__,
        "lidarseg evaluate predicted.las --truth",
    ):
        assert expected_text in page.text
    assert not page.read_maps("Confidence")  # another program's prediction has none
    layer = read_findings()
    [error] = layer.rows
    assert [error[name] for name in ("rank", "kind", "delivered_class", "suggested_class")] == [
        1,
        "misclassification",
        2,
        6,
    ]
    assert error["point_count"] == is_error.sum() and "Building classified as ground" in page.text
    assert layer.polygons[0].bounds == pytest.approx(np.add((9, 9, 21, 25), SCENE_ORIGIN[:2] * 2), abs=0.01)
    assert shapely.is_valid(layer.polygons[0]) and layer.crs.to_epsg() == 32617


@pytest.mark.parametrize(("crs", "unit"), [(32617, 1), (2222, 0.3048), (None, 1)])
def test_the_cell_of_lowest_confidence_is_georeferenced(base, base_labels, crs, unit):
    las = laspy.read(base.with_name("labelled.las"))
    x, y = las.xyz[:, :2].T - np.array(SCENE_ORIGIN[:2])[:, None]
    las.confidence = np.where((x // 10 == 4) & (y // 10 == 1), 30, 95)
    las.header.vlrs[:] = [record for record in las.header.vlrs if record.user_id != "LASF_Projection"]
    if crs:
        las.header.add_crs(pyproj.CRS(crs))
    las.header.scales, las.header.offsets = las.header.scales / unit, las.header.offsets / unit
    las.points.scales, las.points.offsets = las.header.scales, las.header.offsets
    las.write("predicted.las")
    run_cli("evaluate", "predicted.las", "--truth", "predicted.las", "--report", "report")
    layer = json.loads(Path("report/review.geojson").read_text())
    first, center = layer["features"][0], np.add(SCENE_ORIGIN[:2], (45, 15)) / unit
    assert first["properties"]["confidence"] == pytest.approx(30, abs=1) and first["properties"]["rank"] == 1
    assert [first["properties"][axis] for axis in "xy"] == pytest.approx(center, abs=0.01)
    centroid = np.mean(first["geometry"]["coordinates"][0][:4], 0)
    projected = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(*centroid) if crs else centroid
    assert projected == pytest.approx(center, abs=0.05) and ("crs" in layer) == (crs is None)


def test_a_report_without_ground_truth_has_class_fractions_and_no_scores(base):
    run_cli("predict", base, "-o", "out.las", "--truth", base, "--report", "report")
    assert "Accuracy against confidence" in ReportPage().text
    assert "report.html" in run_cli("predict", base, "-o", "out.las", "--report", "report", "--overwrite").stdout
    page, las = ReportPage(), laspy.read("out.las")
    for row in page.metrics["shares"]:
        is_class = las.classification == row["code"]
        assert (row["points"], row["share"]) == (is_class.sum(), pytest.approx(is_class.mean()))
        assert row["confidence"] == pytest.approx(las.confidence[is_class].mean() / 100)
    assert "oa" not in page.metrics and "accuracy was not measured" in page.text and "bundled" in page.text
    assert len(page.read_maps("Classes")) == len(page.read_maps("Confidence")) == 1
    assert sorted(os.listdir("report")) == ["metrics.json", "overview.png", "report.html", "review.geojson"]


def test_multispectral_reports_measure_each_channel(titan, titan_model):
    area = titan / "fused" / "area03.laz"
    run_cli("predict", area, "-o", "out.laz", "--model", titan_model, "--truth", area, "--report", "report")
    page, las = ReportPage(), laspy.read(area)
    channels = page.metrics["channels"]
    assert [row["hidden"] for row in channels] == [None, "MIR", "NIR", "Green"]
    assert channels[0]["changed"] == 0 and min(row["changed"] for row in channels[1:]) > 0
    assert channels[0]["oa"] == pytest.approx(page.metrics["oa"], abs=0.05)
    assert max(row["miou_lost"] for row in channels) > 0.01 and page.read_maps("False color")
    green = las.intensity_green[(las.classification == 11) & (las.intensity_green != -9999)]
    road = next(row for row in page.metrics["signatures"] if row["name"] == "Road")
    assert road["quartiles"]["Green"][1] == pytest.approx(np.median(green), rel=0.03)

    run_cli("evaluate", "out.laz", "--truth", area, "--report", "without")
    assert "channels" not in ReportPage("without").metrics and "--model" in ReportPage("without").text
    run_cli("evaluate", "out.laz", "--truth", area, "--report", "with", "--model", titan_model)
    assert ReportPage("with").metrics["channels"] == channels


def test_distant_sites_get_separate_maps_and_failures_are_listed():
    write_tiles("tiles", [(0, 0), (24, 0), (90_000, 5000)])
    Path("tiles/bad.las").write_bytes(b"LASF")
    os.mkdir("truth"), shutil.copy("tiles/tile0.las", "truth")
    result = invoke_cli("predict", "tiles", "-o", "out", "--truth", "truth", "--report", "out/report")
    page = ReportPage("out/report")
    assert result.status == 1 and "Not classified: tiles/bad.las" in page.text
    assert [round(image.shape[1] / image.shape[0]) for image in page.read_maps("Classes")] == [2, 1]
    assert len(page.read_maps("Truth")) == 1 and "3 of the 4 files have no truth" in result.stderr


def test_a_resumed_run_and_a_cluster_report_on_every_file():
    distributed = pytest.importorskip("distributed")
    write_tiles("tiles", [(0, 0), (24, 0), (0, 24)])
    arguments = ("predict", "tiles", "--truth", "tiles", "--report", "report")
    run_cli(*arguments, "-o", "out")
    expected = ReportPage().metrics
    os.remove("out/tile1.las")
    assert run_cli(*arguments, "-o", "out", "--resume", "--json").json["skipped"] == 2
    resumed = ReportPage().metrics
    with distributed.LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
        run_cli(*arguments, "-o", "cluster", "--overwrite", "--scheduler", cluster.scheduler_address)
    for metrics in (resumed, ReportPage().metrics):
        assert all(metrics[key] == expected[key] for key in ("matrix", "shares", "review", "files"))


def test_the_report_of_random_classes_is_small():
    rng, count = np.random.default_rng(0), int(1.2 * MAX_SAMPLE_POINTS)
    xyz = rng.uniform(0, (400, 400, 30), (count, 3))
    for name in ("predicted.las", "truth.las"):
        write_scene(name, {"xyz": xyz, "classification": rng.choice(np.uint8([1, 2, 3, 5, 6, 9]), count)})
    run_cli("evaluate", "predicted.las", "--truth", "truth.las", "--report", "report")
    assert sum(path.stat().st_size for path in Path("report").iterdir()) < 5e6
    assert np.sum(ReportPage().metrics["matrix"]) == count and "a sample of" in ReportPage().text


def test_the_sample_is_bounded_for_any_survey():
    budgets = allocate_sample_budgets([500, *[10**9] * 5000])
    assert sum(budget.point_count for budget in budgets) <= MAX_SAMPLE_POINTS and budgets[0].point_count > 200
    assert sum(budget.detail_fraction > 0 for budget in budgets) == MAX_DETAILED_FILES


@pytest.mark.parametrize("count", [0, 1, 30])
def test_reports_of_nearly_empty_clouds(count):
    write_scene("few.las", select_points(generate_scene(), slice(count)))
    run_cli("predict", "few.las", "-o", "out.las", "--report", "report", *(["--truth", "few.las"] if count else []))
    assert sum(row["points"] for row in ReportPage().metrics["shares"]) == count


def test_an_outlier_does_not_shrink_the_map():
    points = generate_scene()
    points["xyz"][0, :2] = -300_000
    run_cli("evaluate", write_scene("a.las", points), "--truth", "a.las", "--report", "report")
    (truth,) = ReportPage().read_maps("Truth")
    assert has_color(truth, 15, 20, CLASS_COLORS[6])


def test_a_report_of_a_piped_cloud(base):
    result = run_cli_process("predict", "-", "-o", "-", "--truth", "-", "--report", "report", input=base.read_bytes())
    predicted = laspy.read(io.BytesIO(result.stdout)).classification
    assert ReportPage().metrics["oa"] == np.mean(predicted == laspy.read(base).classification)


def test_class_and_file_names_are_escaped():
    names = ["=1+1", "<b>Forêt</b> {{7*7}}", "a;@SUM(1)"]
    entries = (f'[[class]]\ncode = {code}\nname = "{name}"\n' for code, name in zip((2, 5, 6), names))
    Path("map.toml").write_text("".join(entries), "utf-8")
    name = write_scene('<i onclick="x">\'&amp;.las', generate_scene())
    run_cli("evaluate", name, "--truth", name, "--classes", "map.toml", "--report", "report")
    page = ReportPage()
    assert all(text in page.text for text in (name, *names))
    assert (
        not any("onclick" in attributes for _, attributes in page.tags) and len(page.read_maps("Truth: map of <i")) == 1
    )
    with open("report/confusion.csv", encoding="utf-8-sig") as table:
        assert next(csv.reader(table))[1:] == ["'" + names[0], "'" + names[1], names[2]]


def test_the_directory_is_validated_before_work_starts(base):
    arguments = ("predict", base, "-o", "out.las", "--report")
    os.mkdir("existing"), Path("existing/metrics.json").write_text("existing"), Path("existing/notes.txt").touch()
    assert "metrics.json: exists" in assert_cli_error(*arguments, "existing")
    assert "does not exist" in assert_cli_error(*arguments, "missing/report")
    assert "is a file" in assert_cli_error(*arguments, "existing/notes.txt")
    assert "directory of its own" in assert_cli_error(*arguments, "out.las", status=2)
    assert not Path("out.las").exists() and Path("existing/metrics.json").read_text() == "existing"
    run_cli("evaluate", base, "--truth", base, "--report", "existing", "--overwrite")
    assert Path("existing/notes.txt").exists() and ReportPage("existing").metrics["oa"] == 1


@pytest.mark.parametrize("name", ["report.html", "metrics.json", "overview.png", "confusion.csv"])
def test_resume_refuses_an_edited_or_foreign_report_file(name):
    write_scene("tile.las", generate_scene(24, roof=(4, 4, 12, 10)))
    arguments = ("predict", "tile.las", "-o", "out.las", "--report", "report")
    run_cli(*arguments)
    with open(f"report/{name}", "ab") as stream:
        stream.write(b"edited")
    assert f"{name}: exists" in assert_cli_error(*arguments, "--resume")
    assert Path("report", name).read_bytes().endswith(b"edited")
    run_cli(*arguments, "--resume", "--overwrite")
    assert ReportPage().metrics["shares"] and not Path("report/confusion.csv").exists()


def test_resume_refuses_a_directory_with_a_foreign_page(base):
    os.mkdir("report"), Path("report/report.html").write_text("minutes of a meeting")
    assert "--overwrite" in assert_cli_error("predict", base, "-o", "out.las", "--report", "report", "--resume")
    assert Path("report/report.html").read_text() == "minutes of a meeting" and not Path("out.las").exists()


def test_class_map_patterns_ignore_the_directories_above_the_truth():
    os.makedirs("nl_project/truth")
    path = write_scene("nl_project/truth/fr_1.las", generate_scene(24, roof=(4, 4, 12, 10)))
    Path("map.toml").write_text(
        '[[group]]\nfiles = ["nl_*"]\nignore = [6]\n[[group]]\nfiles = ["fr_*"]\nignore = [5]\n'
    )
    scores = run_cli("evaluate", path, "--truth", "nl_project/truth", "--classes", "map.toml", "--json").json
    assert [row["code"] for row in scores["classes"]] == [2, 6]


def test_a_report_has_no_absolute_path(tmp_path):
    project = tmp_path / "confidential client"
    project.mkdir()
    write_tiles(project / "tiles", [(0, 0), (24, 0)])
    (project / "tiles" / "bad.las").write_bytes(b"LASF")
    model = shutil.copy(BUNDLED_MODEL_PATH, project / "town.safetensors")
    options = (f"--truth={project / 'tiles'}", "--model", model, "--report", project / "report")
    assert invoke_cli("predict", project / "tiles", f"-o{project / 'out'}", *options).status == 1
    page = ReportPage(project / "report")
    assert page.metrics["inputs"] == ["tile0.las", "tile1.las"] and page.metrics["model"] == "town.safetensors"
    assert "Not classified: bad.las" in page.text
    for path in (project / "report").iterdir():
        assert b"confidential" not in path.read_bytes() and tmp_path.name.encode() not in path.read_bytes()


def test_training_writes_a_report_beside_the_model(titan_model):
    page = ReportPage(titan_model.with_name("titan-report"))
    record = json.loads(titan_model.with_suffix(".json").read_text())
    assert page.metrics["history"] == record["history"] and page.metrics["matrix"] == record["validation"]["matrix"]
    for expected_text in (
        "Loss",
        "Validation mIoU",
        "learning_rate",
        "area02.laz",
        "lidarseg train --data",
        "held-out",
    ):
        assert expected_text in page.text


def test_training_reports_on_its_test_files_and_preserves_foreign_files(base):
    Path("short.toml").write_text("steps = 2\n")
    write_scene("test.las", generate_scene(30, seed=1))
    arguments = ("train", "--data", base, "--epochs", 2, "--config", "short.toml", "-o", "m.safetensors")
    Path("m.json").write_text("{}")
    assert "m.json: exists" in assert_cli_error(*arguments)
    os.remove("m.json")
    trained = run_cli(*arguments, "--test", "test.las", "--report", "report", "--json").json
    page = ReportPage()
    assert page.metrics["matrix"] == trained["test"]["matrix"] and trained["test"]["files"][0]["file"] == "test.las"
    assert page.read_maps("Errors") and len(page.metrics["history"]) == 2 and not Path("m-report").exists()


def test_a_browser_opens_the_page_without_errors_or_requests(titan, titan_model, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("no Chromium on PATH")
    area = titan / "fused" / "area03.laz"
    run_cli("predict", area, "-o", "out.las", "--model", titan_model, "--truth", area, "--report", "report")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--enable-logging=stderr", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")

    def read_console_errors(page):
        command = [browser, *flags, f"--user-data-dir={page.with_suffix('')}-profile", page.as_uri()]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
        assert "Confusion matrix" in result.stdout
        return re.findall(r".*:CONSOLE.*", result.stderr)

    # The page's policy forbids every request, and the browser reports each one that it blocks.
    page, control = tmp_path / "report" / "report.html", tmp_path / "control.html"
    assert read_console_errors(page) == []
    control.write_bytes(page.read_bytes().replace(b"</main>", b'<img src="report/overview.png"></main>'))
    assert "Content Security Policy" in read_console_errors(control)[0]


def test_a_real_tile(corpus):
    tile = corpus / "als" / "test" / "nl_amsterdam_1.laz"
    run_cli("predict", tile, "-o", "out.laz", "--truth", tile, "--report", "report")
    assert ReportPage().metrics["oa"] == np.mean(
        laspy.read("out.laz").classification == laspy.read(tile).classification
    )
    assert ReportPage().read_maps("Errors") and Path("report/review.geojson").exists()
