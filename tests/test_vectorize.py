"""`vectorize`: footprints and conductor spans on generated scenes with known geometry."""

from pathlib import Path

import numpy as np
import pyogrio
import pyogrio.raw
import pyproj
import pytest
import shapely
from PIL import Image
from support import SCENE_ORIGIN, assert_cli_error, run_cli, select_points, write_scene

from lidarseg.products.catenary import Catenary, fit_catenary
from lidarseg.products.regularization import regularize_outline
from lidarseg.products.spans import extract_spans

FOOT = 0.3048
# The scene's origin lies 32 m east of a cell corner, so the block crosses the cell edge at x = 96.
L_SHAPE = shapely.affinity.rotate(shapely.box(10, 10, 34, 20) | shapely.box(10, 10, 20, 34), 25)
BLOCK = shapely.box(70, 10, 120, 50) - shapely.box(85, 22, 105, 38)
TRAPEZOID = shapely.Polygon([(15, 45), (45, 45), (35, 58), (15, 58)])
SHED = shapely.box(50, 10, 52.5, 12.5)
SKYLIGHT = shapely.box(73, 14, 80, 20)  # returns nothing
BUILDING_HEIGHTS = {L_SHAPE: 6.0, BLOCK: 12.0, TRAPEZOID: 4.0, SHED: 2.5}

SUPPORT_X = (5.0, 65.0, 125.0, 185.0)
WIRE_Y, WIRE_HEIGHT, CATENARY_CONSTANT = (9.0, 10.0, 11.0), 12.0, 300.0
SAG = CATENARY_CONSTANT * (np.cosh(30 / CATENARY_CONSTANT) - 1)
TREE_TOP, ROOF_HEIGHT = (95.0, 9.0, 8.5), 5.0


def generate_town(density=8):
    rng = np.random.default_rng(0)
    x, y = rng.uniform((0, 0), (130, 64), (130 * 64 * density, 2)).T
    heights = np.select([shapely.contains_xy(outline, x, y) for outline in BUILDING_HEIGHTS], BUILDING_HEIGHTS.values())
    xyz = np.column_stack([x, y, heights + rng.normal(0, 0.02, len(x))])
    town = {"xyz": xyz, "classification": np.where(heights > 0, 6, 2).astype(np.uint8)}
    return select_points(town, ~shapely.contains_xy(SKYLIGHT, x, y))


def generate_wire(rng, y, point_count=400):
    x = rng.uniform(SUPPORT_X[0], SUPPORT_X[-1], point_count)
    from_middle = (x - SUPPORT_X[0]) % 60 - 30
    z = WIRE_HEIGHT - SAG + CATENARY_CONSTANT * (np.cosh(from_middle / CATENARY_CONSTANT) - 1)
    return np.column_stack([x, np.full(point_count, y), z]) + rng.normal(0, 0.03, (point_count, 3))


def generate_corridor(tree_top=TREE_TOP):
    """Three conductors with three spans each, a tree under the second span and a roof under the third."""
    rng = np.random.default_rng(0)
    ground = np.column_stack([rng.uniform((0, 0), (190, 20), (8000, 2)), np.zeros(8000)])
    roof = np.column_stack([rng.uniform((150, 5), (160, 15), (500, 2)), np.full(500, ROOF_HEIGHT)])
    crown = np.vstack([tree_top, tree_top + rng.uniform((-1, -1, -3), (1, 1, -0.2), (300, 3))])
    wires = np.concatenate([generate_wire(rng, y) for y in WIRE_Y])
    wire_codes = np.where(rng.random(len(wires)) < 0.05, 5, 14)  # some are misclassified as vegetation
    codes = np.concatenate([np.repeat([2, 6, 5], [len(ground), len(roof), len(crown)]), wire_codes])
    return {"xyz": np.concatenate([ground, roof, crown, wires]), "classification": codes.astype(np.uint8)}


