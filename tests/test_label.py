"""`label`: vector and raster layers, height awareness, options, counts and refusals."""

import http.server
import json
import threading
from pathlib import Path

import laspy
import numpy as np
import pyogrio.raw
import pyproj
import pytest
import rasterio
import shapely
from support import (
    SCENE_ORIGIN,
    assert_cli_error,
    generate_scene,
    read_classification,
    run_cli,
    select_points,
    write_scene,
)

import lidarseg
from lidarseg.io.las.reader import LasFile
from lidarseg.io.vector_layers import VectorLayer, write_vector_layers
from lidarseg.labels.strata import find_missed_roofs

SCENE = generate_scene()
X, Y, _ = SCENE["xyz"].T
TRUE_CODES = SCENE["classification"]
ROOF = shapely.box(10, 10, 30, 24)
UNDER_TREE = shapely.box(38, 38, 52, 52)
OPEN_GROUND = shapely.box(40, 5, 50, 15)
FOOT = 0.3048
FLAT = ("--stratum", "all")  # skips the model where a test is not about height


def write_layer(path, geometries, crs=32617, name="features", **attributes):
    """Write geometries that are given in the scene's coordinates."""
    moved = shapely.transform(geometries, lambda xy: xy + SCENE_ORIGIN[:2])
    transformer = pyproj.Transformer.from_crs(32617, crs, always_xy=True)
    moved = shapely.transform(moved, transformer.transform, interleaved=False)
    write_vector_layers(Path(path), [VectorLayer(name, "Unknown", moved, attributes)], f"EPSG:{crs}")
    return path


def write_raster(path, pixels, nodata=None):
    """Write 1 m pixels over the scene, indexed by (band, y, x) from the south-west."""
    transform = rasterio.Affine(1, 0, SCENE_ORIGIN[0], 0, -1, SCENE_ORIGIN[1] + 60)
    with rasterio.open(
        path, "w", "GTiff", 60, 60, len(pixels), "EPSG:32617", transform, pixels.dtype, nodata
    ) as dataset:
        dataset.write(pixels[:, ::-1])
    return path


def get_mask(geometry):
    return shapely.intersects_xy(geometry, X.round(3), Y.round(3))


def label_scene(cloud, *options):
    run_cli("label", cloud, "-o", "out.las", "--overwrite", *options)
    return read_classification("out.las")


def test_features_label_only_the_points_at_their_height(base):
    geometries = [UNDER_TREE, ROOF.buffer(3), UNDER_TREE]
    write_layer("samples.gpkg", geometries, Class=["ROAD", " building", "Tree"])
    result = run_cli("label", base, "-o", "out.las", "--layer", "samples.gpkg", "--classes", "titan", "--json").json
    codes = read_classification("out.las")
    for code, true_code, geometry in ((11, 2, UNDER_TREE), (6, 6, ROOF), (5, 5, UNDER_TREE)):
        expected = (true_code == TRUE_CODES) & get_mask(geometry)
        assert np.mean(codes[expected] == code) > 0.95
        assert np.mean(expected[codes == code]) > 0.99
    assert not codes[~get_mask(shapely.union_all(geometries))].any()
    assert [(row["feature"], row["class"], row["points"]) for row in result["features"]] == [
        (fid, code, np.sum(codes == code)) for fid, code in ((1, 11), (2, 6), (3, 5))
    ]
    assert result["classes"] == {str(code): np.sum(codes == code) for code in (5, 6, 11)}
    assert {definition.name for definition in LasFile(Path("out.las")).classes} >= {"Grass", "Tree", "Powerline"}


def test_footprint_skips_an_overhanging_crown():
    scene = generate_scene(roof=(25, 34, 45, 56))
    crown = select_points(SCENE, (TRUE_CODES == 5) & (X < 45))
    crown["xyz"] = crown["xyz"] + (0, 0, 5)
    scene = {name: np.concatenate([scene[name], crown[name]]) for name in scene}
    write_layer("footprint.gpkg", [shapely.box(25, 34, 45, 56)])
    codes = label_scene(write_scene("cloud.las", scene), "--layer", "footprint.gpkg", "--class", 6)
    assert np.mean(codes[scene["classification"] == 6] == 6) > 0.95
    assert np.mean(codes[scene["classification"] == 5] == 6) < 0.02


