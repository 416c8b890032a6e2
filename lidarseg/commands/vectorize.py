"""`vectorize`: building footprints and conductor spans from classified clouds."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import UsageError, format_suggestion
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress
from lidarseg.io.atomic import write_atomic_output
from lidarseg.io.discovery import find_clouds
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.formats import PIPE_PATH
from lidarseg.io.outputs import validate_output_path
from lidarseg.io.reading import Reading
from lidarseg.io.vector_layers import (
    VECTOR_SUFFIXES,
    convert_to_file_coordinates,
    list_vector_outputs,
    write_vector_layers,
)
from lidarseg.products.vector_preview import draw_vector_preview
from lidarseg.products.vectors import ClassifiedSurvey, create_building_layers, create_wire_layers

LAYER_NAMES = {"buildings": ["buildings"], "wires": ["wires", "encroachments"]}
MAX_CLEARANCE_METERS = 30.0


def vectorize(
    product: str,
    inputs: Source | Iterable[Source],
    output: Source,
    *,
    min_area: float = 10.0,
    clearance: float = 3.0,
    preview: bool = False,
    overwrite: bool = False,
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Write the `buildings` or `wires` of all `inputs` to one .gpkg or .geojson file, in their CRS.

    `min_area` (m2) is the smallest footprint. Vegetation within `clearance` meters of a wire is an encroachment.
    `preview` also writes `output` with the suffix .png. Returns the files written and each layer's feature count.
    """
    product, output = product.lower(), Path(output)
    _validate_options(product, output, min_area, clearance)
    sources = find_clouds(inputs)
    validate_output_path(output, sources, overwrite, VECTOR_SUFFIXES)
    outputs = list_vector_outputs(output, LAYER_NAMES[product])
    preview_path = output.with_suffix(".png") if preview else None
    for path in [*outputs[1:], *filter(None, [preview_path])]:
        validate_output_path(path, sources, overwrite, [path.suffix.lower()])

    with CloudStore(reading) as files, ArrayStore(files.reading.scratch) as store:
        survey = ClassifiedSurvey([files.open_cloud(source) for source in sources])
        if product == "buildings":
            layers = create_building_layers(survey, min_area, store, progress)
        else:
            layers = create_wire_layers(survey, clearance, store, progress)
        image = draw_vector_preview(survey, layers) if preview else b""

    system = survey.coordinate_system
    layers = [replace(layer, geometries=convert_to_file_coordinates(layer.geometries, system)) for layer in layers]
    write_vector_layers(output, layers, system.to_wkt(), overwrite=overwrite)
    if preview_path:
        write_atomic_output(preview_path, image, overwrite=overwrite)
    return {
        "product": product,
        "output": str(output),
        "outputs": [str(path) for path in outputs],
        "preview": str(preview_path) if preview_path else None,
        "points": survey.point_count,
        "layers": {layer.name: len(layer.geometries) for layer in layers},
    }


def _validate_options(product: str, output: Path, min_area: float, clearance: float) -> None:
    if product not in LAYER_NAMES:
        raise UsageError(f"there is no product '{product}'; {format_suggestion(product, LAYER_NAMES)}")
    if output == PIPE_PATH:
        raise UsageError(f"vectorize needs a file as its output, ending in {' or '.join(VECTOR_SUFFIXES)}")
    if not 0 <= min_area < math.inf:
        raise UsageError(f"--min-area must be 0 or more square meters, not {min_area:g}")
    if not 0 < clearance <= MAX_CLEARANCE_METERS:
        raise UsageError(f"--clearance must be above 0 and at most {MAX_CLEARANCE_METERS:g} meters, not {clearance:g}")
