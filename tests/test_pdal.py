"""Input formats that are read through PDAL."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
from pipeline_support import PASS_THROUGH, write_pipeline
from support import assert_cli_error, compute_agreement, generate_scene, read_classification, run_cli, write_scene

from lidarseg.core.errors import LidarsegError
from lidarseg.io import pdal
from lidarseg.io.las.piped import repair_piped_las
from lidarseg.io.las.reader import LasFile
from lidarseg.io.view_fields import create_view, find_lost_fields
from lidarseg.io.views import save_view

PDAL_EXECUTABLE = Path(sys.executable).with_name("pdal")


def sort_by_position(path):
    las = laspy.read(path)
    return np.lexsort(np.round([las.z, las.y, las.x], 4))


def convert_to_las(source):
    pdal.convert_pdal_source_to_las(Path(source), Path("converted.las").absolute())
    return laspy.read("converted.las")


def test_ply_and_las_give_equal_predictions(base, base_labels):
    pdal.execute_pdal_stages(
        [str(base), {"type": "writers.ply", "filename": "it's a [cloud].ply", "storage_mode": "little endian"}]
    )
    run_cli("predict", "it's a [cloud].ply", "-o", "out.laz", "--model", "bundled")
    out, source = laspy.read("out.laz"), laspy.read(base)
    assert np.abs(out.xyz - source.xyz).max() < 1e-8
    assert np.array_equal(out.intensity, source.intensity)
    assert compute_agreement("out.laz", base_labels) > 0.999


def test_ply_keeps_fine_coordinates_and_fields_that_las_cannot_hold():
    rng = np.random.default_rng(0)
    table = np.c_[rng.uniform(0, 50, (100, 3)) + np.array([5e5, 4e6, 0]), rng.uniform(0, 1, (100, 2))]
    fields = "".join(f"property double {name}\n" for name in ("x", "y", "z", "intensity", "score"))
    np.savetxt(
        "a.ply", table, "%.17g", header=f"ply\nformat ascii 1.0\nelement vertex 100\n{fields}end_header", comments=""
    )
    las = convert_to_las("a.ply")
    assert np.abs(las.xyz - table[:, :3]).max() < 1e-7
    assert np.array_equal(las["source_intensity"], table[:, 3]) and np.array_equal(las["score"], table[:, 4])
    assert np.corrcoef(las.intensity, table[:, 3])[0, 1] > 0.9999


def test_local_coordinates_are_not_taken_for_degrees():
    view = np.rec.fromarrays(generate_scene(20)["xyz"].T, names=list("XYZ"))
    pdal.execute_pdal_stages(
        [{"type": "writers.ply", "filename": "a.ply", "storage_mode": "little endian"}], [np.asarray(view)]
    )
    assert run_cli("info", "a.ply", "--json").json["points"] == len(view)
    assert np.abs(convert_to_las("a.ply").x - view["X"]).max() < 1.01e-5


def test_e57(base):
    if not hasattr(pdal.load().Reader, "e57"):
        assert "libpdal-e57" in assert_cli_error("info", write_scene("a.las") and Path("a.las").rename("a.e57"))
        return
    pdal.execute_pdal_stages([str(base), {"type": "writers.e57", "filename": "a.e57", "double_precision": True}])
    las, source = convert_to_las("a.e57"), laspy.read(base)
    assert np.abs(las.xyz - source.xyz).max() < 1e-6
    assert np.corrcoef(las.intensity, source.intensity)[0, 1] > 0.999


def test_ept(base, base_labels):
    source = laspy.read(base)
    for directory in ("ept-data", "ept-hierarchy"):
        Path(directory).mkdir()
    source.write("ept-data/0-0-0-0.laz")
    Path("ept-hierarchy/0-0-0-0.json").write_text(json.dumps({"0-0-0-0": len(source)}))
    minimum = np.floor(source.header.mins) - 1
    schema = [{"name": a, "type": "signed", "size": 4, "scale": 0.001, "offset": o} for a, o in zip("XYZ", minimum)]
    sizes = {"Intensity": 2, "ReturnNumber": 1, "NumberOfReturns": 1, "Classification": 1}
    schema += [{"name": name, "type": "unsigned", "size": size} for name, size in sizes.items()]
    bounds = [*minimum, *(minimum + 64)]
    metadata = {"bounds": bounds, "boundsConforming": bounds, "dataType": "laszip", "hierarchyType": "json"}
    metadata |= {"points": len(source), "schema": schema, "span": 128, "version": "1.0.0"}
    Path("ept.json").write_text(json.dumps(metadata | {"srs": {"wkt": source.header.parse_crs().to_wkt()}}))
    run_cli("predict", "ept.json", "-o", "out.las", "--model", "bundled")
    assert laspy.read("out.las").header.parse_crs().to_epsg() == 32617
    assert compute_agreement("out.las", base_labels) > 0.999


def test_pipeline_as_source_writes_nothing_itself(base, base_labels):
    Path("source.json").write_text(json.dumps([str(base), {"type": "filters.decimation", "step": 1}, "side.las"]))
    run_cli("predict", "source.json", "-o", "out.las", "--model", "bundled")
    assert compute_agreement("out.las", base_labels) == 1
    assert not Path("side.las").exists()
    Path("plain.json").write_text(json.dumps([str(base)]))
    assert run_cli("info", "plain.json", "--json").json["points"] == len(base_labels)
    assert base.exists()


def test_input_of_a_source_pipeline_is_refused_as_an_output():
    before = write_scene(Path("a.las")).read_bytes()
    Path("source.json").write_text(json.dumps(["a.las", {"type": "filters.decimation", "step": 9}]))
    assert "also an input" in assert_cli_error("predict", "source.json", "-o", "a.las", "--overwrite")
    assert Path("a.las").read_bytes() == before


@pytest.mark.parametrize(("name", "cause"), [("a.ply", "PDAL"), ("a.doc", "extension"), ("a.json", "JSON")])
def test_unreadable_files_are_named(name, cause):
    Path(name).write_text("not a point cloud\n")
    assert name in (message := assert_cli_error("info", name)) and cause in message


def test_without_pdal(base, monkeypatch):
    monkeypatch.setitem(sys.modules, "pdal", None)
    pdal.load.cache_clear()
    Path("a.ply").write_text("ply\n")
    assert "conda install -c conda-forge python-pdal" in assert_cli_error("info", "a.ply")
    assert "python-pdal" in assert_cli_error("run", "denoise", base, "-o", "out.laz")
    run_cli("run", "normalize", base, "-o", "out.copc.laz")
    assert laspy.read("out.copc.laz").header.point_count == len(read_classification(base))


def test_only_one_module_imports_pdal():
    sources = (Path(__file__).parents[1] / "lidarseg").rglob("*.py")
    import_statement = re.compile(r"^\s*(import|from) pdal\b", re.MULTILINE)
    assert [path.name for path in sources if import_statement.search(path.read_text())] == ["pdal.py"]


def test_copc_and_las_give_equal_predictions(base, base_labels):
    pdal.execute_pdal_stages([str(base), {"type": "writers.copc", "filename": "a.copc.laz", "forward": "all"}])
    run_cli("predict", "a.copc.laz", "-o", "out.laz", "--model", "bundled")
    assert (
        compute_agreement(
            read_classification("out.laz")[sort_by_position("out.laz")], base_labels[sort_by_position(base)]
        )
        > 0.999
    )


@pytest.mark.parametrize("options", [[], ["compression=true"], ["compression=true", "minor_version=2", "format=1"]])
def test_las_that_pdal_wrote_to_a_pipe_is_repaired(base, options):
    options = [f"--writers.las.{option}" for option in options]
    for name in ("file.las", "STDOUT"):
        piped = subprocess.run(
            [PDAL_EXECUTABLE, "translate", base, name, "-w", "las", *options], capture_output=True
        ).stdout
    Path("piped.las").write_bytes(piped)
    assert (
        repair_piped_las(Path("piped.las"), lambda: Path("repaired.las")).read_bytes() == Path("file.las").read_bytes()
    )
    assert repair_piped_las(Path("file.las"), None) == Path("file.las")
    Path("truncated.las").write_bytes(piped[:-500])
    if not any(piped[94:100]):
        with pytest.raises(LidarsegError, match="truncated"):
            repair_piped_las(Path("truncated.las"), None)


def test_real_files_round_trip_through_pdal(corpus):
    """Every file that PDAL reads keeps all its values when its view is saved."""
    checked_count = 0
    for path in sorted((corpus / "formats").glob("*.la[sz]")):
        try:
            cloud = LasFile(path)
            view = pdal.execute_pdal_stages(
                [{"type": "readers.las", "filename": str(path), "use_eb_vlr": True}]
            ).arrays[0]
        except (LidarsegError, IndexError):  # PDAL rejects it, or it has no points
            continue
        save_view(view, Path("copy.las"), [cloud.layout])
        copy = LasFile(Path("copy.las"))
        assert (copy.point_count, copy.layout.point_format) == (cloud.point_count, cloud.layout.point_format), path.name
        if cloud.point_count:
            before, after = (np.concatenate(list(c.iter_chunks())) for c in (cloud, copy))
            scalar_fields = [e.name for e in cloud.layout.extras if not e.dtype.shape]
            if find_lost_fields(view, [cloud.layout]):  # which a pipeline warns of
                continue
            for field in (*cloud.layout.standard_format.dimension_names, *scalar_fields):
                assert np.array_equal(
                    cloud.get_field_values(before, field), copy.get_field_values(after, field), True
                ), (path.name, field)
        checked_count += 1
    assert checked_count >= 19


def write_ply(path, columns, property_type="double"):
    properties = "".join(f"property {property_type} {name}\n" for name in columns)
    rows = np.column_stack(list(columns.values()))
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(rows)}\n{properties}end_header\n"
    Path(path).write_bytes(header.encode() + rows.astype({"double": "<f8", "float": "<f4"}[property_type]).tobytes())
    return path


def write_e57(path, xyz, **dimensions):
    view = create_view({**dict(zip("XYZ", xyz.T)), **dimensions})
    pdal.execute_pdal_stages([{"type": "writers.e57", "filename": path, "double_precision": True}], [view])
    return path


@pytest.mark.parametrize("uses_pipeline", [False, True])
def test_cloudcompare_scalar_fields_become_las_fields(uses_pipeline):
    expected = {
        "scalar_Intensity": ("intensity", [700, 1200]),
        "scalar_Classification": ("classification", [2, 6]),
        "scalar_Return_Number": ("return_number", [1, 2]),
        "scalar_NumberOfReturns": ("number_of_returns", [2, 2]),
        "scalar_Gps_Time": ("gps_time", [10.5, 11.25]),
        "scalar_Point_Source_ID": ("point_source_id", [3, 4]),
        "scalar_User_Data": ("user_data", [9, 8]),
        "scalar_Withheld_Flag": ("withheld", [0, 1]),
        "scalar_intensity_mir": ("intensity_mir", [0.5, 2.5]),
        "scalar_Roughness": ("scalar_Roughness", [0.25, 0.75]),
    }
    columns = {"x": [0, 9], "y": [0, 9], "z": [1, 2], "scalar_Scan_Angle_Rank": [-12, 6]}
    write_ply("a.ply", columns | {name: values for name, (_, values) in expected.items()}, "float")
    if uses_pipeline:
        run_cli("run", write_pipeline("a.ply", PASS_THROUGH, "out.las"))
    las = laspy.read("out.las") if uses_pipeline else convert_to_las("a.ply")
    assert {field: list(las[field]) for field, _ in expected.values()} == dict(expected.values())
    assert list(las.scan_angle) == [-2000, 1000]


def test_fractional_intensities_and_colors_have_one_scale_in_every_file():
    columns = {"x": [0, 9], "y": [0, 9], "z": [1, 2], "scalar_Intensity": [10.25, 300.75], "red": [0.2, 0.4]}
    las = convert_to_las(write_ply("a.ply", columns))
    assert (list(las.intensity), list(las.source_intensity)) == ([10, 301], [10.25, 300.75])
    assert list(las.red) == [13107, 26214]


@pytest.mark.parametrize("name", ["a.e57", "a.ply", "a.pcd"])
def test_invalid_records_are_left_out_and_counted(name):
    xyz = generate_scene(10)["xyz"] + (1000, 2000, 0)
    is_invalid = np.arange(len(xyz)) % 8 == 0
    xyz[is_invalid] = 0 if name == "a.e57" else np.nan
    if name == "a.e57":
        write_e57(name, xyz, Omit=is_invalid.astype(np.uint8))
    elif name == "a.ply":
        write_ply(name, dict(zip("xyz", xyz.T)))
    else:
        header = f"VERSION 0.7\nFIELDS x y z\nSIZE 8 8 8\nTYPE F F F\nCOUNT 1 1 1\nWIDTH {len(xyz)}\nHEIGHT 1\n"
        header += f"VIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(xyz)}\nDATA binary\n"
        Path(name).write_bytes(header.encode() + xyz.tobytes())
    expected_warning = f"{name}: 100 of 800 records have no valid position"
    assert expected_warning in run_cli("predict", name, "-o", "out.las", "--model", "bundled").stderr
    assert np.allclose(laspy.read("out.las").xyz, xyz[~is_invalid], rtol=0, atol=1e-3)
    assert expected_warning in run_cli("run", write_pipeline(name, PASS_THROUGH, "copy.las")).stderr
    assert len(laspy.read("copy.las")) == 700
    if name != "a.ply":  # which reaches PDAL's own writers as PDAL reads it, since it may be a mesh
        run_cli("run", write_pipeline(name, "out.csv"))
        assert len(Path("out.csv").read_text().splitlines()) == 1 + 700


def test_small_e57_scan_is_in_meters():
    xyz = np.random.default_rng(0).uniform((2, 3, 0), (2.4, 3.4, 0.3), (500, 3))
    run_cli("predict", write_e57("a.e57", xyz), "-o", "out.las", "--model", "bundled")
    run_cli("run", write_pipeline("a.e57", "copy.las"))
    for output in ("out.las", "copy.las"):
        assert run_cli("info", output, "--json").json["points"] == len(xyz)
        assert np.abs(laspy.read(output).xyz - xyz).max() < 1.01e-5


def test_loading_pdal_finds_proj_without_changing_the_environment():
    write_scene("source.las", generate_scene(5), version="1.2", point_format=1)
    script = """
import os
from lidarseg.io.pdal import load
before = dict(os.environ)
pdal = load()
reprojection = pdal.Filter.reprojection(out_srs="EPSG:32618")
(pdal.Reader("source.las") | reprojection | pdal.Writer("a.las", minor_version=2, dataformat_id=1)).execute()
assert os.environ == before
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PROJ_", "GDAL_"))}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert laspy.read("a.las").header.parse_crs().to_epsg() == 32618
