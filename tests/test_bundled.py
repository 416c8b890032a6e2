"""What the bundled model promises, on generated scenes and on a public test tile."""

from pathlib import Path

import laspy
import numpy as np
import pytest
from support import SCENE_ORIGIN, generate_scene, read_classification, run_cli, select_points, write_scene

from lidarseg.io.model_file import BUNDLED_MODEL_PATH

GROUND, VEGETATION, BUILDING, LOW_NOISE, WATER, WIRE, TOWER, DECK, HIGH_NOISE = 2, 5, 6, 7, 9, 14, 15, 17, 18


def predict_codes(points, **fields):
    run_cli("predict", write_scene("in.las", points, classification=0, **fields), "-o", "out.las", "--overwrite")
    return read_classification("out.las")


def assert_classified(points, min_recall=0.9, **fields):
    """Assert the recall of each class of the scene, counting all vegetation as one, and that no rare class is added."""
    predicted, truth = predict_codes(points, **fields), points["classification"]
    predicted = np.where(np.isin(predicted, (3, 4)), VEGETATION, predicted)
    recalls = {int(code): np.mean(predicted[truth == code] == code) for code in np.unique(truth)}
    assert min(recalls.values()) > min_recall, recalls
    assert not np.isin(predicted, np.setdiff1d([WATER, WIRE, TOWER, DECK], truth)).any()


def append_points(points, xyz, code, **fields):
    added = select_points(points, np.arange(len(xyz)))
    added["xyz"] = xyz
    for name, value in {"classification": code, "return_number": 1, "number_of_returns": 1, **fields}.items():
        added[name][:] = value
    return {name: np.concatenate([points[name], added[name]]) for name in points}


def generate_bare_ground(size, density):
    """Return level ground without intensity or return numbers."""
    xyz = np.random.default_rng(3).uniform(0, [size, size, 0.08], (int(size * size * density), 3))
    return {"xyz": xyz, "classification": np.full(len(xyz), GROUND, np.uint8)}


def test_the_model_is_small_and_writes_asprs_codes():
    assert BUNDLED_MODEL_PATH.stat().st_size <= 5_000_000
    codes = [row["code"] for row in run_cli("info", "bundled", "--json").json["classes"]]
    assert codes == [*range(1, 8), WATER, WIRE, TOWER, DECK, HIGH_NOISE]


@pytest.mark.parametrize("density", [1, 3, 25, 100])
def test_any_density(density):
    assert_classified(generate_scene(density=density))


def test_flat_ground_without_intensity_or_returns_is_not_water():
    assert_classified(generate_scene(), intensity=0, return_number=0, number_of_returns=0)


def test_very_sparse_points_are_not_wires():
    assert WIRE not in predict_codes(select_points(generate_scene(size=400, density=1), slice(None, None, 100)))


def test_vegetation_is_coded_by_its_height_above_the_ground():
    points, rng = generate_scene(density=15), np.random.default_rng(0)
    x, y, height = rng.uniform([35, 5, 0.2], [50, 15, 2.4], (2500, 3)).T
    points = append_points(
        points, np.c_[x, y, 0.05 * x + 0.02 * y + height], VEGETATION, intensity=350, number_of_returns=2
    )
    codes = predict_codes(points)[-len(height) :]
    for code, (min_height, max_height) in {3: (0.25, 0.4), 4: (0.6, 1.4), 5: (1.6, 2.4)}.items():
        assert np.mean(codes[(min_height < height) & (height < max_height)] == code) > 0.8


def test_a_street_wire():
    along = np.arange(0, 60, 0.5)
    wire = np.c_[along, np.full(len(along), 33), 0.05 * along + 7 + ((along - 30) / 30) ** 2]
    assert_classified(append_points(generate_scene(), wire, WIRE, intensity=200, number_of_returns=2))


@pytest.mark.parametrize("altitude", [0, 6200])
def test_scattered_high_noise_at_any_altitude(altitude):
    noise = np.random.default_rng(0).uniform([0, 0, 50], [60, 60, 450], (150, 3))
    points = append_points(generate_scene(), noise, HIGH_NOISE)
    points["xyz"][:, 2] += altitude
    assert_classified(points)


def test_a_cloud():
    cloud = np.random.default_rng(0).normal([30, 30, 250], [9, 9, 6], (2000, 3))
    assert_classified(append_points(generate_scene(), cloud, HIGH_NOISE))


