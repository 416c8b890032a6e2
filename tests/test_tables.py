"""Text tables, .npy arrays and trajectories."""

import json
from pathlib import Path

import laspy
import numpy as np
import pytest
from support import (
    SCENE_ORIGIN,
    assert_cli_error,
    compute_agreement,
    generate_scene,
    read_classification,
    run_cli,
    run_cli_process,
    write_scene,
)

from lidarseg.core.errors import FileError
from lidarseg.geometry.partition import generate_covering_samples
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.reading import Reading
from lidarseg.io.tabular import npy, text
from lidarseg.io.tabular.trajectory import read_trajectory

CLEAN_TABLE = (
    "x,y,z,intensity\n500000.125,4800000.5,100.25,7\n500010.5,4800020.001,-1.5,1200\n500003.75,4800001.25,99.5,0\n"
)
EXPECTED_VALUES = np.loadtxt(CLEAN_TABLE.splitlines()[1:], delimiter=",")
DATA_ROWS = CLEAN_TABLE.partition("\n")[2]
TITAN_COLUMNS = "x,y,z,mir,nir,green,label"


def read_table(content, name="table.csv", **reading):
    """Convert a table as every command does, and read the result with laspy."""
    if isinstance(content, np.ndarray):
        np.save(name := "table.npy", content)
    elif content is not None:
        Path(name).write_bytes(content.encode())
    with CloudStore(Reading(**reading)) as store:
        return laspy.read(store.open_cloud(Path(name)).path)


def read_units(content, **reading):
    Path("table.csv").write_text(content)
    with CloudStore(Reading(**reading)) as store:
        coordinate_system = store.open_cloud(Path("table.csv")).coordinate_system
    return coordinate_system.horizontal, coordinate_system.vertical


