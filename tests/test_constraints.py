"""Postprocessing, through `predict`, with the network replaced by probabilities that each point carries."""

import laspy
import numpy as np
import pytest
from support import run_cli, write_scene

from lidarseg.inference.classifier import Classifier

OTHER, GROUND, VEGETATION, BUILDING, LOW_NOISE, WATER, WIRE, TOWER, DECK = 1, 2, 5, 6, 7, 9, 14, 15, 17
CELL_CORNER = (96.0 * 5000, 96.0 * 50_000, 100.0)


@pytest.fixture(autouse=True)
def _replace_network(monkeypatch):
    """A point's intensity is 100 * first + second: its two most probable codes, at 2/3 and 1/3."""

    def read_probabilities(self, cell):
        codes = np.array([definition.code for definition in self.metadata.classes])
        first, second = np.divmod(np.rint(np.exp(cell.rows[:, -1:])), 100)
        return (170 * (first == codes) + 85 * (second == codes)).astype(np.uint8)

    monkeypatch.setattr(Classifier, "predict_probabilities", read_probabilities)


def generate_surface(min_x, min_y, max_x, max_y, z=0.0, density=4):
    count = int((max_x - min_x) * (max_y - min_y) * density)
    return np.random.default_rng(count).uniform([min_x, min_y, z], [max_x, max_y, z + 0.02], (count, 3))


def generate_line(start, end, count):
    return np.linspace(start, end, count)


def classify_parts(*parts):
    """Each part is (xyz, first code, second code). Returns each part's classes, and each part's confidences."""
    xyz = np.concatenate([points for points, _, _ in parts])
    intensity = np.concatenate([np.full(len(points), 100 * first + second) for points, first, second in parts])
    run_cli("predict", write_scene("in.las", {"xyz": xyz}, corner=CELL_CORNER, intensity=intensity), "-o", "out.las")
    output, splits = laspy.read("out.las"), np.cumsum([len(points) for points, _, _ in parts])[:-1]
    classes, confidences = (
        np.split(np.asarray(values), splits) for values in (output.classification, output.confidence)
    )
    return [set(part.tolist()) for part in classes], [set(part.tolist()) for part in confidences]


def cut_out(points, min_x, min_y, max_x, max_y):
    return points[~((points[:, :2] > [min_x, min_y]) & (points[:, :2] < [max_x, max_y])).all(1)]


def test_a_crown_called_ground_gets_its_second_class_with_that_probability():
    ground, crown = cut_out(generate_surface(0, 0, 60, 60), 20, 20, 30, 30), generate_surface(21, 21, 29, 29, 20)
    classes, confidences = classify_parts((ground, GROUND, OTHER), (crown, GROUND, VEGETATION))
    assert classes == [{GROUND}, {VEGETATION}] and confidences == [{67}, {33}]


def test_a_pit_is_noise():
    ground = generate_surface(0, 0, 60, 60, density=0.2)
    classes, _ = classify_parts((ground, GROUND, OTHER), (np.array([[30, 30, -9.0]]), GROUND, OTHER))
    assert classes == [{GROUND}, {LOW_NOISE}]


def test_cliffs_and_terraces_stay_ground():
    ground = generate_surface(0, 0, 90, 60)
    ground[:, 2] += 25 * np.clip((ground[:, 0] - 30) / 3, 0, 1) + 3 * (ground[:, 0] > 60)
    assert classify_parts((ground, GROUND, BUILDING))[0] == [{GROUND}]


def test_missed_points_on_the_ground_are_added_and_those_above_it_are_not():
    parts = [(generate_surface(10, 10, 20, 20, z), VEGETATION, GROUND) for z in (0.02, 0.3, 1.0, 2.0)]
    classes, _ = classify_parts((generate_surface(0, 0, 60, 60), GROUND, OTHER), *parts)
    assert classes == [{GROUND}, {GROUND}, {3}, {4}, {5}]


@pytest.mark.parametrize(("slope", "level", "expected"), [(0, -0.5, WATER), (0.2, -0.5, GROUND), (0, 1.0, GROUND)])
def test_water_is_level_and_no_higher_than_its_shore(slope, level, expected):
    land, water = generate_surface(0, 0, 30, 60), generate_surface(30, 0, 70, 60, level)
    water[:, 2] -= slope * (water[:, 0] - 30)
    assert classify_parts((land, GROUND, OTHER), (water, WATER, GROUND))[0] == [{GROUND}, {expected}]


def test_level_ground_beside_a_slightly_tilted_body_is_not_a_bank():
    water, land = generate_surface(0, 0, 40, 60), generate_surface(40, 0, 70, 60, 0.13)
    water[:, 2] += 0.006 * (water[:, 0] - 40)
    assert classify_parts((land, GROUND, OTHER), (water, WATER, GROUND))[0] == [{GROUND}, {GROUND}]


