"""Measure `vectorize` against producers' classes on real tiles, and against the truth of simulated scenes.

\b
towns      footprints from predicted classes against the producer's roofs
outlines   footprints of simulated buildings against their true outlines
corridors  fitted lines against the producer's wire points
lines      simulated spans: found once each, with sag and clearances within 0.15 m
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import laspy
import numpy as np
import pyogrio.raw
import rasterio.features
import shapely
from inputs import CORPUS
from scipy import ndimage
from scipy.spatial import KDTree

import lidarseg
from lidarseg.schema.codes import BUILDING, GROUND, HIGH_VEGETATION, TOWER, WIRE
from lidarseg.simulation.generation import generate_landscape
from lidarseg.simulation.landscape import PIXEL_METERS, LandscapeStyle
from lidarseg.simulation.single_channel import scan_single_channel
from lidarseg.simulation.wires import Span, sample_power_line

TOWNS = "test/au_fusa_1,test/fr_dordogne_1,test/stbarth_1,test/cr_nicoya_1,test/br_saopaulo_8,test/nl_amsterdam_[123]"
PASTED_CODES = (5, 26)  # in the corridor tiles
MIN_ROOF_AREA_M2 = 25
MIN_MATCH_IOU = 0.5
MAX_LINE_DISTANCE_METERS = 0.3
MAX_SPAN_ERROR_METERS = 0.15
MAX_SPAN_OFFSET_METERS = 0.15  # the median distance at which a line counts as found on a span
MIN_CONDUCTOR_SPACING_METERS = 0.3  # the simulator also hangs cables that run through each other
LINE_NOISE_METERS = (0.04, 0.04, 0.025)
MISCLASSIFIED_WIRE_FRACTION = 0.03
CLEARANCE_FIELDS = {GROUND: "ground", HIGH_VEGETATION: "vegetation", BUILDING: "building"}


def write_points(path: Path, xyz: np.ndarray, classification: np.ndarray) -> Path:
    las = laspy.create(point_format=6)
    las.header.scales, las.header.offsets = np.full(3, 0.001), np.floor(xyz.min(axis=0))
    las.x, las.y, las.z = xyz.T
    las.classification = classification
    las.write(path)
    return path


def run_vectorize(product: str, cloud_path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the geometries and the attributes of the product's main layer."""
    output = cloud_path.with_suffix(".gpkg")
    lidarseg.vectorize(product, cloud_path, output, overwrite=True)
    metadata, _, wkb, values = pyogrio.raw.read(output, layer=product)
    return shapely.from_wkb(wkb), dict(zip(metadata["fields"], values))


def predict_classes(las: laspy.LasData, directory: Path, model: str) -> Path:
    """Classify a copy of `las` whose classes are wiped."""
    las = laspy.LasData(las.header, las.points.copy())
    las.header.version = max(las.header.version, laspy.header.Version(1, 1))  # laspy cannot write 1.0
    las.classification[:] = 0
    las.write(directory / "wiped.las")
    lidarseg.predict(directory / "wiped.las", directory / "predicted.las", model=model, overwrite=True)
    return directory / "predicted.las"


def trace_mask(mask: np.ndarray, pixel_size: float, origin: np.ndarray) -> np.ndarray:
    """Return the polygons of a mask that is indexed by (x, y)."""
    transform = rasterio.Affine(pixel_size, 0, origin[0], 0, pixel_size, origin[1])
    shapes = rasterio.features.shapes(mask.T.astype(np.uint8), mask.T, transform=transform)
    return np.array([shapely.geometry.shape(geometry) for geometry, _ in shapes])


def trace_reference_roofs(xy: np.ndarray) -> np.ndarray:
    """Return the connected roofs: pixels with building points, with gaps of one pixel closed."""
    density = len(xy) / len(np.unique(np.floor(xy), axis=0))
    pixel_size = 0.5 if density > 6 else 1.0
    origin = np.floor(xy.min(axis=0)) - 2
    pixels = ((xy - origin) / pixel_size).astype(int)
    mask = np.zeros(pixels.max(axis=0) + 3, bool)
    mask[tuple(pixels.T)] = True
    return trace_mask(ndimage.binary_closing(mask, np.ones((2, 2))), pixel_size, origin)