def test_roof_taken_for_ground_is_found_and_ground_in_the_footprint_is_not():
    is_ground = TRUE_CODES != 5
    columns = [np.full(len(X), 2), np.ones(len(X)), get_mask(ROOF.buffer(2) | OPEN_GROUND)]
    rows = np.column_stack([SCENE["xyz"], *columns]).astype(np.float32)[is_ground]
    assert np.array_equal(find_missed_roofs(rows, len(rows)), TRUE_CODES[is_ground] == 6)


def test_options_bind_to_their_layer_and_later_layers_win(base):
    line, point = shapely.LineString([(0, 10), (60, 10)]), shapely.Point(45, 10)
    write_layer("lines.gpkg", [line])
    write_layer("areas.geojson", [OPEN_GROUND], crs=4326, kind=[3])
    write_layer("points.gpkg", [point], crs=3857)
    layers = ["--layer", "lines.gpkg", "--class", "road", "--buffer", 2, "--layer", "areas.geojson", "--field", "kind"]
    codes = label_scene(base, *FLAT, *layers, "--layer", "points.gpkg", "--class", 2, "--buffer", 1)
    expected = np.select([np.hypot(X - 45, Y - 10) < 1, get_mask(OPEN_GROUND), np.abs(Y - 10) < 2], [2, 3, 11], 0)
    assert np.sum(codes != expected) <= 3  # points within rounding of an edge
    paired = label_scene(
        base, *FLAT, "--layer", "lines.gpkg", "--layer", "points.gpkg", "--class", 11, "--class", 2, "--buffer", 1
    )
    assert set(paired[np.hypot(X - 45, Y - 10) < 0.9]) == {2}
    assert set(paired[(np.abs(Y - 10) < 0.9) & (X < 40)]) == {11}


def test_buffer_is_in_meters_for_a_cloud_in_feet():
    crs = pyproj.CRS("+proj=utm +zone=17 +datum=WGS84 +units=ft")
    write_scene("feet.las", SCENE | {"xyz": SCENE["xyz"] / FOOT}, corner=np.divide(SCENE_ORIGIN, FOOT), crs=crs)
    write_layer("lines.gpkg", [shapely.LineString([(0, 30), (60, 30)])])
    codes = label_scene("feet.las", *FLAT, "--layer", "lines.gpkg", "--class", 11, "--buffer", 3)
    assert np.sum((codes == 11) != (np.abs(Y - 30) < 3)) <= 3


def test_raster_with_a_lookup_table_is_aware_of_height(base):
    pixels = np.full((1, 60, 60), 2, np.uint16)  # a legend's value, which the table omits
    pixels[0, 38:52, 38:52], pixels[0, 10:24, 10:30], pixels[0, :3] = 311, 111, 999
    Path("legend.csv").write_text("value,class\n311,Tree\n111,6\n999,road\n")
    write_raster("cover.tif", pixels, nodata=999)
    result = run_cli("label", base, "-o", "out.las", "--layer", "cover.tif", "--lookup", "legend.csv")
    assert "have no class and label nothing: 2" in result.stderr
    assert np.mean(read_classification("out.las") == np.where(TRUE_CODES == 2, 0, TRUE_CODES)) > 0.99


@pytest.mark.parametrize(
    "table",
    [
        "dark asphalt,road\n7,grass\n",
        "\ufeffLegend;\r\n\r\nValue;Class\r\nDark_Asphalt; 11\r\n7.0;GRASS\r\n;\r\n",
        '# legend\nclass\tnote\tvalue\nroad\tpaved\t"dark asphalt"\n3\t\t07\n',
    ],
)
def test_lookup_table_dialects(base, table):
    write_layer("areas.gpkg", [OPEN_GROUND, ROOF, UNDER_TREE], **{"class": ["dark asphalt", "7", "tree"]})
    Path("legend.csv").write_bytes(table.encode())
    codes = label_scene(base, *FLAT, "--layer", "areas.gpkg", "--lookup", "legend.csv")
    assert np.array_equal(codes, np.select(list(map(get_mask, (OPEN_GROUND, ROOF, UNDER_TREE))), [11, 3, 5], 0))


