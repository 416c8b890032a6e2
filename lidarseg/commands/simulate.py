"""`simulate`: a labeled survey, for the demo, the tests, and the classes that real training tiles lack."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyproj

from lidarseg.core.errors import UsageError
from lidarseg.core.parallel import map_parallel
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress
from lidarseg.core.version import __version__
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.outputs import validate_output_directory, validate_output_paths
from lidarseg.schema.class_map import CLASS_MAP_PRESETS
from lidarseg.simulation.records import build_point_records
from lidarseg.simulation.single_channel import simulate_single_channel_area
from lidarseg.simulation.titan import simulate_titan_area

MAX_AREA_COUNT, MAX_SAMPLE_COUNT = 999, 10_000
MIN_SIZE_METERS, MAX_SIZE_METERS = 20, 500
FILE_SUFFIXES = {"titan": ("_c1", "_c2", "_c3"), "single": ("",)}  # by scanner
EPSG_CODE, POINT_FORMAT, SCALE_METERS = 32617, 6, 0.01
SURVEY_ORIGIN = np.array([640_000.0, 4_860_000.0, 200.0])
AREA_SPACING_METERS, AREAS_PER_ROW = 1000.0, 32  # areas do not adjoin


def simulate(
    output: Source,
    *,
    areas: int = 13,
    size: float = 150.0,
    seed: int = 0,
    scanner: str = "titan",
    layers: Source | None = None,
    samples: int = 45,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, int]:
    """Write a labeled, simulated survey.

    Args:
        output: The directory for the clouds.
        areas: The number of areas. An area does not depend on how many others there are.
        size: The side of each square area, in meters.
        seed: The same seed gives the same survey.
        scanner: "titan" for three files per area with the six Titan classes; "single" for one with ASPRS classes.
        layers: A directory for sample polygons, footprints, center lines and a land-cover raster of a Titan survey.
        samples: The number of sample polygons in all areas together.
        overwrite: Whether to replace existing files.
        progress: Called with the finished fraction.

    Returns:
        The point count of each cloud, by its path.
    """
    _validate_options(areas, size, seed, scanner)
    if layers is not None and (scanner != "titan" or not 0 <= samples <= MAX_SAMPLE_COUNT):
        raise UsageError(f"--layers needs --scanner titan, and --samples from 0 to {MAX_SAMPLE_COUNT}")
    output_directory = Path(output)
    area_paths = [
        [output_directory / f"area{number:02}{suffix}.laz" for suffix in FILE_SUFFIXES[scanner]]
        for number in range(1, areas + 1)
    ]
    validate_output_directory(output_directory, create=True)
    validate_output_paths([path for paths in area_paths for path in paths], [], overwrite)
    layer_writer = None
    if layers is not None:
        from lidarseg.simulation.layers import LayerWriter  # imports GDAL, which the clouds do not need

        layer_writer = LayerWriter(Path(layers), samples, areas, overwrite)
        if output_directory.exists() or layer_writer.directory.parent != output_directory:
            validate_output_directory(layer_writer.directory, create=True)
    output_directory.mkdir(exist_ok=True)

    is_titan = scanner == "titan"
    crs_wkt = pyproj.CRS.from_epsg(EPSG_CODE).to_wkt("WKT1_GDAL")
    provenance = {"version": __version__, "simulated": True, "classes": _describe_titan_classes() if is_titan else []}

    def simulate_area(area_index: int) -> list[np.ndarray]:
        rng = np.random.default_rng([seed, area_index])
        if not is_titan:
            return [simulate_single_channel_area(area_index, size, rng)]
        landscape, channels = simulate_titan_area(size, rng)
        if layer_writer:
            layer_writer.add_area(area_index, landscape, _get_area_origin(area_index, seed)[:2])
        return channels

    point_counts = {}
    with CloudStore() as store:
        for area_index, channels in enumerate(map_parallel(simulate_area, range(areas), max_pending=2)):
            origin = _get_area_origin(area_index, seed)
            layout = LasLayout.from_point_format(POINT_FORMAT, SCALE_METERS, origin, crs_wkt).with_provenance(
                provenance
            )
            for path, echoes in zip(area_paths[area_index], channels):
                store.write_cloud(path, layout, [build_point_records(echoes, layout, area_index)], overwrite=overwrite)
                point_counts[str(path)] = len(echoes)
            progress((area_index + 1) / areas)
    if layer_writer:
        layer_writer.write_files(crs_wkt)
    return point_counts


def _validate_options(area_count: int, size: float, seed: int, scanner: str) -> None:
    if not 1 <= area_count <= MAX_AREA_COUNT:
        raise UsageError(f"--areas is {area_count}, expected 1 to {MAX_AREA_COUNT}")
    if not MIN_SIZE_METERS <= size <= MAX_SIZE_METERS:
        raise UsageError(f"--size is {size:g}, expected {MIN_SIZE_METERS} to {MAX_SIZE_METERS} meters")
    if seed < 0:
        raise UsageError(f"--seed is {seed}, expected 0 or more")
    if scanner not in FILE_SUFFIXES:
        raise UsageError(f"--scanner is '{scanner}', expected {' or '.join(FILE_SUFFIXES)}")


def _describe_titan_classes() -> list[dict]:
    class_map = CLASS_MAP_PRESETS["titan"]
    return [asdict(class_map.get_class_definition(entry.code)) for entry in class_map.classes]


def _get_area_origin(area_index: int, seed: int) -> np.ndarray:
    """Return an area's southwest corner. Surveys with different seeds lie in different blocks of rows."""
    row, column = divmod(area_index, AREAS_PER_ROW)
    first_row = AREAS_PER_ROW * (seed % AREAS_PER_ROW)
    return SURVEY_ORIGIN + AREA_SPACING_METERS * np.array([column, first_row + row, 0])