def read_layer(path, layer=None, unit=1.0):
    """Return the geometries in the scene's coordinates, and the attributes."""
    metadata, _, wkb, values = pyogrio.raw.read(path, layer=layer)
    geometries = shapely.transform(shapely.from_wkb(wkb), lambda xyz: xyz * unit - SCENE_ORIGIN, include_z=True)
    return geometries, dict(zip(metadata["fields"], values))


def write_buffered_tiles(scene, edges):
    Path("tiles").mkdir()
    x = scene["xyz"][:, 0]
    for index, (start, stop) in enumerate(zip([-np.inf, *edges], [*edges, np.inf])):
        write_scene(f"tiles/{index}.laz", select_points(scene, (x > start - 3) & (x < stop + 3)))
    return "tiles"


def write_scene_in_feet(scene, crs):
    return write_scene("feet.las", scene | {"xyz": scene["xyz"] / FOOT}, corner=np.divide(SCENE_ORIGIN, FOOT), crs=crs)


def compute_iou(first, second):
    return (first & second).area / (first | second).area


def assert_same_layers(first_path, second_path, layer):
    (first, first_attributes), (second, second_attributes) = (
        read_layer(first_path, layer),
        read_layer(second_path, layer),
    )
    assert len(first) == len(second) > 0
    assert shapely.equals_exact(first, second, 1e-3).all()
    for name, values in first_attributes.items():
        np.testing.assert_allclose(second_attributes[name], values, atol=2e-3)


def test_footprints_are_straight_and_measured():
    town = generate_town()
    result = run_cli("vectorize", "buildings", write_scene("town.las", town), "-o", "out.gpkg", "--preview", "--json")
    assert result.json["layers"] == {"buildings": 3}
    assert pyogrio.read_info("out.gpkg", layer="buildings")["crs"] == "EPSG:32617"
    footprints, attributes = read_layer("out.gpkg")
    for outline in (L_SHAPE, BLOCK, TRAPEZOID):
        index = np.argmax([compute_iou(outline, footprint) for footprint in footprints])
        footprint = footprints[index]
        assert footprint.is_valid
        assert compute_iou(footprint, outline) > 0.95
        assert shapely.get_num_coordinates(footprint) == shapely.get_num_coordinates(outline.simplify(0.01))
        assert attributes["area_m2"][index] == pytest.approx(footprint.area, abs=0.01)
        assert attributes["ground_z"][index] == pytest.approx(SCENE_ORIGIN[2], abs=0.03)
        assert attributes["height_m"][index] == pytest.approx(BUILDING_HEIGHTS[outline], abs=0.08)
        assert attributes["point_count"][index] == pytest.approx(
            shapely.contains_xy(outline, town["xyz"][:, :2]).sum(), rel=0.01
        )
    image = np.asarray(Image.open("out.png"))
    assert image.shape[1] / image.shape[0] == pytest.approx(130 / 64, rel=0.01)
    assert 0.002 < np.mean(image.sum(axis=2) == 0) < 0.05  # the outlines

    assert run_cli("vectorize", "buildings", "town.las", "-o", "all.gpkg", "--min-area", 3, "--json").json[
        "layers"
    ] == {"buildings": 4}
    run_cli("vectorize", "buildings", write_buffered_tiles(town, [20, 90]), "-o", "tiles.gpkg")
    assert_same_layers("out.gpkg", "tiles.gpkg", "buildings")


def test_buildings_in_feet_and_geojson_without_an_epsg_code():
    crs = pyproj.CRS("+proj=utm +zone=17 +datum=WGS84 +units=ft")
    cloud = write_scene_in_feet(generate_town(4), crs)
    run_cli("vectorize", "buildings", cloud, "-o", "out.gpkg")
    footprints, attributes = read_layer("out.gpkg", unit=FOOT)
    index = attributes["area_m2"].argmax()
    assert pyproj.CRS(pyogrio.read_info("out.gpkg")["crs"]).axis_info[0].unit_conversion_factor == FOOT
    assert compute_iou(footprints[index], BLOCK) > 0.95
    assert attributes["area_m2"][index] == pytest.approx(BLOCK.area, rel=0.03)
    assert attributes["ground_z"][index] == pytest.approx(SCENE_ORIGIN[2] / FOOT, abs=0.1)
    assert attributes["height_m"][index] == pytest.approx(12, abs=0.1)

    assert "WGS 84" in run_cli("vectorize", "buildings", cloud, "-o", "out.geojson").stderr
    centroid = shapely.from_wkb(pyogrio.raw.read("out.geojson")[2][index]).centroid
    xy = pyproj.Transformer.from_crs(4326, 32617, always_xy=True).transform(centroid.x, centroid.y)
    assert np.subtract(xy, SCENE_ORIGIN[:2]) == pytest.approx((95, 30), abs=0.2)


