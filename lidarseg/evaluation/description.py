"""JSON descriptions of clouds and models, for `info`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.features.bands import BandSamples
from lidarseg.features.gain import check_band_scale, get_checked_fields, parse_gains, require_fields
from lidarseg.inference.output_records import list_output_classes
from lidarseg.io.cloud import Cloud
from lidarseg.io.model_file import Model
from lidarseg.schema.class_map import ClassDefinition
from lidarseg.schema.codes import CLASS_CODE_COUNT
from lidarseg.schema.features import FUSED_FIELDS

DENSITY_BIN_METERS = 8.0  # density is measured over the bins that have points
DENSITY_BIN_STRIDE = 7  # one point in this many is used to find those bins
MIN_STRIDED_POINT_COUNT = 100_000  # a smaller cloud uses every point
BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class _CloudStatistics:
    """What one pass over the points of `cloud` finds."""

    def __init__(self, cloud: Cloud, sampled_fields: Sequence[str]) -> None:
        self.band_samples = BandSamples(sampled_fields)
        self.class_counts = np.zeros(CLASS_CODE_COUNT, np.int64)
        self.band_counts = {name: 0 for name in FUSED_FIELDS if name in cloud.layout.field_names}
        stride = DENSITY_BIN_STRIDE if cloud.point_count > MIN_STRIDED_POINT_COUNT else 1
        stored_extremes, occupied_bins = [], []
        for records in cloud.iter_chunks(only=("Z", "classification", "withheld", *self.band_counts, *sampled_fields)):
            self.class_counts += np.bincount(cloud.get_field_values(records, "classification"), None, CLASS_CODE_COUNT)
            stored_xyz = np.stack([records[axis] for axis in "XYZ"])
            stored_extremes += [stored_xyz.min(axis=1), stored_xyz.max(axis=1)]
            columns, rows, _ = np.floor(cloud.get_xyz_meters(records[::stride]) / DENSITY_BIN_METERS).astype(np.int64)
            occupied_bins.append(np.unique((columns << 32) + rows))
            self.band_samples.add_points(cloud, records)
            for name in self.band_counts:
                self.band_counts[name] += int(np.count_nonzero(~np.isnan(cloud.get_field_values(records, name))))

        self.bounds: list[list[float]] | None = None  # the minimum and the maximum, in the file's units
        self.density: float = 0  # points per square meter
        if cloud.point_count:
            header = cloud.layout.header
            extremes = (np.array(stored_extremes) * header["scale"] + header["offset"]).round(9)
            self.bounds = [extremes.min(axis=0).tolist(), extremes.max(axis=0).tolist()]
            self.density = cloud.point_count / (len(np.unique(np.concatenate(occupied_bins))) * DENSITY_BIN_METERS**2)


def describe_cloud(cloud: Cloud, model: Model, is_fallback_model: bool) -> dict[str, Any]:
    """Describe `cloud` from its points, and say whether `model` can run on it.

    `is_fallback_model` means that the user chose no model, which changes the advice for a fused cloud.
    """
    layout, system, feature_spec = cloud.layout, cloud.coordinate_system, model.metadata.inputs
    statistics = _CloudStatistics(cloud, get_checked_fields(feature_spec))
    try:
        require_fields(feature_spec, cloud, is_fallback_model=is_fallback_model)
        gains = parse_gains(feature_spec, None) or {}
        check_band_scale(feature_spec, gains, cloud.name, statistics.band_samples, statistics.band_samples)
        refusal = None
    except FileError as error:
        refusal = error.cause
    definitions = {definition.code: definition for definition in cloud.classes}
    return {
        "kind": "cloud",
        "file": cloud.name,
        "points": cloud.point_count,
        "density": statistics.density,
        "version": f"1.{layout.header['minor']}",
        "point_format": layout.point_format,
        "crs": system.name,
        "metres_per_unit": {
            "horizontal": system.horizontal or None,
            "vertical": system.vertical,
            "assumed": system.is_assumed,
        },
        "bounds": statistics.bounds,
        "fields": layout.field_names,
        "coverage": {name: count / max(cloud.point_count, 1) for name, count in statistics.band_counts.items()},
        "classes": [
            {
                "code": code,
                "name": definitions.get(code, ClassDefinition.from_standard_code(code)).name,
                "points": int(statistics.class_counts[code]),
            }
            for code in np.flatnonzero(statistics.class_counts).tolist()
        ],
        "model": {"name": model.name, "can_run": refusal is None, "reason": refusal},
    }


def describe_clouds(
    descriptions: Sequence[dict[str, Any]], errors: Sequence[FileError], model: Model
) -> dict[str, Any]:
    """Combine the results of `describe_cloud`, and the `errors` of the files that could not be read."""
    class_counts: Counter[int] = Counter()
    class_names = {}
    for description in descriptions:
        for row in description["classes"]:
            class_counts[row["code"]] += row["points"]
            class_names[row["code"]] = row["name"]
    return {
        "kind": "clouds",
        "points": class_counts.total(),
        "classes": [
            {"code": code, "name": class_names[code], "points": class_counts[code]} for code in sorted(class_counts)
        ],
        "model": model.name,
        "files": list(descriptions),
        "failed": [{"file": error.file, "message": error.cause} for error in errors],
    }


def describe_model(model: Model) -> dict[str, Any]:
    """Describe a model's network, inputs, classes and training."""
    metadata = model.metadata
    validation_iou = {row["code"]: row["iou"] for row in metadata.training.get("validation", {}).get("classes", ())}
    input_names = ["geometry", "returns"] if metadata.inputs.returns else ["geometry"]
    return {
        "kind": "model",
        "file": model.name,
        "format": model.format_version,
        "architecture": asdict(metadata.architecture),
        "parameters": sum(array.size for name, array in model.weights.items() if not name.endswith(BATCH_NORM_BUFFERS)),
        "inputs": [*input_names, *(band.field for band in metadata.inputs.bands)],
        "bands": [asdict(band) for band in metadata.inputs.bands],
        "classes": [
            {
                "code": definition.code,
                "name": definition.name,
                "terrain": definition.terrain,
                "validation_iou": validation_iou.get(definition.code),
            }
            for definition in list_output_classes(metadata)
        ],
        "trained_on": [record.name for record in metadata.trained_on],
        "training": metadata.training,
    }
