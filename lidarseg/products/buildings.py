"""Building footprints: the roof parts of all cells are joined across cell edges, measured and straightened."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lidarseg.products.regularization import get_largest_polygon, regularize_outline
from lidarseg.products.roof_masks import CELL_SIZE_METERS, ELEVATION_STEP_METERS, RoofPart

HEIGHT_QUANTILE = 0.95  # of the roof points: near the ridge, but below chimneys
MIN_COURTYARD_AREA_M2 = 6.0
MIN_COURTYARD_GROUND_SAMPLES = 2
TOLERANCE_SPACING_FACTOR = 0.7
MIN_TOLERANCE_METERS = 0.5
MIN_TRACED_AREA_FRACTION = 0.7  # of `min_area`; smaller outlines cannot reach it by being straightened


@dataclass(frozen=True)
class Building:
    """Lengths are in meters. `ground_z` and `height` are NaN where no terrain point is near."""

    footprint: shapely.Polygon
    ground_z: float
    height: float
    point_count: int


def assemble_buildings(cell_parts: Iterable[Sequence[RoofPart]], min_area: float) -> list[Building]:
    """Return disjoint buildings of at least `min_area` m2, from south to north, given each cell's roof parts."""
    buildings = [_build_building(parts, min_area) for parts in _group_connected_parts(cell_parts)]
    retained = [building for building in buildings if building is not None]
    retained.sort(key=lambda building: building.footprint.bounds[1::-1])
    return [building for building in _remove_overlaps(retained) if building.footprint.area >= max(min_area, 1e-6)]


def _group_connected_parts(cell_parts: Iterable[Sequence[RoofPart]]) -> Iterator[list[RoofPart]]:
    """Yield the parts of each roof. Only those at a cell's edge are held until all cells are done."""
    edge_parts = []
    for parts in cell_parts:
        for part in parts:
            if np.any(np.array(part.outline.bounds) % CELL_SIZE_METERS == 0):
                edge_parts.append(part)
            else:
                yield [part]
    if not edge_parts:
        return
    outlines = np.array([part.outline for part in edge_parts])
    first, second = shapely.STRtree(outlines).query(outlines, "touches")
    shares_edge = shapely.length(shapely.intersection(outlines[first], outlines[second])) > 0
    adjacency = coo_array((np.ones(shares_edge.sum()), (first[shares_edge], second[shares_edge])), (len(outlines),) * 2)
    groups: dict[int, list[RoofPart]] = {}
    for part, component in zip(edge_parts, connected_components(adjacency, directed=False)[1]):
        groups.setdefault(component, []).append(part)
    yield from groups.values()


def _build_building(parts: list[RoofPart], min_area: float) -> Building | None:
    outline = get_largest_polygon(shapely.union_all([part.outline for part in parts]))
    outline = _fill_voids(outline, np.concatenate([part.hole_markers for part in parts]))
    counts = np.concatenate([part.elevation_counts for part in parts])
    if outline.area < MIN_TRACED_AREA_FRACTION * min_area or not len(counts):
        return None
    elevations = np.concatenate([part.elevation_bins for part in parts]) * ELEVATION_STEP_METERS
    roof_z = float(np.quantile(elevations, HEIGHT_QUANTILE, weights=counts, method="inverted_cdf"))
    ground_elevations = np.concatenate([part.ground_elevations for part in parts])
    ground_z = float(np.median(ground_elevations)) if len(ground_elevations) else np.nan
    spacing = max(parts, key=lambda part: part.outline.area).spacing
    footprint = regularize_outline(outline, max(TOLERANCE_SPACING_FACTOR * spacing, MIN_TOLERANCE_METERS))
    return None if footprint.is_empty else Building(footprint, ground_z, roof_z - ground_z, int(counts.sum()))


def _fill_voids(outline: shapely.Polygon, ground_xy: np.ndarray) -> shapely.Polygon:
    """Keep as holes only courtyards, in which ground was seen. Other gaps are dark roofing, glass or tree cover."""
    courtyards = []
    for ring in outline.interiors:
        hole = shapely.Polygon(ring)
        is_large = hole.area >= MIN_COURTYARD_AREA_M2
        if is_large and shapely.contains_xy(hole, ground_xy).sum() >= MIN_COURTYARD_GROUND_SAMPLES:
            courtyards.append(ring)
    return shapely.Polygon(outline.exterior, courtyards)


def _remove_overlaps(buildings: list[Building]) -> list[Building]:
    """Give the area that two footprints share to the larger one, which also absorbs islands in its filled voids."""
    if not buildings:
        return []
    footprints = np.array([building.footprint for building in buildings])
    ranks = np.argsort(np.argsort(shapely.area(footprints), kind="stable"))
    result = list(buildings)
    for smaller, larger in shapely.STRtree(footprints).query(footprints, "intersects").T:
        if ranks[smaller] < ranks[larger]:
            remainder = get_largest_polygon(result[smaller].footprint.difference(footprints[larger]))
            result[smaller] = replace(result[smaller], footprint=remainder)
            if remainder.is_empty:
                point_count = result[larger].point_count + result[smaller].point_count
                result[larger] = replace(result[larger], point_count=point_count)
                result[smaller] = replace(result[smaller], point_count=0)
    return result
