"""The augmentations of training windows, on a generated town."""

from dataclasses import fields

import numpy as np
import pytest
from support import generate_scene

from lidarseg.geometry.voxels import LABEL, POINT_VALUES
from lidarseg.io.model_file import Model
from lidarseg.training.augmentation import gardens, scanner, water
from lidarseg.training.augmentation.lots import Lots
from lidarseg.training.augmentation.sequence import augment_window
from lidarseg.training.augmentation.settings import AugmentationSettings
from lidarseg.training.augmentation.terraces import add_terraces
from lidarseg.training.augmentation.window import Window

GROUND, VEGETATION, BUILDING, WATER = 2, 5, 6, 9
KEYS = [field.name for field in fields(AugmentationSettings)]
with_seeds = pytest.mark.parametrize("seed", range(4))


def create_window(xyz, codes):
    metadata = Model.from_source("bundled").metadata
    label_sets = [(definition.code,) for definition in metadata.classes]
    rows = np.zeros((len(xyz), POINT_VALUES + len(metadata.inputs.columns)), np.float32)
    rows[:, :3], rows[:, LABEL] = xyz, [label_sets.index((code,)) for code in codes]
    rows[:, -1] = np.random.default_rng(0).normal(5, 0.3, len(xyz))
    return Window(rows, np.empty((0, 3), np.float32), label_sets, metadata)


def create_field():
    xyz = np.random.default_rng(0).uniform([-55, -55, 0], [55, 55, 0.01], (50_000, 3))
    return create_window(xyz, [GROUND] * len(xyz))


def get_heights(window, code):
    return window.rows[window.get_class_mask(code), 2]


@with_seeds
def test_points_lie_within_their_lots(seed):
    rng = np.random.default_rng(seed)
    lots, points = Lots(17, 9, 100, rng), rng.uniform(-70, 70, (1000, 2)).astype(np.float32)
    indices, u, v = lots.locate_points(points)
    assert np.abs(u).max() <= 8.5 and np.abs(v).max() <= 4.5
    np.testing.assert_allclose(np.hypot(*(points - lots.centers[indices]).T), np.hypot(u, v), atol=1e-3)


@with_seeds
@pytest.mark.parametrize(("add_objects", "code"), [(gardens.add_houses, BUILDING), (gardens.add_shrubs, VEGETATION)])
def test_houses_and_shrubs_replace_ground_and_stand_above_it(add_objects, code, seed):
    window = create_field()
    add_objects(window, np.random.default_rng(seed))
    assert len(window.rows) == 50_000 and get_heights(window, code).min() > 0.3
    assert np.ptp(get_heights(window, GROUND)) <= 0.01


@with_seeds
def test_terraces_do_not_tilt_roofs(seed):
    window = create_field()
    is_roof = np.abs(window.rows[:, :2]).max(1) < 6
    window.rows[is_roof, 2], window.rows[is_roof, LABEL] = 25, window.get_label(BUILDING)
    add_terraces(window, np.random.default_rng(seed))
    assert np.ptp(get_heights(window, GROUND)) > 2
    assert 1 <= len(np.unique(get_heights(window, BUILDING))) <= 9  # one height in each lot


@with_seeds
def test_water_is_level_and_a_dry_basin_has_none(seed):
    lake, basin = create_field(), create_field()
    water.add_water(lake, np.random.default_rng(seed))
    water.add_dry_basin(basin, np.random.default_rng(seed))
    assert get_heights(lake, WATER).std() < 0.35 and get_heights(lake, WATER).mean() < 0
    assert len(get_heights(basin, GROUND)) == 50_000


@with_seeds
def test_an_early_scanner_records_few_points_and_no_values(seed):
    window = create_field()
    scanner.imitate_early_scanner(window, np.random.default_rng(seed))
    assert 0.1 < len(window.rows) / 110**2 < 2.6 and np.isnan(window.rows[:, -1]).all()


@pytest.mark.parametrize("probability", [0.3, 0.6, 1])
def test_all_augmentations_together_give_finite_points_and_known_labels(probability):
    scene = generate_scene()
    for seed in range(6):
        window = create_window(scene["xyz"] - [30, 30, 0], scene["classification"])
        augment_window(window, AugmentationSettings(**dict.fromkeys(KEYS, probability)), np.random.default_rng(seed))
        assert np.isfinite(window.rows[:, :3]).all() and np.isfinite(window.context).all()
        assert set(window.rows[:, LABEL]) <= set(range(-1, len(window.label_sets)))
