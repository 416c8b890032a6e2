"""The records of a cloud labeled from layers."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from lidarseg.core.version import __version__
from lidarseg.inference.output_records import (
    CONFIDENCE_DESCRIPTION,
    ENTROPY_DESCRIPTION,
    PROBABILITY_DESCRIPTION,
    add_class_lookup,
    needs_extended_format,
)
from lidarseg.io.cloud import Cloud
from lidarseg.io.las.conversion import convert_points, upgrade_point_format
from lidarseg.io.las.layout import LasLayout
from lidarseg.schema.class_map import ClassDefinition
from lidarseg.schema.codes import OVERLAP

# What describes the input's own classes, and would be false of the new ones.
STALE_DESCRIPTIONS = (CONFIDENCE_DESCRIPTION, ENTROPY_DESCRIPTION, PROBABILITY_DESCRIPTION)
STALE_PROVENANCE_KEYS = ("table_labels", "own_codes", "model", "model_digest", "gains", "trained_on", "profile")


def create_labeled_layout(cloud: Cloud, classes: Sequence[ClassDefinition], stamp: str) -> LasLayout:
    """Return the layout of `cloud` with the names of `classes`, in a point format that can store their codes."""
    layout = cloud.layout
    if needs_extended_format(cloud, classes):
        layout = upgrade_point_format(layout, cloud.coordinate_system, (), extended=True)
    layout = replace(layout, extras=tuple(e for e in layout.extras if e.description not in STALE_DESCRIPTIONS))
    provenance = {key: value for key, value in layout.provenance.items() if key not in STALE_PROVENANCE_KEYS}
    provenance |= {"version": __version__, "stamp": stamp, "classes": [asdict(definition) for definition in classes]}
    return add_class_lookup(layout, classes).with_provenance(provenance)


def build_labeled_records(cloud: Cloud, records: np.ndarray, layout: LasLayout, codes: np.ndarray) -> np.ndarray:
    """Return `records` in `layout` with the classes `codes`. Noise and overlap points keep their class."""
    input_codes = cloud.get_field_values(records, "classification")
    output = convert_points(records, cloud.layout, layout)
    is_reserved = np.isin(input_codes, cloud.reserved_codes)
    if layout.point_format != cloud.layout.point_format:  # the overlap class has become a flag
        is_reserved &= input_codes != OVERLAP
    layout.get_stored_field(output, "classification")[:] = np.where(is_reserved, input_codes, codes)
    return output
