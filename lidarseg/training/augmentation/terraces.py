"""An augmentation that makes a hillside town, with level lots and retaining walls. Lengths are in meters."""

import numpy as np

from lidarseg.geometry.voxels import LABEL, Z
from lidarseg.schema.codes import BRIDGE_DECK, BUILDING
from lidarseg.training.augmentation.fields import draw_hills, draw_log_uniform
from lidarseg.training.augmentation.lots import Lots
from lidarseg.training.augmentation.window import Window
from lidarseg.training.windows import CONTEXT_RADIUS_VOXELS, UNLABELED

MAX_WALL_HEIGHT = 9.0  # from a lot's center to its edge
MAX_PIT_DEPTH, MAX_PLATFORM_HEIGHT = 6.0, 1.3  # a higher platform with walls all around would be a building
MIN_ROOF_HEIGHT = 0.5


def add_terraces(window: Window, rng: np.random.Generator) -> None:
    """Add hills, and cut and fill some lots to a level. Each roof moves with the center of its lot."""
    if not (terrain := window.fit_terrain()):
        return
    steepness = rng.uniform(0.05, 0.75)
    hills = draw_hills(rng, steepness, roughness=0.4)
    width = min(draw_log_uniform(rng, 9, 60), 2 * MAX_WALL_HEIGHT / steepness)
    lots = Lots(width * rng.uniform(1, 2.5), width, 1.5 * CONTEXT_RADIUS_VOXELS * window.voxel_meters, rng)
    is_level = lots.draw_mask(rng.uniform(0.15, 1), rng)
    offsets = np.where(lots.draw_mask(0.2, rng), rng.uniform(-MAX_PIT_DEPTH, MAX_PLATFORM_HEIGHT, len(lots)), 0)
    lot_heights = hills(lots.centers) + offsets * is_level
    bank_widths = lots.draw_values(0.05, 5, rng)

    def compute_shifts(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the change in height of the terrain at `points`, and of a roof there."""
        indices, u, v = lots.locate_points(points)
        edge_distances = np.minimum(lots.length / 2 - np.abs(u), lots.width / 2 - np.abs(v))
        leveling = is_level[indices] * np.minimum(edge_distances / bank_widths[indices], 1)
        natural_shifts = hills(points)
        return natural_shifts + leveling * (lot_heights[indices] - natural_shifts), lot_heights[indices]

    shifts, roof_shifts = compute_shifts(window.rows)
    roofs = np.flatnonzero(window.get_class_mask(BUILDING))
    roof_heights = window.rows[roofs, Z] - terrain(window.rows[roofs]) + roof_shifts[roofs] - shifts[roofs]
    # Where the slope would bury a roof, its points become unlabeled terrain.
    shifts[roofs] = roof_shifts[roofs] - np.minimum(roof_heights, 0)
    window.rows[roofs[roof_heights < MIN_ROOF_HEIGHT], LABEL] = UNLABELED
    window.rows[window.get_class_mask(BRIDGE_DECK), LABEL] = UNLABELED
    window.rows[:, Z] += shifts
    window.context[:, Z] += compute_shifts(window.context)[0]
