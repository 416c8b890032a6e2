"""Split the producers' mixed classes by geometry: relabel.py INPUT_DIRECTORY OUTPUT_DIRECTORY

Many producers thin their ground, and leave the rest of its surface in a class that also holds trees or cars. Such
points are divided by their height above the producer's ground. Lines of points in a clutter class become wires.
These labels are computed, and nobody has checked them. classes.toml says what the resulting codes mean.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from itertools import repeat
from pathlib import Path

import laspy
import numpy as np
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import KDTree

GROUND, BUILDING, LOW_NOISE, WATER, WIRE = 2, 6, 7, 9, 14
NEAR_GROUND, UNKNOWN, VERIFIED_NOISE = 100, 101, 102

# File pattern -> the codes that include points of the ground's surface.
MIXED_CODES = {
    "br_saopaulo_*": [10, 11, 19, 20],
    "no_valley_*": [1],
    "us_*": [1],
    "pl_sudety_*": [3],
    "nl_*": [1],
    "fr_jura_*": [1],
    "fr_vienne_*": [1],
    "fr_yonne_*": [1],
}
# File pattern -> the clutter codes that include wires. Their other high points are poles, facades or crown fringes.
WIRE_CODES = {"br_saopaulo_*": [11, 19], "pl_sudety_*": [0], "us_wolfcreek_*": [18]}
WIRE_CODES |= {f"fr_{site}_*": [1] for site in ("blois", "loiret", "montpellier", "vienne")}
# Files in which class 1 beside a wire may be a tower.
UNLABELED_TOWER_FILES = ("nl_corridor_4*", "us_wolfcreek_*")

MIN_GROUND_HEIGHT, MAX_GROUND_HEIGHT, MAX_NEAR_GROUND_HEIGHT = -0.3, 0.1, 0.35
SLOPE_TOLERANCE_METERS = 0.6  # horizontal; on a slope, it widens the band of points that may be ground
MIN_WIRE_HEIGHT, MIN_WIRE_CLEARANCE, MIN_FACADE_DISTANCE = 4.0, 0.8, 1.5
LINE_NEIGHBOR_COUNT, LINE_RADIUS, LINE_TOLERANCE = 40, 6.0, 0.15
MIN_LINE_POINTS, MIN_LINE_LENGTH, MAX_LINE_SLOPE = 7, 6.0, 0.35
TOWER_RADIUS = 10.0


def get_codes(rules: dict[str, list[int]], path: Path) -> list[int]:
    return next((codes for pattern, codes in rules.items() if fnmatch(path.name, pattern)), [])


def measure_heights(ground: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the height of `points` above a TIN of `ground`, and the TIN's slope there; NaN outside it."""
    _, first_indices = np.unique(np.floor(ground[:, :2] / 0.7) @ [1e6, 1], return_index=True)
    surface = LinearNDInterpolator(ground[first_indices, :2], ground[first_indices, 2])
    order = np.argsort(np.floor(points[:, 0] / 2) * 1e6 + points[:, 1])  # the search walks from the last triangle
    heights = np.empty((3, len(points)))
    for row, offset in zip(heights, ([0, 0], [1, 0], [0, 1])):
        row[order] = surface(points[order, :2] + offset)
    return points[:, 2] - heights[0], np.nan_to_num(np.hypot(*(heights[1:] - heights[0])))


def find_lines(points: np.ndarray) -> np.ndarray:
    """Return a mask of the points on long, thin and nearly level lines."""
    is_on_line = np.zeros(len(points), bool)
    distances, neighbors = KDTree(points).query(points, LINE_NEIGHBOR_COUNT, distance_upper_bound=LINE_RADIUS)
    for index in np.flatnonzero(np.isfinite(distances[:, MIN_LINE_POINTS])):
        members = neighbors[index, np.isfinite(distances[index])]
        offsets, lengths = points[members] - points[index], distances[index, : len(members)]
        directions = offsets[lengths > 2] / lengths[lengths > 2, None]
        directions = directions[np.abs(directions[:, 2]) < MAX_LINE_SLOPE]
        if len(directions):
            along = directions @ offsets.T
            is_inlier = lengths**2 - along**2 < LINE_TOLERANCE**2
            best = is_inlier.sum(1).argmax()
            if is_inlier[best].sum() >= MIN_LINE_POINTS and np.ptp(along[best, is_inlier[best]]) >= MIN_LINE_LENGTH:
                is_on_line[members[is_inlier[best]]] = True
    return is_on_line


def is_near(points: np.ndarray, others: np.ndarray, distance: float) -> np.ndarray:
    return np.isfinite(KDTree(others, balanced_tree=False).query(points, distance_upper_bound=distance)[0])


def relabel_points(path: Path, xyz: np.ndarray, codes: np.ndarray) -> np.ndarray:
    is_mixed, is_clutter = (np.isin(codes, get_codes(rules, path)) for rules in (MIXED_CODES, WIRE_CODES))
    is_measured = is_mixed | is_clutter
    if not is_measured.any():
        return codes
    terrain_codes = [GROUND] if path.name.startswith("br_saopaulo") else [GROUND, WATER]
    heights, slopes = np.zeros((2, len(xyz)))
    heights[is_measured], slopes[is_measured] = measure_heights(xyz[np.isin(codes, terrain_codes)], xyz[is_measured])

    new_codes = codes.copy()
    if path.name.startswith("pl_sudety"):  # training leaves out points of the standard noise classes
        new_codes[codes == LOW_NOISE] = VERIFIED_NOISE
    tolerances = SLOPE_TOLERANCE_METERS * slopes**2 / (1 + slopes)
    new_codes[is_mixed & (heights < MAX_NEAR_GROUND_HEIGHT + tolerances)] = NEAR_GROUND
    new_codes[is_mixed & (heights < MAX_GROUND_HEIGHT)] = GROUND
    new_codes[is_mixed & ~(heights > MIN_GROUND_HEIGHT - tolerances)] = UNKNOWN

    is_high = is_clutter & (heights > MIN_WIRE_HEIGHT)
    new_codes[is_high] = UNKNOWN
    candidates = np.flatnonzero(is_high)
    candidates = candidates[~is_near(xyz[candidates], xyz[~is_high], MIN_WIRE_CLEARANCE)]
    candidates = candidates[~is_near(xyz[candidates, :2], xyz[codes == BUILDING, :2], MIN_FACADE_DISTANCE)]
    if len(candidates) > LINE_NEIGHBOR_COUNT:
        new_codes[candidates[find_lines(xyz[candidates])]] = WIRE
    if any(fnmatch(path.name, pattern) for pattern in UNLABELED_TOWER_FILES):
        others = np.flatnonzero(new_codes == 1)
        new_codes[others[is_near(xyz[others, :2], xyz[new_codes == WIRE, :2], TOWER_RADIUS)]] = UNKNOWN
    return new_codes


def relabel_tile(path: Path, output_directory: Path) -> None:
    tile = laspy.read(path)
    if tile.point_format.id < 6:  # these formats hold codes up to 31
        tile = laspy.convert(tile, point_format_id=6, file_version="1.4")
    tile.classification = relabel_points(path, tile.xyz - tile.xyz.min(0), np.array(tile.classification))
    tile.write(output_directory / f"{path.stem}.las")


if __name__ == "__main__":
    input_directory, output_directory = map(Path, sys.argv[1:])
    output_directory.mkdir(exist_ok=True)
    with ProcessPoolExecutor() as pool:
        list(pool.map(relabel_tile, sorted(input_directory.glob("*.laz")), repeat(output_directory)))
