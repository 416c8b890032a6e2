"""The packaged plugin in QGIS itself, headless. `make test-qgis` runs these tests in lidarseg's environment.

QGIS_RUN is the command prefix that enters QGIS's environment, such as `micromamba run -p .qgis`.
"""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import laspy
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image

import lidarseg
from lidarseg.schema.class_colors import CLASS_COLORS

INTEGRATION_DIRECTORY = Path(__file__).parents[1]
COMMAND_NAMES = ("fuse", "label", "train", "predict", "rasterize", "vectorize", "audit")
TIMEOUT_SECONDS = 900


class QgisInstallation:
    """A temporary QGIS profile in `directory`, with the plugin installed from its zip."""

    def __init__(self, directory):
        archive_path = directory / "plugin.zip"
        subprocess.run([sys.executable, INTEGRATION_DIRECTORY / "build_plugin.py", archive_path], check=True)
        self.plugins_directory = directory / "profiles" / "default" / "python" / "plugins"
        with zipfile.ZipFile(archive_path) as archive:
            archive.extractall(self.plugins_directory)
        self.environment = os.environ | {
            "QT_QPA_PLATFORM": "offscreen",
            "QGIS_CUSTOM_CONFIG_PATH": str(directory),
            "LIDARSEG_EXECUTABLE": str(Path(sys.executable).with_name("lidarseg")),
        }
        self.run_program("qgis_process", "plugins", "enable", "lidarseg_qgis")

    def run_program(self, *arguments, stdin=None, expects_failure=False, **variables):
        process = subprocess.run(
            [*shlex.split(os.environ.get("QGIS_RUN", "")), *map(str, arguments)],
            input=stdin,
            env=self.environment | variables,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert bool(process.returncode) == expects_failure, process.stdout + process.stderr
        return process

    def run_algorithm(self, name, **parameters):
        """Return the algorithm's outputs, with RESULT_JSON parsed."""
        request = json.dumps({"inputs": parameters}, default=str)
        process = self.run_program("qgis_process", "run", f"lidarseg:{name}", "-", stdin=request)
        outputs = json.loads(process.stdout)["results"]
        return outputs | {"RESULT_JSON": json.loads(outputs["RESULT_JSON"])}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def qgis(tmp_path_factory):
    return QgisInstallation(tmp_path_factory.mktemp("qgis"))


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    """Two simulated single-channel tiles with their true classes, in a directory whose name a shell would mangle."""
    directory = tmp_path_factory.mktemp("data") / "it's $HOME; tiles"
    lidarseg.simulate(directory, scanner="single", areas=2, size=80)
    return directory


@pytest.fixture(scope="session")
def channels(tmp_path_factory):
    """The three files of a simulated Titan area."""
    directory = tmp_path_factory.mktemp("titan") / "raw"
    lidarseg.simulate(directory, areas=1, size=50)
    return sorted(directory.glob("area01_c?.laz"))


def test_provider_lists_every_command(qgis):
    providers = json.loads(qgis.run_program("qgis_process", "list", "--json").stdout)["providers"]
    assert set(providers["lidarseg"]["algorithms"]) == {f"lidarseg:{name}" for name in COMMAND_NAMES}


def test_fuse(qgis, channels):
    qgis.run_algorithm("fuse", INPUTS=channels, OUTPUT="fused.copc.laz", METHOD="nearest", FALSE_COLOUR=True)
    fused = laspy.read("fused.copc.laz")
    assert len(fused) == sum(len(laspy.read(path)) for path in channels) and np.any(fused.red)


def test_label(qgis, tiles):
    source = laspy.read(tiles / "area01.laz")
    polygon = shapely.box(*source.header.mins[:2], *source.header.maxs[:2])
    crs = source.header.parse_crs().to_wkt()
    geometries, values = shapely.to_wkb([polygon]), [np.array([11])]
    pyogrio.raw.write("zones.gpkg", geometries, values, ["kind"], layer="roads", geometry_type="Polygon", crs=crs)
    parameters = {"INPUTS": [tiles / "area01.laz"], "LAYER": "zones.gpkg|layername=roads", "FIELD": "kind"}
    qgis.run_algorithm("label", OUTPUT="labeled.laz", STRATUM="all", **parameters)
    assert np.mean(laspy.read("labeled.laz").classification == 11) > 0.99


def test_train(qgis, tiles):
    Path("short.toml").write_text("steps = 3\n")
    outputs = qgis.run_algorithm("train", DATA=[tiles], OUTPUT="m.safetensors", EPOCHS=1, CONFIG="short.toml")
    assert outputs["RESULT_JSON"]["validation"]["epoch"] == 1
    assert lidarseg.predict(tiles / "area01.laz", "out.laz", model=outputs["OUTPUT"]).files[0].status == "done"


def test_predict_into_a_directory(qgis, tiles):
    outputs = qgis.run_algorithm("predict", INPUTS=[tiles], OUTPUT_DIRECTORY="out", MODEL="bundled", KEEP="6,14")
    assert (outputs["OUTPUT_DIRECTORY"], outputs["RESULT_JSON"]["done"]) == ("out", 2)
    source, output = (np.array(laspy.read(path / "area02.laz").classification) for path in (tiles, Path("out")))
    assert (source == 6).any() and (output[source == 6] == 6).all()


def test_rasterize(qgis, tiles):
    qgis.run_algorithm("rasterize", PRODUCT="dsm", INPUTS=[tiles / "area01.laz"], OUTPUT="dsm.tif", RESOLUTION=2.5)
    with rasterio.open("dsm.tif") as raster:
        assert raster.res == (2.5, 2.5) and raster.read(masked=True).count() > 900


def test_vectorize(qgis, tiles):
    outputs = qgis.run_algorithm("vectorize", PRODUCT="buildings", INPUTS=[tiles], OUTPUT="buildings.gpkg")
    assert pyogrio.read_info("buildings.gpkg")["features"] == outputs["RESULT_JSON"]["layers"]["buildings"] > 0


def test_failed_audit_still_returns_its_report(qgis, tiles):
    laspy.convert(laspy.read(tiles / "area01.laz"), point_format_id=1).write("legacy.laz")
    outputs = qgis.run_algorithm("audit", INPUTS=["legacy.laz"], REPORT="report", PROFILE="usgs")
    assert outputs["RESULT_JSON"]["passed"] is False  # the profile requires point format 6 or above
    assert "<html" in Path(outputs["REPORT_PAGE"]).read_text()
    assert "rank" in pyogrio.read_info("report/findings.gpkg")["fields"]


def test_errors_reach_the_user(qgis, tiles):
    Path("out.laz").write_text("existing")
    command = ("qgis_process", "run", "lidarseg:predict", "--", f"INPUTS={tiles / 'area01.laz'}", "OUTPUT=out.laz")
    assert "out.laz: exists" in qgis.run_program(*command, expects_failure=True).stderr
    assert "pip install" in qgis.run_program(*command, expects_failure=True, LIDARSEG_EXECUTABLE="absent").stderr
    assert Path("out.laz").read_text() == "existing"


def get_color_fraction(image_path, class_code):
    pixels = np.array(Image.open(image_path).convert("RGB"))
    return np.mean((pixels == list(bytes.fromhex(CLASS_COLORS[class_code][1:]))).all(axis=2))


def test_desktop_session(qgis, tiles):
    source_path = tiles / "area01.laz"
    script = Path(__file__).with_name("desktop_session.py")
    qgis.run_program("python", script, qgis.plugins_directory, source_path)
    session, source = json.loads(Path("session.json").read_text()), laspy.read(source_path)
    layers, crs = session["layers"], f"EPSG:{source.header.parse_crs().to_epsg()}"
    assert all(layer["is_valid"] and layer["crs"] == crs for layer in (*layers.values(), *session["wire_layers"]))
    assert (layers["cloud"]["provider"], layers["cloud"]["point_count"]) == ("copc", len(source))
    assert layers["cloud"]["legend"]["6"] == ["Building", CLASS_COLORS[6]]
    assert set(layers["labeled"]["legend"]) == {"0", "11"}
    assert layers["dtm"]["type"] == "QgsRasterLayer" and layers["buildings"]["feature_count"] > 0
    assert {layer["color"] for layer in session["wire_layers"]} == {CLASS_COLORS[14], CLASS_COLORS[5]}

    roof_fractions = [get_color_fraction(path, 6) for path in ("cloud.png", "landcover.png", "products.png")]
    assert min(roof_fractions) > 0.01 and max(roof_fractions) < 1.5 * min(roof_fractions)
    assert len(session["percentages"]) > 2 and session["percentages"] == sorted(session["percentages"])
    assert session["cancel_message"] and not Path("canceled.laz").exists()
