"""The classified cloud's records: which points get a new class, and the fields and VLRs that are added."""

import struct
import threading
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lidarseg.core.errors import attach_file_context
from lidarseg.inference.options import PredictionOptions
from lidarseg.inference.profile_output import apply_profile_flags, apply_profile_layout, build_code_table
from lidarseg.io.cloud import Cloud
from lidarseg.io.las.conversion import convert_points, upgrade_point_format
from lidarseg.io.las.extra_bytes import DESCRIPTION_PREFIX, ExtraBytesDescriptor
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.vlr import CLASS_LOOKUP_KEY, Vlr
from lidarseg.schema.class_map import ClassDefinition
from lidarseg.schema.codes import CLASS_CODE_COUNT, HIGH_NOISE, LOW_NOISE, MAX_LEGACY_CLASS_CODE, UNCLASSIFIED
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.schema.profile import Profile

# The columns of the classifier's results. One probability column follows for each of the model's classes.
CODE_COLUMN, CONFIDENCE_COLUMN, ENTROPY_COLUMN, FIRST_PROBABILITY_COLUMN = range(4)

# These descriptions identify the fields in files that were written earlier.
CONFIDENCE_DESCRIPTION = DESCRIPTION_PREFIX + "per cent"
ENTROPY_DESCRIPTION = DESCRIPTION_PREFIX + "entropy, per cent"
PROBABILITY_DESCRIPTION = DESCRIPTION_PREFIX + "class, per cent"

INHERITED_PROVENANCE_KEYS = ("table_labels", "own_codes", "fusion")
FIRST_EXTENDED_POINT_FORMAT = 6
MAX_CLASS_NAME_BYTES = 15


def count_result_columns(metadata: ModelMetadata, options: PredictionOptions) -> int:
    """Return the number of bytes that the classifier returns for each point."""
    return FIRST_PROBABILITY_COLUMN + len(metadata.classes) if options.has_details else ENTROPY_COLUMN


def list_output_classes(metadata: ModelMetadata, profile: Profile | None = None) -> list[ClassDefinition]:
    """Return every class that a model writes, by code. A class with height layers gets their standard names."""
    classes: dict[int, ClassDefinition] = {}
    for definition in metadata.classes:
        classes |= {layer.code: ClassDefinition.from_standard_code(layer.code) for layer in definition.layers}
    for definition in metadata.classes:
        standard = ClassDefinition.from_standard_code(definition.code)
        classes[definition.code] = standard if definition.layers else definition
    if metadata.noise:
        classes |= {code: ClassDefinition.from_standard_code(code) for code in (LOW_NOISE, HIGH_NOISE)}
    if profile:
        code_table = build_code_table(profile, metadata).tolist()
        merged_codes = {code_table[code] for code in classes if code_table[code] != code}
        classes = {code: definition for code, definition in classes.items() if code_table[code] == code}
        classes |= {code: ClassDefinition.from_standard_code(code) for code in merged_codes}
    return [classes[code] for code in sorted(classes)]


def needs_extended_format(cloud: Cloud, classes: Sequence[ClassDefinition]) -> bool:
    """Return whether `cloud`'s point format cannot store the codes of `classes`."""
    is_legacy_format = cloud.layout.point_format < FIRST_EXTENDED_POINT_FORMAT
    return is_legacy_format and any(definition.code > MAX_LEGACY_CLASS_CODE for definition in classes)


def find_confidence_field(cloud: Cloud) -> str | None:
    """Return the name of the confidence field that `predict` added to `cloud`, if any."""
    return next((extra.name for extra in cloud.layout.extras if extra.description == CONFIDENCE_DESCRIPTION), None)