def test_every_layer_of_a_geopackage_is_read_unless_one_is_named(base):
    boxes = shapely.transform([OPEN_GROUND, ROOF], lambda xy: xy + SCENE_ORIGIN[:2])
    layers = [VectorLayer(name, "Polygon", [box], {"class": [name]}) for name, box in zip(("soil", "building"), boxes)]
    write_vector_layers(Path("both.gpkg"), layers, "EPSG:32617")
    assert set(label_scene(base, *FLAT, "--layer", "both.gpkg")) == {0, 2, 6}
    assert set(label_scene(base, *FLAT, "--layer", "both.gpkg:building")) == {0, 6}
    assert "did you mean 'soil'" in assert_cli_error("label", base, "-o", "x.las", "--layer", "both.gpkg:soill")


def test_irregular_features(base):
    bow_tie = shapely.Polygon([(0, 30), (10, 40), (10, 30), (0, 40)])
    with_hole = OPEN_GROUND.difference(shapely.box(43, 8, 47, 12))
    geometries = [bow_tie, shapely.GeometryCollection([shapely.MultiPolygon([with_hole])]), None, ROOF]
    write_layer("areas.gpkg", geometries, **{"class": [3.0, 11.0, 2.0, np.nan]})
    codes = label_scene(base, *FLAT, "--layer", "areas.gpkg")
    assert np.array_equal(codes, np.select([get_mask(shapely.make_valid(bow_tie)), get_mask(with_hole)], [3, 11], 0))


def test_survey_keeps_noise_and_other_fields_and_resumes():
    Path("tiles").mkdir()
    scene = SCENE | {"classification": np.where(np.arange(len(X)) % 100 == 0, 7, TRUE_CODES).astype(np.uint8)}
    for name, mask in (("west", X < 20), ("east", X >= 20)):
        write_scene(f"tiles/{name}.laz", select_points(scene, mask), version="1.2", point_format=1)
    write_layer("areas.gpkg", [OPEN_GROUND], **{"class": [64]})
    options = {"layer": lidarseg.LabelLayer("areas.gpkg", stratum="all"), "resume": True}
    assert [result.status for result in lidarseg.label("tiles", "out", **options).files] == ["done", "done"]
    expected = np.select([scene["classification"] == 7, get_mask(OPEN_GROUND)], [7, 64], 0)
    assert np.array_equal(read_classification("out/east.laz"), expected[X >= 20])
    assert np.array_equal(read_classification("out/west.laz"), expected[X < 20])
    assert np.array_equal(laspy.read("out/east.laz").intensity, SCENE["intensity"][X >= 20])
    assert lidarseg.label("tiles", "out", **options).as_dict()["skipped"] == 2
    Path("areas.gpkg").unlink()
    write_layer("areas.gpkg", [ROOF], **{"class": [64]})
    assert lidarseg.label("tiles", "out", **options).as_dict()["done"] == 2


def test_layer_that_misses_the_cloud_is_refused_with_both_extents(base):
    write_layer("far.gpkg", [shapely.box(1000, 2000, 1010, 2010)], **{"class": [2]})
    message = assert_cli_error("label", base, "-o", "out.las", "--layer", "far.gpkg")
    assert "x 501000 to 501010, y 4802000 to 4802010" in message
    assert "x 500000 to 500060, y 4800000 to 4800060" in message
    assert not Path("out.las").exists()


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        (["--layer", "typo.gpkg"], 1, "'raod' is not a class name; did you mean 'road'?"),
        (["--layer", "typo.gpkg", "--field", "clas"], 1, "did you mean 'class'?"),
        (["--layer", "typo.gpkg", "--lookup", "first.csv"], 1, "line 1: 'rod' is not a class name"),
        (["--layer", "typo.gpkg", "--lookup", "twice.csv"], 1, "line 2: the value 'A' is given two classes"),
        (["--layer", "line.gpkg", "--class", 11], 1, "give --buffer"),
        (["--layer", "line.gpkg", "--layer", "typo.gpkg", "--class", 6], 1, "line.gpkg: has no field 'class'"),
        (["--layer", "line.gpkg", "--class", 256], 2, "not a class code"),
        (["--layer", "line.gpkg", "--class", 11, "--buffer", "nan"], 2, "--buffer must be above 0"),
        (["--layer", "rgb.tif"], 1, "has 3 bands"),
        (["--layer", "twice.csv"], 1, "has no features with geometry"),
        (["--layer", "damaged.gpkg"], 1, "cannot be read"),
        (["--layer", "missing.gpkg"], 1, "does not exist"),
    ],
)
def test_invalid_layers_are_refused(base, options, status, expected):
    write_layer("typo.gpkg", [ROOF], **{"class": ["raod"]})
    write_layer("line.gpkg", [ROOF.boundary])
    write_raster("rgb.tif", np.ones((3, 60, 60), np.uint8))
    Path("first.csv").write_text("raod,rod\nlawn,grass\n")
    Path("twice.csv").write_text("a,road\nA,grass\n")
    Path("damaged.gpkg").write_bytes(Path("typo.gpkg").read_bytes()[:5000])
    assert expected in assert_cli_error("label", base, "-o", "out.las", *options, status=status)
    assert not Path("out.las").exists()


