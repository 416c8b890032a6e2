"""An augmentation that adds a road on a bridge, on an embankment, or on both. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.voxels import LABEL, Z
from lidarseg.schema.codes import BRIDGE_DECK, BUILDING, GROUND, UNCLASSIFIED, WATER
from lidarseg.training.augmentation.fields import draw_axis, draw_log_uniform, draw_waves
from lidarseg.training.augmentation.window import Window
from lidarseg.training.windows import UNLABELED

MIN_DECK_CLEARANCE = 1.0
APPROACH_METERS = 40.0  # over which the road returns to the terrain, besides its ramp
MAX_EMBANKMENT_HEIGHT = 15.0
PARAPET_WIDTH = 0.4
RIVER_FRACTION = 0.4  # of the valleys, whose bottom then returns no pulses


def add_bridge(window: Window, rng: np.random.Generator) -> None:
    """Lead a road over a new valley, or raise it over the existing surface. Beyond the deck's ends it is ground."""
    if not (terrain := window.fit_terrain()):
        return
    angle = rng.uniform(0, np.pi)
    along, across = draw_axis(rng, angle, 30), draw_axis(rng, angle + np.pi / 2, 25)
    has_valley = rng.random() < 0.55 and not window.get_class_mask(WATER).any()
    half_width = draw_log_uniform(rng, 2.5, 32) / 2
    half_span = draw_log_uniform(rng, 8, 180 if has_valley else 400) / 2
    has_deck = rng.random() < 0.8
    depth = min(half_span * rng.uniform(0.25, 0.9), 60 if has_deck else 12) if has_valley else 0.0
    lift = rng.choice([0, rng.uniform(0, 4)]) if has_valley else rng.uniform(3, 14)
    curvature, skew = rng.choice([0, rng.normal(0, 0.002)]), rng.normal(0, 0.25)
    side_slope, ramp_length = draw_log_uniform(rng, 0.5, 4), APPROACH_METERS + 18 * lift
    meanders, bank_fraction = draw_waves(rng, 120, 2), rng.uniform(0.3, 1)

    # The road follows the straight line that best fits the terrain under it.
    sample = window.rows[:: len(window.rows) // 4000 + 1]
    sample = sample[np.abs(across(sample)) < half_width + 3]
    if len(sample) < 10 or np.ptp(along(sample)) < 20:
        return
    grade, base_z = np.polyfit(along(sample), terrain(sample), 1)
    if abs(grade) > 0.15:
        return

    def shape_terrain(points: np.ndarray, ground_z: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the new ground height, the road's height, and the distances outside the road's sides and span."""
        u = along(points)
        v = across(points) - curvature * u**2
        crossing = np.abs(u + skew * v + 0.1 * half_span * meanders(points))
        valley_z = ground_z - depth * ((1 - crossing / half_span) / bank_fraction).clip(0, 1)
        blend = (1 - (np.abs(u) - half_span) / ramp_length).clip(0, 1)
        road_z = ground_z + blend * (base_z + grade * u + lift - ground_z)
        beside, beyond = np.abs(v) - half_width, (crossing - half_span if has_deck else np.ones(len(u)))
        embankment_z = road_z - side_slope * beside.clip(0) - 2 * side_slope * (-beyond).clip(0)
        return np.maximum(valley_z, np.minimum(embankment_z, valley_z + MAX_EMBANKMENT_HEIGHT)), road_z, beside, beyond

    context_z, road_z, beside, _ = shape_terrain(window.context, window.context[:, Z])
    window.context[:, Z] = np.where(beside < 0, np.maximum(road_z, context_z), context_z)

    old_ground_z = terrain(window.rows)
    ground_z, road_z, beside, beyond = shape_terrain(window.rows, old_ground_z)
    window.rows[:, Z] += ground_z - old_ground_z
    is_deformed = np.abs(ground_z - old_ground_z) > 1
    window.rows[is_deformed & window.get_class_mask(BUILDING, BRIDGE_DECK, WATER), LABEL] = UNLABELED

    is_pulse = (beside < 0) & window.get_last_return_mask()
    clearance = (road_z - ground_z)[is_pulse]
    xyz = window.rows[is_pulse, : Z + 1]
    xyz[:, Z] = np.maximum(road_z, ground_z)[is_pulse] + rng.normal(0, 0.02, len(xyz))
    is_deck = (beyond[is_pulse] < 0) & (clearance > MIN_DECK_CLEARANCE)
    is_parapet = is_deck & (beside[is_pulse] > -PARAPET_WIDTH)
    xyz[is_parapet, Z] += rng.uniform(0, 1.3) * rng.uniform(-0.5, 1, np.count_nonzero(is_parapet))
    is_vehicle = (along(xyz) % rng.uniform(15, 200) < 4.5) & (np.abs(beside[is_pulse] + 2.5) < 0.9)
    xyz[is_vehicle, Z] += 1.4
    road = window.create_rows(xyz, GROUND, rng, rng.normal(-0.2, 0.4), rng.uniform(0.15, 0.6))
    road[is_deck, LABEL] = window.get_label(BRIDGE_DECK)
    road[is_vehicle, LABEL] = window.get_label(UNCLASSIFIED)

    # Oblique pulses reach some of the ground under a high deck.
    is_visible = (beyond < 0) & (-beside < rng.uniform(0, 0.3) * (road_z - ground_z)) & (window.rows[:, Z] < road_z - 3)
    is_kept = (beside >= 0) | (is_visible & (rng.random(len(beside)) < 0.5))
    if has_valley and has_deck and rng.random() < RIVER_FRACTION:
        is_kept &= old_ground_z - ground_z < rng.uniform(0.5, 0.95) * depth
    window.keep_rows(is_kept)
    window.append_rows(road)