@pytest.mark.parametrize("seed", range(5))
def test_regularized_outlines_are_valid_and_close(seed):
    rng = np.random.default_rng(seed)
    blob = shapely.MultiPoint(rng.normal(0, 1.5, (60, 2)).cumsum(axis=0)).convex_hull.buffer(3)
    outline = max(shapely.get_parts(blob - shapely.MultiPoint(rng.normal(0, 8, (9, 2))).buffer(2)), key=shapely.area)
    result = regularize_outline(outline, 0.5)
    assert result.geom_type == "Polygon"
    assert result.is_valid
    assert compute_iou(result, outline) > 0.88


def test_spans_have_their_sag_and_clearances():
    corridor = generate_corridor()
    run_cli("vectorize", "wires", write_scene("line.las", corridor), "-o", "out.gpkg", "--preview")
    lines, spans = read_layer("out.gpkg", "wires")
    assert len(lines) == 9
    assert spans["sag_m"] == pytest.approx(SAG, abs=0.15)
    assert spans["ground_clearance_m"] == pytest.approx(WIRE_HEIGHT - SAG, abs=0.03)
    x, y = shapely.get_coordinates(shapely.centroid(lines)).T
    is_middle = np.abs(x - 95) < 1
    assert spans["support_count"].tolist() == np.where(is_middle, 2, 1).tolist()
    assert spans["span_m"][is_middle] == pytest.approx(60, abs=0.6)
    assert spans["building_clearance_m"][x > 130] == pytest.approx(WIRE_HEIGHT - SAG - ROOF_HEIGHT, abs=0.03)
    over_tree = is_middle & (np.abs(y - TREE_TOP[1]) < 0.1)
    assert spans["vegetation_clearance_m"][over_tree] == pytest.approx(WIRE_HEIGHT - SAG - TREE_TOP[2], abs=0.03)
    assert spans["vegetation_clearance_m"][~is_middle].min() > 25

    points, encroachments = read_layer("out.gpkg", "encroachments")
    crown = corridor["xyz"][(corridor["classification"] == 5) & (corridor["xyz"][:, 2] <= TREE_TOP[2])]
    distances = np.hypot(np.abs(crown[:, 1, None] - WIRE_Y).min(axis=1), WIRE_HEIGHT - SAG - crown[:, 2])
    assert np.sum(distances < 2.97) <= len(points) <= np.sum(distances < 3.03)
    assert shapely.get_z(points).max() == pytest.approx(TREE_TOP[2])
    assert set(encroachments["span_id"]) <= set(spans["span_id"][is_middle])
    assert (np.asarray(Image.open("out.png")) == (255, 0, 0)).all(axis=2).any()

    run_cli("vectorize", "wires", write_buffered_tiles(corridor, [40, 95]), "-o", "tiles.gpkg")
    assert_same_layers("out.gpkg", "tiles.gpkg", "wires")
    assert_same_layers("out.gpkg", "tiles.gpkg", "encroachments")


def test_vegetation_that_touches_a_wire_is_an_encroachment_in_feet():
    cloud = write_scene_in_feet(generate_corridor(tree_top=(95.0, 9.0, WIRE_HEIGHT - SAG)), crs=2222)
    run_cli("vectorize", "wires", cloud, "-o", "out.geojson", "--clearance", 1)
    assert pyogrio.read_info("out.geojson")["crs"] == "EPSG:2222"
    lines, spans = read_layer("out.geojson", unit=FOOT)
    assert shapely.get_coordinates(lines, include_z=True)[:, 2].min() == pytest.approx(WIRE_HEIGHT - SAG, abs=0.05)
    assert np.nanmin(spans["vegetation_clearance_m"]) < 0.05
    assert 0.9 < read_layer("out_encroachments.geojson")[1]["distance_m"].max() <= 1