def test_remote_sources_are_not_read(base):
    requests = []

    class RecordingHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/layer"
        Path("raster.vrt").write_text(
            f'<VRTDataset rasterXSize="60" rasterYSize="60"><GeoTransform>{SCENE_ORIGIN[0]},1,0,{SCENE_ORIGIN[1]},0,1'
            f'</GeoTransform><VRTRasterBand dataType="Byte" band="1"><SimpleSource><SourceFilename>/vsicurl/{url}.tif'
            "</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
        )
        Path("vector.vrt").write_text(
            f'<OGRVRTDataSource><OGRVRTLayer name="a"><SrcDataSource>{url}.geojson</SrcDataSource></OGRVRTLayer>'
            "</OGRVRTDataSource>"
        )
        try:
            messages = [
                assert_cli_error("label", base, "-o", "x.las", "--layer", n) for n in (url, "raster.vrt", "vector.vrt")
            ]
        finally:
            server.shutdown()
    assert "is not a local file" in messages[0]
    assert not requests


def test_geojson_without_a_crs_in_projected_coordinates(base):
    geometry = shapely.geometry.mapping(shapely.transform(ROOF, lambda xy: xy + SCENE_ORIGIN[:2]))
    Path("plain.geojson").write_text(json.dumps({"type": "Feature", "properties": {"class": 6}, "geometry": geometry}))
    assert np.array_equal(label_scene(base, *FLAT, "--layer", "plain.geojson") == 6, get_mask(ROOF))


def test_csv_points_with_an_unreadable_row(base):
    Path("points.csv").write_text("X;Y;Class\n500045,5;4800010;Road\nn/a;4800020;soil\n")
    result = run_cli("label", base, "-o", "out.las", *FLAT, "--layer", "points.csv", "--buffer", 2)
    assert "1 features have no readable geometry and label nothing; the first is feature 2" in result.stderr
    assert np.sum((read_classification("out.las") == 11) != (np.hypot(X - 45.5, Y - 10) < 2)) <= 2


@pytest.mark.parametrize("name", ["areas.shp", "areas.shp.zip", "areas.kml", "areas.fgb"])
def test_other_formats_label_a_cloud_in_degrees(name):
    to_degrees = pyproj.Transformer.from_crs(32617, 4326, always_xy=True).transform
    xyz = np.column_stack([*to_degrees(X + SCENE_ORIGIN[0], Y + SCENE_ORIGIN[1]), SCENE["xyz"][:, 2]])
    corner = np.append(xyz[0, :2].round(2), 0)
    write_scene("degrees.las", SCENE | {"xyz": xyz - corner}, corner=corner, crs=4326, scale=(1e-8, 1e-8, 0.001))
    wkb = shapely.to_wkb(shapely.transform([ROOF], lambda xy: xy + SCENE_ORIGIN[:2]))
    driver = {"kml": "KML", "fgb": "FlatGeobuf"}.get(name.rpartition(".")[2], "ESRI Shapefile")
    values = [np.array(["Building"], object)]
    pyogrio.raw.write(name, wkb, values, ["name"], driver=driver, geometry_type="Polygon", crs="EPSG:32617")
    codes = label_scene("degrees.las", *FLAT, "--layer", name, "--field", "name")
    assert np.sum((codes == 6) != get_mask(ROOF)) <= 3