def compute_best_ious(polygons: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return each polygon's greatest IoU with one of `others`."""
    first, second = shapely.STRtree(others).query(polygons, "intersects")
    shared = shapely.area(shapely.intersection(polygons[first], others[second]))
    best = np.zeros(len(polygons))
    np.maximum.at(best, first, shared / (shapely.area(polygons[first]) + shapely.area(others[second]) - shared))
    return best


def join_adjoining(polygons: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return `polygons` with those joined that lie mostly within the same one of `others`, and so adjoin."""
    first, second = shapely.STRtree(others).query(polygons, "intersects")
    shared = shapely.area(shapely.intersection(polygons[first], others[second]))
    is_covered = shared > shapely.area(polygons[first]) / 2
    groups = len(others) + np.arange(len(polygons))
    groups[first[is_covered]] = second[is_covered]
    return np.array([shapely.union_all(polygons[groups == group]) for group in np.unique(groups)])


def count_group_matches(footprints: np.ndarray, roofs: np.ndarray) -> np.ndarray:
    """As `count_matches`, with adjoining roofs counted as one."""
    return count_matches(join_adjoining(footprints, roofs), join_adjoining(roofs, footprints))


def count_matches(footprints: np.ndarray, roofs: np.ndarray) -> np.ndarray:
    """Return the matched and all large roofs, then the matched and all large footprints."""
    counts = []
    for polygons, others in ((roofs, footprints), (footprints, roofs)):
        ious = compute_best_ious(polygons[shapely.area(polygons) > MIN_ROOF_AREA_M2], others)
        counts += [np.sum(ious > MIN_MATCH_IOU), len(ious)]
    return np.array(counts)


def format_f1(counts: np.ndarray) -> str:
    recall, precision = counts[::2] / np.maximum(counts[1::2], 1)
    return f"{2 * recall * precision / max(recall + precision, 1e-9):.3f}"


def count_vertices(footprints: np.ndarray) -> np.ndarray:
    large = footprints[shapely.area(footprints) > MIN_ROOF_AREA_M2]
    return shapely.get_num_coordinates(large) - 1 - shapely.get_num_interior_rings(large)


def measure_towns(directory: Path, model: str, tiles: str) -> None:
    click.echo("| Tile | Roofs found | Footprints correct | F1 | F1, one to one | F1, producer's classes | Vertices |")
    click.echo("|---" + "|---:" * 6 + "|")
    rows = {}
    for path in (path for pattern in tiles.split(",") for path in sorted(CORPUS.glob(f"als/{pattern}.laz"))):
        las = laspy.read(path)
        classification = np.array(las.classification)
        roofs = trace_reference_roofs(las.xyz[classification == BUILDING, :2])
        footprints, _ = run_vectorize("buildings", predict_classes(las, directory, model))
        own_footprints, _ = run_vectorize("buildings", write_points(directory / "own.las", las.xyz, classification))
        counts = [count_group_matches(footprints, roofs), count_matches(footprints, roofs)]
        rows[path.stem] = (np.array([*counts, count_group_matches(own_footprints, roofs)]), count_vertices(footprints))
    rows["all"] = (sum(row[0] for row in rows.values()), np.concatenate([row[1] for row in rows.values()]))
    for name, (counts, vertex_counts) in rows.items():
        found = "{}/{} | {}/{}".format(*counts[0])
        click.echo(f"| {name} | {found} | {' | '.join(map(format_f1, counts))} | {np.median(vertex_counts):g} |")


def measure_outlines(directory: Path, seed: int) -> None:
    click.echo("| Pulses per m2 | Buildings | Mean IoU | Median IoU | Vertices |\n|---:" + "|---:" * 4 + "|")
    for density in (2, 5, 12):
        rng = np.random.default_rng([seed, density])
        landscape = generate_landscape(200, LandscapeStyle(), rng)
        echoes = scan_single_channel(landscape, density, rng)
        footprints, _ = run_vectorize("buildings", write_points(directory / "sim.las", echoes["xyz"], echoes["code"]))
        outlines = trace_mask(landscape.solid_class == BUILDING, PIXEL_METERS, np.zeros(2))
        ious = compute_best_ious(outlines[shapely.area(outlines) > MIN_ROOF_AREA_M2], footprints)
        vertex_count = np.median(count_vertices(footprints))
        click.echo(f"| {density} | {len(ious)} | {ious.mean():.3f} | {np.median(ious):.3f} | {vertex_count:g} |")


def densify_line(line: shapely.LineString) -> np.ndarray:
    return shapely.get_coordinates(line.segmentize(0.05), include_z=True)


def measure_corridors(directory: Path, model: str) -> None:
    click.echo("| Tile | Spans | Wire points near a line | Spans, predicted | Wire points near a line, predicted |")
    click.echo("|---" + "|---:" * 4 + "|")
    for path in sorted(CORPUS.glob("als/*/nl_corridor_*.laz"), key=lambda path: path.name):
        las = laspy.read(path)
        las.points = las.points[~np.isin(las.classification, PASTED_CODES)]
        classification = np.array(las.classification)
        own_path = write_points(directory / "own.las", las.xyz, classification)
        cells = []
        for cloud_path in (own_path, predict_classes(las, directory, model)):
            lines, _ = run_vectorize("wires", cloud_path)
            tree = KDTree(np.concatenate([densify_line(line) for line in lines]))
            distances = tree.query(las.xyz[classification == WIRE], distance_upper_bound=1)[0]
            cells += [str(len(lines)), f"{np.mean(distances < MAX_LINE_DISTANCE_METERS):.1%}"]
        click.echo(f"| {path.stem} | {' | '.join(cells)} |")


def sample_span(span: Span, count: int) -> np.ndarray:
    fractions = np.linspace(0, 1, count)[:, None]
    return span.start + fractions * (span.end - span.start) - 4 * span.sag * fractions * (1 - fractions) * [0, 0, 1]


def simulate_corridor(rng: np.random.Generator, pylons: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[Span]]:
    """Return points, true classes, delivered classes and spans of a line along X over hills, trees and sheds."""
    reach, half_width = (450, 20) if pylons else (100, 12)
    phase = rng.uniform(0, 2 * np.pi)

    def compute_terrain(xy: np.ndarray) -> np.ndarray:
        return 3 * np.sin(xy[:, 0] / 70 + phase) + 0.05 * xy[:, 1]

    line = sample_power_line(np.zeros(2), 0.0, reach, compute_terrain, rng.uniform(10, 30), rng, pylons)
    xy = rng.uniform((-reach, -half_width), (reach, half_width), (8 * reach * half_width, 2))
    heights, codes = np.zeros(len(xy)), np.full(len(xy), GROUND)
    for x, side in zip(np.arange(-reach, reach, 20.0), rng.choice([-1, 1], 1000)):
        distances = np.hypot(*(xy - (x, side * rng.uniform(5, 9))).T)
        is_tree = rng.random() < 0.6
        is_covered = (distances < 3) & (rng.random(len(xy)) < (0.8 if is_tree else 1))
        heights[is_covered] = rng.uniform(5, 10) - distances[is_covered] ** 2 / 3 if is_tree else 3
        codes[is_covered] = HIGH_VEGETATION if is_tree else BUILDING
    xyz = np.concatenate([np.column_stack([xy, compute_terrain(xy) + heights]), line.xyz])
    xyz += rng.normal(0, LINE_NOISE_METERS, xyz.shape)
    codes = np.concatenate([codes, np.where(line.is_wire, WIRE, TOWER)])
    is_misclassified = (codes == WIRE) & (rng.random(len(codes)) < MISCLASSIFIED_WIRE_FRACTION)
    is_inside = (np.abs(xyz[:, 0]) < reach) & (np.abs(xyz[:, 1]) < half_width)
    spans = [span for span in line.spans if max(abs(span.start[0]), abs(span.end[0])) < reach]
    return xyz[is_inside], codes[is_inside], np.where(is_misclassified, HIGH_VEGETATION, codes)[is_inside], spans


def score_corridor(directory: Path, rng: np.random.Generator, pylons: bool) -> list[tuple[bool, ...]]:
    """Return for each whole span: is it apart from the others, found once, with its sag, and its clearances too."""
    xyz, codes, delivered_codes, spans = simulate_corridor(rng, pylons)
    lines, attributes = run_vectorize("wires", write_points(directory / "line.las", xyz, delivered_codes))
    vertices = [shapely.get_coordinates(line, include_z=True) for line in lines]
    trees = {code: KDTree(xyz[codes == code]) for code in CLEARANCE_FIELDS}
    scores = []
    for span in spans:
        spacings = [np.linalg.norm(sample_span(span, 9) - sample_span(other, 9), axis=1).mean() for other in spans]
        is_apart = sorted([*spacings, np.inf])[1] >= MIN_CONDUCTOR_SPACING_METERS
        span_tree = KDTree(sample_span(span, 3000))
        offsets = [np.median(span_tree.query(points, distance_upper_bound=1)[0]) for points in vertices]
        matches = np.flatnonzero(np.array(offsets) < MAX_SPAN_OFFSET_METERS)
        if len(matches) != 1:
            scores.append((is_apart, False, False, False))
            continue
        has_sag = abs(attributes["sag_m"][matches[0]] - span.sag) <= MAX_SPAN_ERROR_METERS
        expected = [trees[code].query(sample_span(span, 300))[0].min() for code in CLEARANCE_FIELDS]
        measured = [attributes[f"{name}_clearance_m"][matches[0]] for name in CLEARANCE_FIELDS.values()]
        has_clearances = np.allclose(
            np.nan_to_num(measured, nan=100), np.minimum(expected, 100), 0, MAX_SPAN_ERROR_METERS
        )
        scores.append((is_apart, True, has_sag, has_sag and has_clearances))
    return scores


def measure_lines(directory: Path, seed: int) -> None:
    click.echo("| Line | Spans | Found once | And sag | And clearances |\n|---" + "|---:" * 4 + "|")
    rows = {}
    for name, pylons, line_count in (("poles", False, 20), ("pylons", True, 10)):
        rngs = [np.random.default_rng([seed, pylons, index]) for index in range(line_count)]
        rows[name] = [score for rng in rngs for score in score_corridor(directory, rng, pylons)]
    rows["all"] = rows["poles"] + rows["pylons"]
    rows[f"at least {MIN_CONDUCTOR_SPACING_METERS} m apart"] = [score for score in rows["all"] if score[0]]
    for name, scores in rows.items():
        click.echo(
            f"| {name} | {len(scores)} | {' | '.join(f'{value:.1%}' for value in np.mean(scores, axis=0)[1:])} |"
        )


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(["towns", "outlines", "corridors", "lines"]))
@click.option("--model", default="bundled", show_default=True)
@click.option("--tiles", default=TOWNS, help="Patterns for the towns, below the corpus's als/.")
@click.option("--seed", default=1, show_default=True, help="Of the simulated scenes. Settings were chosen on 0.")
def main(parts: tuple[str, ...], model: str, tiles: str, seed: int) -> None:
    measurements: dict[str, Callable[[Path], None]] = {
        "towns": lambda directory: measure_towns(directory, model, tiles),
        "outlines": lambda directory: measure_outlines(directory, seed),
        "corridors": lambda directory: measure_corridors(directory, model),
        "lines": lambda directory: measure_lines(directory, seed),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts or measurements:
            measurements[part](Path(scratch))
            click.echo()


if __name__ == "__main__":
    main()