@pytest.mark.parametrize(("count", "min_depth", "max_depth"), [(250, 3, 25), (30, 1.2, 4)], ids=["deep", "shallow"])
def test_low_noise(count, min_depth, max_depth):
    points = generate_scene()
    noise = points["xyz"][points["classification"] == GROUND][:count]
    noise[:, 2] -= np.random.default_rng(0).uniform(min_depth, max_depth, count)
    assert_classified(append_points(points, noise, LOW_NOISE), min_recall=0.85)


@pytest.mark.parametrize("shape", ["quarry", "cliff"])
def test_bare_rock_faces_are_ground(shape):
    points = generate_bare_ground(110, 4)
    x, y, z = points["xyz"].T
    if shape == "quarry":
        z += sum(7 * np.clip((np.hypot(x - 50, y - 60) - radius) / 2.5, 0, 1) for radius in (12, 26, 40))
    else:
        z += 25 * np.clip((x + 0.3 * y - 70) / 4, 0, 1)
    assert_classified(points, min_recall=0.95)


def test_a_town_on_a_steep_slope():
    points = generate_scene()
    points["xyz"][:, 2] += 0.65 * points["xyz"][:, 0]
    assert_classified(points)


def test_sparse_bare_ground_is_not_water():
    assert_classified(generate_bare_ground(120, 0.35), min_recall=0.98)


@pytest.mark.parametrize(("gain", "height_offset"), [(40, 0.0), (1, 0.3)], ids=["intensity", "height"])
def test_flight_lines_that_differ_do_not_change_the_classes(gain, height_offset):
    points = generate_scene()
    expected = predict_codes(points)
    is_second_line = np.random.default_rng(0).random(len(expected)) < 0.4
    points["intensity"][is_second_line] = np.minimum(points["intensity"][is_second_line] * float(gain), 65535)
    points["xyz"][is_second_line, 2] += height_offset
    assert np.mean(predict_codes(points, point_source_id=1 + is_second_line) == expected) > 0.995


def test_thick_surfaces():
    points = generate_scene(density=20)
    points["xyz"][:, 2] += np.random.default_rng(0).normal(0, 0.08, len(points["xyz"]))
    assert_classified(points)


def test_ground_under_a_closed_canopy():
    points, rng = generate_bare_ground(70, 7), np.random.default_rng(0)
    x, y, z = points["xyz"].T
    is_canopy = rng.random(len(z)) > 0.04
    z += is_canopy * (35 + 2.5 * np.cos(x / 4) * np.cos(y / 3) - rng.exponential(2, len(z)))
    points["classification"][is_canopy] = VEGETATION
    assert_classified(points)


@pytest.mark.parametrize("roof_width", [100, 340])
def test_a_wide_flat_roof(roof_width):
    points = generate_bare_ground(roof_width + 100, 0.8)
    is_roof = ((points["xyz"][:, :2] > 50) & (points["xyz"][:, :2] < 50 + roof_width)).all(1)
    points["xyz"][is_roof, 2] += 10
    points["classification"][is_roof] = BUILDING
    assert_classified(points, min_recall=0.95)


def test_labels_do_not_depend_on_the_order_or_the_origin_of_the_points():
    points = generate_scene()
    expected, order = predict_codes(points), np.random.default_rng(0).permutation(len(points["xyz"]))
    assert np.array_equal(predict_codes(select_points(points, order)), expected[order])
    assert np.mean(predict_codes(points, corner=np.add(SCENE_ORIGIN, [41.3, 17.7, 250.4])) == expected) > 0.98


def test_an_unseen_real_town(corpus):
    tile = corpus / "als/test/fr_dordogne_1.laz"
    las = laspy.read(tile)
    las.classification[:] = 0
    las.write("in.las")
    Path("map.toml").write_text(
        "others = 'ignore'\n"
        "class = [{ code = 2 }, { code = 5, merge = [4], layers = [{ code = 3, below = 0.5 }] }, { code = 6 }]"
    )
    result = run_cli("predict", "in.las", "-o", "out.las", "--truth", tile, "--classes", "map.toml", "--json").json
    assert result["scores"]["miou"] > 0.9 and result["scores"]["calibration_error"] <= 0.05
    assert np.mean(np.isin(read_classification("out.las"), (WATER, WIRE))) < 0.001
