"""How many planted errors `audit` ranks among its first 20 findings.

    python benchmarks/audit.py TOWN.laz... [--seeds 3] [--model FILE]

Each run changes the producer's classes in ten discs of 4 m radius, two of each kind of error. The discs are chosen from
the producer's classes alone. A hit is a finding that touches a disc and names the planted class.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import laspy
import numpy as np
import shapely
from scipy.spatial import KDTree

import lidarseg

RADIUS_METERS = 4.0
MIN_DISC_DISTANCE_METERS = 12.0
MIN_SOURCE_FRACTION = 0.5  # of a disc's points have the class that the error replaces
DISCS_PER_KIND = 2
MAX_ATTEMPTS = 5000
RANK_LIMIT = 20
ROOF, TREE, GROUND = (6,), (4, 5), (2,)
ERROR_KINDS = {
    "roof as ground": (ROOF, 2),
    "roof as tree": (ROOF, 5),
    "tree as roof": (TREE, 6),
    "ground as water": (GROUND, 9),
    "tree as ground": (TREE, 2),
}


class PlantedError(NamedTuple):
    kind: str
    center: np.ndarray
    code: int


def plant_errors(las: laspy.LasData, seed: int, min_source_fraction: float = MIN_SOURCE_FRACTION) -> list[PlantedError]:
    """Change the classification of `las`, whose coordinates are in meters."""
    generator, xy, codes = np.random.default_rng(seed), las.xyz[:, :2], np.array(las.classification)
    tree = KDTree(xy, balanced_tree=False)
    errors: list[PlantedError] = []
    for kind, (source_codes, planted_code) in list(ERROR_KINDS.items()) * DISCS_PER_KIND:
        is_source = np.isin(codes, source_codes)
        # A producer that thins the ground leaves most of it in other classes.
        min_fraction = min(min_source_fraction, 2 * is_source.mean())
        for center in xy[generator.choice(np.flatnonzero(is_source), MAX_ATTEMPTS)]:
            indices = np.array(tree.query_ball_point(center, RADIUS_METERS))
            is_apart = all(np.hypot(*(center - error.center)) >= MIN_DISC_DISTANCE_METERS for error in errors)
            if is_apart and is_source[indices].mean() >= min_fraction:
                codes[indices[is_source[indices]]] = planted_code
                errors.append(PlantedError(kind, center, planted_code))
                break
        else:
            raise SystemExit(f"found no location for the error '{kind}'")
    las.classification = codes
    return errors


def rank_errors(path: Path, errors: list[PlantedError], model: str) -> list[int | None]:
    """Return the best rank of a finding on each of `errors`, or None."""
    findings = lidarseg.audit(path, model=model).findings
    ranks = []
    for error in errors:
        disc = shapely.Point(error.center).buffer(RADIUS_METERS)
        matching_ranks = (
            rank
            for rank, finding in enumerate(findings, 1)
            if finding.delivered_class == error.code and finding.polygon.intersects(disc)
        )
        ranks.append(next(matching_ranks, None))
    return ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("towns", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="runs for each town")
    parser.add_argument("--model", default="bundled")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for town in arguments.towns:
            for seed in range(arguments.seeds):
                las, path = laspy.read(town), Path(directory, "planted.las")
                errors = plant_errors(las, seed)
                las.write(path)
                ranks = rank_errors(path, errors, arguments.model)
                misses = [
                    f"{error.kind} (rank {rank})" for error, rank in zip(errors, ranks) if not rank or rank > RANK_LIMIT
                ]
                hit_count = len(errors) - len(misses)
                print(
                    f"{town.stem}, seed {seed}: {hit_count} of {len(errors)}; missed: {', '.join(misses) or 'none'}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
