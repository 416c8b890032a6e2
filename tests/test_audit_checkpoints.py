"""`audit --checkpoints`, and the forms in which surveyors save the table."""

from pathlib import Path

import numpy as np
import pytest
from report_page import ReportPage
from support import SCENE_ORIGIN, assert_cli_error, generate_scene, run_cli, write_scene

from lidarseg.core.errors import FileError
from lidarseg.io.checkpoint_table import read_checkpoint_table

POSITIONS = np.array([(5.0, 5.0), (35.5, 8.25), (8.0, 33.0), (20.0, 17.0)])  # the last is under the roof
ERRORS = np.array([0.1, -0.2, 0.0, 0.6])


def generate_checkpoints(unit=1.0):
    """Return rows of x, y and z that lie `ERRORS` meters below the scene's ground plane."""
    z = 0.05 * POSITIONS[:, 0] + 0.02 * POSITIONS[:, 1] - ERRORS
    return np.column_stack([POSITIONS, z]) / unit + SCENE_ORIGIN


def write_table(header, row_template, rows):
    lines = [row_template.format(number=number, x=x, y=y, z=z) for number, (x, y, z) in enumerate(rows, 1)]
    Path("checkpoints.csv").write_text("\n".join([header, *lines] if header else lines) + "\n", "utf-8")
    return "checkpoints.csv"


@pytest.fixture
def delivery():
    return write_scene("delivery.las", generate_scene(40))


@pytest.mark.parametrize(("crs", "unit"), [(32617, 1), (2222, 0.3048)])
def test_the_statistics_are_those_of_the_known_errors(crs, unit):
    points = generate_scene(40)
    write_scene("delivery.las", points | {"xyz": points["xyz"] / unit}, crs=crs)
    rows = [*generate_checkpoints(unit), np.add(SCENE_ORIGIN, 5000)]
    table = write_table("name,x,y,z,cover", "<P{number}>,{x},{y},{z},open", rows)
    result = run_cli("audit", "delivery.las", "--checkpoints", table, "--report", "report", "--json")
    checkpoints = result.json["checkpoints"]
    assert [point["error_m"] for point in checkpoints["points"][:4]] == pytest.approx(ERRORS, abs=0.04)
    assert checkpoints["rmse_m"] == pytest.approx(np.sqrt(np.mean(ERRORS**2)), abs=0.02)
    assert checkpoints["p95_m"] == pytest.approx(np.percentile(np.abs(ERRORS), 95), abs=0.04)
    assert (checkpoints["count"], checkpoints["outside_count"]) == (4, 1) and "outside the DTM" in result.stderr
    assert checkpoints["covers"][0]["cover"] == "open" and checkpoints["covers"][0]["rmse_m"] == checkpoints["rmse_m"]
    [finding] = [row for row in result.json["findings"] if row["kind"] == "checkpoint_error"]
    assert "above checkpoint <P4>" in finding["description"] and "<P4>" in ReportPage().text


def test_a_table_without_a_header_may_have_the_northing_first(delivery):
    table = write_table("", "{number},{y},{x},{z},nail", generate_checkpoints())
    checkpoints = run_cli("audit", delivery, "--checkpoints", table, "--json").json["checkpoints"]
    assert [point["error_m"] for point in checkpoints["points"]] == pytest.approx(ERRORS, abs=0.04)


def test_an_elevation_unit_in_the_header_is_converted(delivery):
    table = write_table("Easting,Northing,Elevation (ft)", "{x},{y},{z}", generate_checkpoints() / (1, 1, 0.3048))
    checkpoints = run_cli("audit", delivery, "--checkpoints", table, "--json").json["checkpoints"]
    assert checkpoints["mean_m"] == pytest.approx(ERRORS.mean(), abs=0.02)


def test_checkpoints_that_miss_the_clouds_are_refused(delivery):
    arguments = ("audit", delivery, "--report", "report", "--checkpoints")
    assert "exchanged" in assert_cli_error(*arguments, write_table("x,y,z", "{y},{x},{z}", generate_checkpoints()))
    assert "CRS" in assert_cli_error(*arguments, write_table("lon,lat,z", "-81.0,43.3,{z}", generate_checkpoints()))
    assert "missing.csv" in assert_cli_error(*arguments, "missing.csv") and not Path("report").exists()


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("", "{x} {y} {z}"),
        ("", "{number},{x},{y},{z}"),
        ("Point,Northing,Easting,Elevation,Description", "{number},{y},{x},{z},iron pin"),
        ("\N{BYTE ORDER MARK}Control survey\n\nID;X;Y;Z", "{number};{x};{y};{z}"),
        ("id\tE\tN\tH", "{number}\t{x}\t{y}\t{z}"),
    ],
)
def test_table_layouts(header, row_template):
    table = read_checkpoint_table(Path(write_table(header, row_template, generate_checkpoints())))
    assert pytest.approx(generate_checkpoints()) == table.xyz.T and table.names == ["1", "2", "3", "4"]


def test_spellings_of_a_cover_are_one_category():
    Path("checkpoints.csv").write_text("x,y,z,type\n1,2,3,Open\n4,5,6,OPEN.\n7,8,9,forest\n")
    assert read_checkpoint_table(Path("checkpoints.csv")).covers == ["open", "open", "forest"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,x,y,z\n", "no checkpoints"),
        ("name,x,y,z\nA,1,2,3\nB,1,2,\n", "line 3"),
        ("1.5,2.5,3.5,4.5\n", "add a header"),
        ("a,b,c\n1,2,3\n", "no x, y and z"),
    ],
)
def test_an_invalid_table_is_refused_with_its_cause(text, message):
    Path("checkpoints.csv").write_text(text)
    with pytest.raises(FileError, match=message):
        read_checkpoint_table(Path("checkpoints.csv"))
