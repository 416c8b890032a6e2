"""Real files from many producers."""

import csv
import shutil
import subprocess

import laspy
import numpy as np
import pytest
from conftest import CORPUS
from raw_las import RawLas, assert_only_classified
from support import assert_cli_error, run_cli

CATALOG_PATH = CORPUS / "formats" / "files.tsv"
ROWS = list(csv.DictReader(CATALOG_PATH.read_text().splitlines(), delimiter="\t")) if CATALOG_PATH.exists() else []
FILES = {row["file"]: row for row in ROWS if row["file"].endswith((".las", ".laz"))}
REFUSED = {"v14_bad_header_ign.laz": "damaged header", "v14_pf7_degrees_no_intensity.las": "degrees"}


@pytest.mark.parametrize("name", [name for name in FILES if name not in REFUSED])
def test_predict_changes_only_the_classes(corpus, name):
    source, output = corpus / "formats" / name, "out" + name[-4:]
    run_cli("predict", source, "-o", output)
    if name == "v12_old_laszip.laz":  # laspy cannot read it, but its points are those of another sample
        uncompressed = RawLas.from_file(corpus / "formats" / "v12_pf3_no_crs_feet.las")
        assert np.array_equal(
            np.delete(RawLas.from_file(output).points, [15, 34], 1), np.delete(uncompressed.points, 15, 1)
        )
    else:
        assert_only_classified(source, output)
    assert len(laspy.read(output).points) == int(FILES[name]["points"])
    if FILES[name]["pdal_reads"].startswith("yes") and shutil.which("pdal"):
        subprocess.run(["pdal", "translate", output, "again.las"], check=True, capture_output=True)
        assert len(laspy.read("again.las").points) == int(FILES[name]["points"])


@pytest.mark.parametrize("name", REFUSED)
def test_an_unusable_file_is_refused(corpus, tmp_path, name):
    line = assert_cli_error("predict", corpus / "formats" / name, "-o", "out.laz")
    assert name in line and REFUSED[name] in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "horizontal", "vertical"),
    [
        ("v12_geokeys_units_mismatch.las", 1200 / 3937, 1200 / 3937),
        ("v12_us_survey_feet.las", 1200 / 3937, 1200 / 3937),
        ("v14_pf6_evlr_overlap.laz", 1200 / 3937, 1200 / 3937),
        ("v12_intl_feet.laz", 0.3048, 0.3048),
        ("v14_pf7_compound_mixed_units.las", 1, 1200 / 3937),
        ("v12_pf0_degrees.las", None, 1),
    ],
)
def test_info_reports_the_declared_units(corpus, name, horizontal, vertical):
    units = run_cli("info", corpus / "formats" / name, "--json").json["metres_per_unit"]
    assert units == pytest.approx({"horizontal": horizontal, "vertical": vertical, "assumed": False}, rel=1e-9)