def test_spans_survive_gaps_bundles_and_outliers():
    rng = np.random.default_rng(1)
    wires = np.concatenate([generate_wire(rng, y, 600) for y in (10.0, 10.4)])
    visible = wires[(np.abs(wires[:, 0] - 90) > 10) & (np.abs(wires[:, 0] - 125) > 4)]
    spans, _ = extract_spans(np.concatenate([visible, rng.uniform((0, 0, 0), (190, 20, 15), (150, 3))]))
    assert [span.curve.sag for span in spans] == pytest.approx([SAG] * 6, abs=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_catenary_fit_and_distances_match_a_dense_curve(seed):
    rng = np.random.default_rng(seed)
    angle, slope = rng.uniform(0, 2 * np.pi), rng.uniform(-0.5, 0.5)
    curve = Catenary(np.array([5e5, 5e6, 300]), np.array([np.cos(angle), np.sin(angle)]), slope, 1 / 400, 0, -120, 120)
    dense = curve.sample_points(0.02)
    fitted = fit_catenary(dense[::50])
    assert 1 / fitted.curvature == pytest.approx(400, rel=0.005)
    points = dense[rng.integers(len(dense), size=20)] + rng.normal(0, 5, (20, 3))
    expected = np.linalg.norm(points[:, None] - dense, axis=2).min(axis=1)
    assert fitted.measure_distances(points) == pytest.approx(expected, abs=0.03)


def test_return_of_a_conductor_too_short_to_fit_is_no_encroachment():
    corridor = generate_corridor()
    drop = np.linspace((30, 12, 9.5), (30, 16, 9), 5)
    codes = np.append(corridor["classification"], [14, 5, 14, 14, 14]).astype(np.uint8)
    write_scene("line.las", {"xyz": np.concatenate([corridor["xyz"], drop]), "classification": codes})
    run_cli("vectorize", "wires", "line.las", "-o", "out.gpkg")
    assert shapely.get_x(read_layer("out.gpkg", "encroachments")[0]).min() > TREE_TOP[0] - 1


def test_scattered_wire_points_give_empty_layers():
    town = generate_town(1)
    town["classification"][::2000] = 14
    result = run_cli("vectorize", "wires", write_scene("town.las", town), "-o", "out.gpkg", "--preview", "--json")
    assert result.json["layers"] == {"wires": 0, "encroachments": 0}
    assert pyogrio.list_layers("out.gpkg").tolist() == [["wires", "LineString Z"], ["encroachments", "Point Z"]]


def test_invalid_calls_are_refused():
    town = generate_town(1)
    write_scene("town.las", town)
    write_scene("raw.las", town, classification=1)
    write_scene("other_zone.las", town, crs=32618)
    Path("taken_encroachments.geojson").write_text("kept")
    for arguments, status, expected in [
        (
            ["buildings", "raw.las", "-o", "out.gpkg"],
            1,
            "no building points (class 6); classify the points first with 'lidarseg predict'",
        ),
        (["wires", "town.las", "-o", "out.gpkg"], 1, "no wire points"),
        (["buildings", "town.las", "other_zone.las", "-o", "out.gpkg"], 1, "another CRS"),
        (["wires", "town.las", "-o", "taken.geojson"], 1, "taken_encroachments.geojson: exists"),
        (["buildings", "town.las", "-o", "out.shp"], 2, ".gpkg or .geojson"),
        (["buildings", "town.las", "-o", "out.gpkg", "--min-area", "nan"], 2, "--min-area"),
        (["wires", "town.las", "-o", "out.gpkg", "--clearance", 0], 2, "--clearance"),
    ]:
        assert expected in assert_cli_error("vectorize", *arguments, status=status)
    assert not list(Path().glob("out*"))