class OutputRecordBuilder:
    """Combines the records of `cloud` and the classifier's results into output records, which have `layout`.

    Attributes:
        output_codes: The codes that the model can write.
        changed_fields: The fields of `layout` that `build_chunk` may change.
        class_counts: The number of output points with each code so far.
        changed_counts: The number of points with each input code that were open to reclassification.
    """

    def __init__(
        self, cloud: Cloud, metadata: ModelMetadata, options: PredictionOptions, provenance: dict[str, Any]
    ) -> None:
        self._cloud = cloud
        self._options = options
        classes = list_output_classes(metadata, options.profile)
        self.output_codes = [definition.code for definition in classes]
        layout = cloud.layout
        if needs_extended_format(cloud, classes):
            layout = upgrade_point_format(layout, cloud.coordinate_system, (), extended=True)
        with attach_file_context(cloud.name):
            if options.profile:
                layout = apply_profile_layout(options.profile, layout, cloud.coordinate_system)
            layout, self.column_by_field = _add_result_fields(layout, metadata, options)
        flag_fields = ["withheld", "overlap"] if options.profile else []
        self.changed_fields = ["classification", *flag_fields, *self.column_by_field]
        inherited = {key: value for key, value in layout.provenance.items() if key in INHERITED_PROVENANCE_KEYS}
        class_tables = [asdict(definition) for definition in classes]
        layout = add_class_lookup(layout, classes)
        self.layout = layout.with_provenance(inherited | provenance | {"classes": class_tables})

        self._is_code_changeable = _get_changeable_codes(cloud, options)
        self._code_table = build_code_table(options.profile, metadata)
        if {LOW_NOISE, HIGH_NOISE} <= set(self.output_codes) and layout.point_format < FIRST_EXTENDED_POINT_FORMAT:
            self._code_table[self._code_table == HIGH_NOISE] = LOW_NOISE  # formats 0 to 5 have one noise class
        self.class_counts = np.zeros(CLASS_CODE_COUNT, np.int64)
        self.changed_counts = np.zeros(CLASS_CODE_COUNT, np.int64)
        self._counts_lock = threading.Lock()

    def build_chunk(self, records: np.ndarray, results: np.ndarray) -> np.ndarray:
        """Return the output records for `records` and their `results`, shape (point_count, columns). Thread-safe."""
        input_codes = self._cloud.get_field_values(records, "classification")
        is_changeable = self._is_code_changeable.take(input_codes)
        is_changeable &= self._cloud.get_field_values(records, "withheld") == 0
        predicted_codes = self._code_table.take(results[:, CODE_COLUMN])
        if self._options.min_confidence:
            predicted_codes[results[:, CONFIDENCE_COLUMN] < self._options.min_confidence] = UNCLASSIFIED
        codes = np.where(is_changeable, predicted_codes, input_codes)

        output = convert_points(records, self._cloud.layout, self.layout)
        if self._options.profile:
            apply_profile_flags(self._options.profile, self.layout, output, codes)
        self.layout.get_stored_field(output, "classification")[:] = codes
        for field_name, column in self.column_by_field.items():
            np.copyto(self.layout.get_stored_field(output, field_name), results[:, column], where=is_changeable)

        class_counts = np.bincount(codes, minlength=CLASS_CODE_COUNT)
        changed_counts = np.bincount(input_codes[is_changeable], minlength=CLASS_CODE_COUNT)
        with self._counts_lock:
            self.class_counts += class_counts
            self.changed_counts += changed_counts
        return output


def _get_changeable_codes(cloud: Cloud, options: PredictionOptions) -> np.ndarray:
    """Return whether each input code may change. Noise and overlap stay, unless `--only` or the profile names them."""
    if options.only:
        return np.isin(np.arange(CLASS_CODE_COUNT), options.only)
    reserved_codes = set(cloud.reserved_codes)
    if options.profile:
        reserved_codes -= set(options.profile.rules.forbidden_classes) - {LOW_NOISE, HIGH_NOISE}
    return ~np.isin(np.arange(CLASS_CODE_COUNT), [*options.keep, *reserved_codes])


def _add_result_fields(
    layout: LasLayout, metadata: ModelMetadata, options: PredictionOptions
) -> tuple[LasLayout, dict[str, int]]:
    """Return the layout with the requested extra fields, and the result column of each by its name."""
    requested_fields = [("confidence", CONFIDENCE_DESCRIPTION, CONFIDENCE_COLUMN)]
    if options.entropy:
        requested_fields.append(("entropy", ENTROPY_DESCRIPTION, ENTROPY_COLUMN))
    if options.probabilities:
        for column, definition in enumerate(metadata.classes, FIRST_PROBABILITY_COLUMN):
            requested_fields.append((f"probability_{definition.code}", PROBABILITY_DESCRIPTION, column))
    # An earlier prediction's entropy and probabilities would contradict the new classes.
    stale_descriptions = (ENTROPY_DESCRIPTION, PROBABILITY_DESCRIPTION)
    layout = replace(layout, extras=tuple(e for e in layout.extras if e.description not in stale_descriptions))
    descriptors, column_by_field = [], {}
    for preferred_name, description, column in requested_fields:
        field_name = layout.find_available_name(preferred_name, "u1")
        descriptors.append(ExtraBytesDescriptor.from_dtype(field_name, "u1", description))
        column_by_field[field_name] = column
    return layout.with_extras(descriptors), column_by_field


def add_class_lookup(layout: LasLayout, classes: Sequence[ClassDefinition]) -> LasLayout:
    """Add the classification lookup VLR, with a name for each of the 256 codes, unless the producer wrote one."""
    lookups = [vlr for vlr in (*layout.vlrs, *layout.evlrs) if vlr.key == CLASS_LOOKUP_KEY]
    if not all(vlr.description.startswith(DESCRIPTION_PREFIX.encode()) for vlr in lookups):
        return layout
    names = {
        definition.code: definition.name.encode()[:MAX_CLASS_NAME_BYTES].decode(errors="ignore").encode()
        for definition in classes
    }
    data = b"".join(struct.pack("<B15s", code, names.get(code, b"")) for code in range(CLASS_CODE_COUNT))
    return layout.with_vlr(Vlr.from_key(CLASS_LOOKUP_KEY, data, DESCRIPTION_PREFIX + "class names"))