def quote_cells(table):
    return "".join(",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in table.splitlines())


TABLE_VARIANTS = {
    "clean": CLEAN_TABLE,
    "semicolons and decimal commas": CLEAN_TABLE.replace(",", ";").replace(".", ","),
    "spaces and decimal commas": CLEAN_TABLE.replace(",", "  ").replace(".", ","),
    "quoted decimal commas": quote_cells(CLEAN_TABLE).replace(".", ","),
    "tabs": CLEAN_TABLE.replace(",", "\t"),
    "comma and space": CLEAN_TABLE.replace(",", ", "),
    "quoted": quote_cells(CLEAN_TABLE),
    "Windows": "\ufeff" + CLEAN_TABLE.upper().replace("\n", "\r\n"),
    "old Mac": CLEAN_TABLE.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN_TABLE.replace("\n", "\n\n,,,\n"),
    "title": "sep=,\nSurvey of 2024-05-01,,,\nTile,3,,\n\n" + CLEAN_TABLE,
    "empty last columns": CLEAN_TABLE.replace("\n", ",,\n"),
    "units": "Easting (m) Northing (m) Elevation [m] Intensity\nm m m -\n" + DATA_ROWS.replace(",", " "),
    "CloudCompare": "//X Y Z Intensity\n3\n" + DATA_ROWS.replace(",", " "),
    "NumPy": "# x y z intensity\n" + "".join(" ".join(f"{v:.18e}" for v in row) + "\n" for row in EXPECTED_VALUES),
    "CloudCompare scalar fields": CLEAN_TABLE.replace("intensity", "scalar_Intensity"),
    "comments": CLEAN_TABLE.replace("7\n", "7\n# second strip\nx,y,z,intensity\n"),
    "other order": "intensity,z,y,x\n" + "\n".join(",".join(line.split(",")[::-1]) for line in DATA_ROWS.split()),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
@pytest.mark.parametrize("chunk", [text.CHUNK_CHARACTERS, 16])
def test_format_variants_give_equal_values(variant, chunk, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", chunk)
    las = read_table(TABLE_VARIANTS[variant])
    assert np.allclose(np.c_[las.xyz, las.intensity], EXPECTED_VALUES, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (DATA_ROWS, "4 columns and no header"),
        ("a,b,c,d\n" + DATA_ROWS, "no x, y and z among its columns (a, b, c, d)"),
        ("x,y,z,X\n" + DATA_ROWS, "several columns that could be x"),
        (CLEAN_TABLE + "500001.5,48000", "line 5 has 2 columns where 4"),
        (CLEAN_TABLE + "1,2,3,4,5\n", "line 5 has 5 columns where 4"),
        (CLEAN_TABLE.replace("-1.5", ""), "line 3 has '' as 'z'"),
        (CLEAN_TABLE.replace("-1.5", "nan"), "line 3 has 'nan' as 'z'"),
        (CLEAN_TABLE.replace("500000.125", "#DIV/0!"), "line 2 has '#DIV/0!' as 'x'"),
        (CLEAN_TABLE.replace("500010.5", "#N/A"), "line 3 has '#N/A' as 'x'"),
        (CLEAN_TABLE.replace("1200", "bright"), "line 3 has 'bright' as 'intensity'"),
        (CLEAN_TABLE.replace("1200", '"1,200"'), "thousands separators"),
        (CLEAN_TABLE.replace(",", ";").replace(".", ",").replace("1200", "1.200"), "thousands separators"),
        (CLEAN_TABLE.replace(".", ","), "line 2 has 7 columns where 4"),
        ("x,y,z,classification\n" + DATA_ROWS, "name the column label"),
        ("x (mm),y (mm),z (mm),i\n" + DATA_ROWS, "convert it to meters"),
        ('x,y,z,name\n1,2,3,"two\nlines"\n', "line 3 has an unmatched quote"),
        ("x,y,z\n", "no points"),
        ("Some notes.\n", "not a table of points"),
        ("x,y,z,intensity\n4\n" + DATA_ROWS, "truncated"),
        (CLEAN_TABLE.encode("utf-16").decode("latin-1"), "UTF-16"),
    ],
)
def test_invalid_table_error_names_the_cause(content, cause):
    Path("bad.csv").write_bytes(content.encode("latin-1"))
    message = assert_cli_error("blocks", "bad.csv", "-o", "out.laz", "--method", "fps-knn")
    assert "bad.csv" in message and cause in message and not Path("out.laz").exists()


def test_columns_option_names_and_skips_columns():
    las = read_table("P1 " + DATA_ROWS.replace(",", " ").replace("\n5", "\nP2 5"), columns="_,Y,X,Z,echo width")
    assert np.allclose(np.c_[las.y, las.x, las.z, las["echo width"]], EXPECTED_VALUES, rtol=0, atol=1e-8)
    assert "--columns names 3" in assert_cli_error("info", "table.csv", "--columns", "x,y,z")
    assert "x, y and z" in assert_cli_error("info", "table.csv", "--columns", "x,y,i", status=2)
    assert "twice" in assert_cli_error("info", "table.csv", "--columns", "x,y,z,i,I", status=2)


def test_no_column_is_lost():
    long = "a name that is longer than LAS allows"
    las = read_table(
        f"X,Y,Z,R,G,B,Gps Time,ScanAngleRank,UserData,Intensity,{long} 1,{long} 2,nx\n"
        "1,2,3,255,0,9,400000.123456789,-12,300,0.25,1,2,0.1234567890123\n"
        "4,5,6,1,2,3,400001.5,6,1,1,3,4,\n"
    )
    assert (las.red[0], las.gps_time[0], las.scan_angle[0], las.source_user_data[0]) == (
        255,
        400000.123456789,
        -2000,
        300,
    )
    assert (list(las.intensity), list(las.source_intensity)) == ([16384, 65535], [0.25, 1])
    assert (las[long[:27]][1], las[long[:27] + "_2"][1], las.nx[0]) == (3, 4, 0.1234567890123) and np.isnan(las.nx[1])


@pytest.mark.parametrize("last", ["birch", ""])
def test_text_columns_are_encoded_in_the_output(last):
    Path("trees.csv").write_text(f'name;x;y;z;remarks\n#1;1,5;2,5;3,5;"oak; old, dead."\n#2;4,5;5,5;6,5;{last}\n')
    run_cli("predict", "trees.csv", "-o", "out.laz")
    las = laspy.read("out.laz")
    texts = json.loads(las.evlrs[0].record_data)
    assert [texts[f"{code:.0f}"] for code in (*las["name"], *las.remarks)] == ["#1", "#2", "oak; old, dead.", last]


def test_no_precision_is_lost():
    near = np.array([[636110.300003, 849345.050003, 512.139999], [636102.840012, 848968.800003, 427.919998]])
    far = np.r_[near, [near[0] + 50_000]]
    assert np.abs(read_table(near).xyz - near).max() < 1e-9
    assert np.array_equal(
        np.c_[read_table(far).source_x, read_table(far).source_y], far[:, :2]
    )  # 32 bits cannot hold these


def test_pts_with_several_scans():
    las = read_table("1\n1.5 2 3 -2000 1 2 3\n1\n4 5 6 100 4 5 6\n", "scans.pts")
    assert (list(las.intensity), list(las.source_intensity), list(las.blue)) == ([48, 2148], [-2000, 100], [3, 6])


def test_local_meters_are_distinguished_from_degrees():
    np.savetxt("local.xyz", generate_scene(size=20)["xyz"], "%.8f")
    run_cli("predict", "local.xyz", "-o", "out.laz")
    run_cli("predict", "out.laz", "-o", "again.laz")
    angles = "-80.5123456,43.4712345,300\n-80.5113456,43.4722345,300\n"
    with pytest.raises(FileError, match="look like degrees"):
        read_units(angles)
    assert read_units(angles, units="degrees") == read_units("lon,lat,height\n" + angles) == (0, 1)
    assert read_units(angles, units="m") == (1, 1)
    assert read_units("x (ft),y (ft),z (ft),i\n" + DATA_ROWS) == (0.3048, 0.3048)
    assert read_units("x_m,y_m,z_ft,i\n" + DATA_ROWS) == (1, 0.3048)


def export_csv(las, path, *fields):
    columns = np.column_stack([las.xyz, *(las[field] for field in fields)])
    np.savetxt(path, columns, "%.3f", ",", header=",".join(["X", "Y", "Z", *fields]), comments="")
    return path


def test_table_and_las_give_equal_predictions(base, base_labels):
    export_csv(laspy.read(base), "base.csv", "intensity", "return_number", "number_of_returns", "classification")
    run_cli("predict", "base.csv", "-o", "out.laz")
    assert compute_agreement("out.laz", base_labels) > 0.999
    scores = [run_cli("evaluate", "out.laz", "--truth", truth, "--json").json["matrix"] for truth in ("base.csv", base)]
    assert scores[0] == scores[1]


def test_reserved_codes_apply_to_classification_but_not_to_label():
    codes = np.resize(np.uint8([0, 2, 6, 7, 12, 18]), 800)
    las = laspy.read(
        write_scene("old.las", generate_scene(size=10), version="1.2", point_format=1, classification=codes)
    )
    export_csv(las, "las.csv", "classification")
    Path("own.csv").write_text(Path("las.csv").read_text().replace("classification", "Label"))

    def list_scored_codes(truth):
        return [entry["code"] for entry in run_cli("evaluate", "old.las", "--truth", truth, "--json").json["classes"]]

    assert list_scored_codes("las.csv") == list_scored_codes("old.las") == [2, 6]
    assert list_scored_codes("own.csv") == [0, 2, 6, 7, 12, 18]
    run_cli("predict", "own.csv", "-o", "out.las")
    assert np.array_equal(laspy.read("out.las").label, codes) and 12 not in read_classification("out.las")


def test_negative_labels_are_never_learned_as_a_class():
    Path("part.csv").write_text("x,y,z,label\n1,2,3,-1\n4,5,6,0\n7,8,9,1\n")
    assert "--label-field label" in run_cli("info", "part.csv").stderr
    scores = run_cli("evaluate", "part.csv", "--truth", "part.csv", "--label-field", "label", "--json").json
    assert scores["files"][0]["points"] == 2


def test_tables_on_standard_input():
    np.save("rows.npy", EXPECTED_VALUES[:, :3])
    for content in (CLEAN_TABLE.encode(), Path("rows.npy").read_bytes()):
        process = run_cli_process("blocks", "-", "-o", "-", "--method", "fps-knn", input=content)
        assert np.allclose(np.sort(laspy.read(process.stdout).x), np.sort(EXPECTED_VALUES[:, 0]), rtol=0)


def generate_area(seed=0):
    """In the column order of the 3DGTN paper's data: x, y, z, three bands and a label from 0."""
    points = generate_scene(size=60, density=3, seed=seed)
    label = np.searchsorted([2, 5, 6], points["classification"])
    noise = np.random.default_rng(seed).lognormal(0, 0.1, (len(label), 3))
    bands = np.array([[200, 60, 30], [40, 220, 20], [90, 90, 90]])[label] * noise
    return np.c_[points["xyz"] + SCENE_ORIGIN + [1000 * seed, 0, 0], bands, label].round(3)


def cut_blocks(rows, transform=None):
    blocks = np.stack([rows[s] for s in generate_covering_samples((rows[:, :3] - rows[0, :3]).astype("f4"), 4096)])
    if transform:
        blocks[..., :3] -= blocks[..., :3].mean(1, keepdims=True)
    if transform == "normalized":
        blocks[..., :3] /= np.linalg.norm(blocks[..., :3], axis=2).max(1)[:, None, None]
    return blocks.astype("f4") if transform else blocks


@pytest.mark.parametrize("transform", [None, "centered", "normalized"])
def test_overlapping_blocks_merge_into_the_source_area(transform):
    rows = generate_area()
    las = read_table(cut_blocks(rows, transform), columns=TITAN_COLUMNS)
    assert len(las) == len(rows)
    bands = np.c_[las.intensity_mir, las.intensity_nir, las.intensity_green]
    actual_order, expected_order = (np.lexsort(side.astype("f4").T) for side in (bands, rows[:, 3:6]))
    actual, expected = (xyz - xyz.mean(0) for xyz in (las.xyz[actual_order], rows[expected_order, :3]))
    scale = np.ptp(actual) / np.ptp(expected) if transform == "normalized" else 1
    assert 0.6 < scale < 1.5 and np.abs(actual / scale - expected).max() < 0.002
    assert np.array_equal(las.classification[actual_order], rows[expected_order, 6])


def test_centered_blocks_without_shared_points_are_separated():
    blocks = np.stack([cut_blocks(generate_area(seed), "centered")[0] for seed in range(3)])
    las = read_table(blocks, columns=TITAN_COLUMNS)
    assert np.array_equal(np.c_[las.source_x, las.source_y, las.source_z], blocks[..., :3].reshape(-1, 3))
    centers = las.xyz.reshape(3, -1, 3).mean(1)
    assert np.linalg.norm(centers - np.roll(centers, 1, 0), axis=1).min() > 200
    assert "3 pieces" in run_cli("info", "table.npy", "--columns", TITAN_COLUMNS).stderr


def test_invalid_npy_files_are_refused(monkeypatch):
    class PickleProbe:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    np.save("objects.npy", np.array([PickleProbe()]))
    assert "pickled" in assert_cli_error("info", "objects.npy") and not Path("unpickled").exists()
    np.save("flat.npy", np.zeros(9))
    assert "shape [9]" in assert_cli_error("info", "flat.npy")
    np.save("blocks.npy", np.ones((2, 64, 7)))
    assert TITAN_COLUMNS in assert_cli_error("info", "blocks.npy")
    Path("short.npy").write_bytes(Path("blocks.npy").read_bytes()[:-8])
    assert "truncated" in assert_cli_error("info", "short.npy")
    monkeypatch.setattr(npy, "MAX_BLOCK_FILE_ROWS", 100)
    assert "split it" in assert_cli_error("info", "blocks.npy", "--columns", TITAN_COLUMNS)


def test_titan_tables_and_blocks_train_predict_and_evaluate():
    Path("survey").mkdir()
    np.savetxt("survey/area1.txt", generate_area(0), "%.3f")
    np.save("survey/area2.npy", cut_blocks(generate_area(1), "centered"))
    np.savetxt("survey/area3.txt", generate_area(2), "%.3f")
    Path("survey/README.txt").write_text("Three areas.\n")
    Path("short.toml").write_text("steps = 80\nbatch = 2\n[network]\npoints = 1024\n")
    names = {2: "Soil", 5: "Tree", 6: "Building"}
    entries = (f'[[class]]\ncode = {code}\nname = "{names[code]}"\nmerge = [{n}]\n' for n, code in enumerate(names))
    Path("classes.toml").write_text("".join(entries))
    table = ("--columns", TITAN_COLUMNS, "--classes", "classes.toml", "--json")
    trained = run_cli(
        "train", "--data", "survey", *table, "--test", "area3*", "--config", "short.toml", "--epochs", 1
    ).json
    assert trained["test"]["oa"] > 0.95
    run_cli("predict", "survey", "-o", "out", "--columns", TITAN_COLUMNS)
    scores = run_cli("evaluate", "out", "--truth", "survey", *table).json
    assert [entry["name"] for entry in scores["classes"]] == list(names.values()) and scores["oa"] > 0.95
    assert [file["points"] for file in scores["files"]] == [10800] * 3


def test_read_trajectory():
    path = Path("track.csv")
    for content in (
        "10.5 1 2 3\n11.5 4 5 6\n",
        "\ufeffFlight 3\nID;Easting;Northing;Height;Roll;GpsTime\nA;1;2;3;0,1;10,5\n\nB;4;5;6;0,2;11,5\n",
    ):
        path.write_bytes(content.encode())
        assert read_trajectory(path).tolist() == [[10.5, 1, 2, 3], [11.5, 4, 5, 6]]
    for content, cause in (
        ("1 2 3 4 5\n2 2 3 4 5\n", "5 columns and no header"),
        ("x,y,z\n1,2,3\n", "names time"),
        ("time,lat,lon,alt\n1,2,3,4\n2,2,3,4\n", "degrees"),
        ("time,x,y,z\n1,2,3,4\n", "fewer than two"),
        ("time,x,y,z\n1,2,3,4\n,2,3,4\n", "line 3"),
    ):
        path.write_text(content)
        with pytest.raises(FileError, match=cause):
            read_trajectory(path)


def test_real_tables(corpus):
    directory = corpus / "formats"
    for name, skip, separator in (("autzen.pts", 1, None), ("header_crlf.txt", 1, ","), ("no_header.xyz", 0, None)):
        expected = np.loadtxt(directory / name, skiprows=skip, delimiter=separator)[:, :3]
        assert np.abs(read_table(None, directory / name).xyz - expected).max() < 1e-8
    assert "line 5 has 4 columns" in assert_cli_error("info", directory / "header_blank_lines.txt")