def test_a_wire_keeps_its_class_just_past_a_cell_border_and_a_clump_does_not():
    wire = generate_line([50, 20, 8], [98, 20, 8], 60)
    clump = np.random.default_rng(0).uniform([60, 40, 6], [63, 43, 9], (25, 3))
    parts = (generate_surface(40, 0, 120, 60), GROUND, OTHER), (wire, WIRE, OTHER), (clump, WIRE, OTHER)
    classes, confidences = classify_parts(*parts)
    assert classes == [{GROUND}, {WIRE}, {OTHER}] and confidences[1:] == [{67}, {33}]


def test_a_tower_carries_wires():
    towers = [(generate_line([x, 30, 1], [x, 30, 30], 80), TOWER, OTHER) for x in (10, 60)]
    wire = generate_line([11, 0, 28], [11, 60, 28], 80)
    classes, _ = classify_parts((generate_surface(0, 0, 80, 60), GROUND, OTHER), (wire, WIRE, OTHER), *towers)
    assert classes == [{GROUND}, {WIRE}, {TOWER}, {OTHER}]


def test_a_deck_is_not_terrain_and_has_some_size():
    ground = cut_out(generate_surface(0, 0, 60, 60), 25, -1, 35, 61)
    deck, patch = generate_surface(25, 0, 35, 60, 6), generate_surface(5, 5, 7, 7, 4)
    classes, _ = classify_parts((ground, GROUND, OTHER), (deck, DECK, GROUND), (patch, DECK, OTHER))
    assert classes == [{GROUND}, {DECK}, {OTHER}]


def test_a_deck_that_is_second_to_ground_for_most_of_its_length_is_found():
    ground = cut_out(generate_surface(0, 0, 60, 60), 25, -1, 35, 61)
    sure, doubtful = generate_surface(25, 0, 35, 1, 6), generate_surface(25, 1, 35, 60, 6)
    classes, _ = classify_parts((ground, GROUND, OTHER), (sure, DECK, GROUND), (doubtful, GROUND, DECK))
    assert classes == [{GROUND}, {DECK}, {DECK}]


@pytest.mark.parametrize(("bank_height", "expected"), [(8, DECK), (4, BUILDING)])
def test_a_narrow_roof_is_a_deck_if_its_ends_are_flush_with_the_terrain(bank_height, expected):
    ground = cut_out(generate_surface(0, 0, 60, 90), 26, 14, 34, 76)
    ground[np.abs(ground[:, 1] - 45) > 30, 2] += bank_height
    classes, _ = classify_parts((ground, GROUND, OTHER), (generate_surface(27, 15, 33, 75, 8), BUILDING, BUILDING))
    assert classes == [{GROUND}, {expected}]


def test_a_narrow_roof_that_continues_a_deck_is_deck():
    ground = cut_out(generate_surface(0, 0, 60, 90), 27, -1, 33, 91)
    deck, roof = generate_surface(27, 0, 33, 20, 9), generate_surface(27, 20, 33, 90, 9)
    classes, _ = classify_parts((ground, GROUND, OTHER), (deck, DECK, BUILDING), (roof, BUILDING, DECK))
    assert classes == [{GROUND}, {DECK}, {DECK}]


def test_ground_within_a_roof_is_roof_and_a_courtyard_is_not():
    ground = cut_out(generate_surface(0, 0, 90, 90), 10, 10, 80, 80)
    roof = cut_out(cut_out(generate_surface(10, 10, 80, 80, 2.2), 15, 15, 45, 45), 55, 55, 70, 70)
    patch, courtyard = generate_surface(15, 15, 45, 45, 2.2), generate_surface(55, 55, 70, 70)
    parts = (
        (ground, GROUND, OTHER),
        (roof, BUILDING, BUILDING),
        (patch, GROUND, BUILDING),
        (courtyard, GROUND, BUILDING),
    )
    classes, confidences = classify_parts(*parts)
    assert classes == [{GROUND}, {BUILDING}, {BUILDING}, {GROUND}] and confidences[2] == {33}


def test_a_roof_without_walls_is_ground_and_one_dug_into_a_slope_is_not():
    ground = cut_out(cut_out(generate_surface(0, 0, 90, 60), 9, 9, 24, 24), 45, 21, 57, 33)
    ground[:, 2] += 4 * (ground[:, 0] > 57)
    patch, house = generate_surface(9, 9, 24, 24), generate_surface(45, 21, 57, 33, 4)
    classes, _ = classify_parts((ground, GROUND, OTHER), (patch, BUILDING, GROUND), (house, BUILDING, BUILDING))
    assert classes == [{GROUND}, {GROUND}, {BUILDING}]


def test_a_doubtful_roof_stays_only_beside_a_sure_one():
    sure, annex = generate_surface(10, 10, 20, 20, 6), generate_surface(20.8, 10, 22.5, 20, 3)
    hedge = generate_surface(40, 10, 42, 30, 2)
    parts = (sure, BUILDING, BUILDING), (annex, BUILDING, VEGETATION), (hedge, BUILDING, VEGETATION)
    classes, _ = classify_parts((generate_surface(0, 0, 60, 60), GROUND, OTHER), *parts)
    assert classes == [{GROUND}, {BUILDING}, {BUILDING}, {VEGETATION}]
