"""Labels from a point dimension, read the same way for training and for evaluation."""

import numpy as np

from lidarseg.core.errors import FileError, format_suggestion
from lidarseg.io.cloud import Cloud
from lidarseg.schema.class_map import AllowedClassCodes, ClassMap
from lidarseg.schema.codes import MAX_CLASS_CODE, NEVER_CLASSIFIED, UNCLASSIFIED

UNLABELED_CODE = 256  # stands for invalid points, and for negative or NaN labels
LABEL_CODE_COUNT = 257
LABEL_CHANNEL_COUNT = 4  # channel 0 is that of clouds that are not fused
ASSIGNED_CODES = slice(UNCLASSIFIED + 1, UNLABELED_CODE)  # the LAS codes that no scanner delivers by default


class LabelReader:
    """Reads one dimension of a cloud as label keys: `channel * LABEL_CODE_COUNT + code`.

    Attributes:
        field: The dimension's name as the cloud spells it; `classification` unless another is given.
        uses_las_codes: Whether the codes have their ASPRS meanings. In another dimension every number is a label, and
            in a table's classification column 0 is one too.
        allowed_codes: For each code, the classes that `classes` allows for it: empty if the code is unlabeled, and
            None if its points are dropped.
    """

    def __init__(self, cloud: Cloud, classes: ClassMap, field: str | None = None) -> None:
        self.cloud = cloud
        self.field = cloud.layout.find_field(field or "classification") or ""
        if not self.field:
            suggestion = format_suggestion(str(field), cloud.layout.field_names)
            raise FileError(cloud.name, f"has no field '{field}'; {suggestion}")
        is_classification = self.field == "classification"
        self.uses_las_codes = is_classification and not cloud.layout.provenance.get("table_labels")

        self.reserved_codes = list(cloud.reserved_codes) if is_classification else []
        if self.uses_las_codes:
            self.reserved_codes.append(NEVER_CLASSIFIED)
        self.allowed_codes: list[AllowedClassCodes | None] = [
            classes.get_allowed_codes(code, cloud.name, self.reserved_codes, input_root=cloud.input_root)
            for code in range(UNLABELED_CODE)
        ]
        self.allowed_codes.append(())

    def read_label_keys(self, points: np.ndarray) -> np.ndarray:
        """Return the label key of each point record, as int16 of shape (point_count,)."""
        codes = self.cloud.get_field_values(points, self.field)
        if codes.dtype != np.uint8:
            codes = self._convert_to_codes(codes)
        keys = np.where(self.cloud.get_valid_mask(points), codes.astype(np.int16), np.int16(UNLABELED_CODE))
        if self.cloud.layout.is_fused and (channel_field := self.cloud.layout.find_field("channel")):
            channels = np.nan_to_num(self.cloud.get_field_values(points, channel_field)).astype(np.int16)
            keys += channels % LABEL_CHANNEL_COUNT * LABEL_CODE_COUNT
        return keys

    def _convert_to_codes(self, values: np.ndarray) -> np.ndarray:
        is_labeled = values >= 0  # false for NaN
        labels = values[is_labeled]
        is_invalid = (labels > MAX_CLASS_CODE) | (np.floor(labels) != labels)
        if is_invalid.any():
            problem = f"has the label {labels[is_invalid][0]:g}; labels are whole numbers to {MAX_CLASS_CODE}"
            raise FileError(self.cloud.name, problem)
        codes = np.full(len(values), UNLABELED_CODE, np.int16)
        codes[is_labeled] = labels
        return codes

    def build_allowed_codes_table(self, key_counts: np.ndarray) -> list[AllowedClassCodes | None]:
        """Return the allowed classes of each label key, given the cloud's number of points with each key.

        Scanners deliver class 1. If a channel has no other class while other channels do, it is unlabeled.
        """
        table = self.allowed_codes * LABEL_CHANNEL_COUNT
        is_label = np.array([bool(codes) for codes in self.allowed_codes[ASSIGNED_CODES]])
        assigned_counts = key_counts.reshape(LABEL_CHANNEL_COUNT, LABEL_CODE_COUNT)[:, ASSIGNED_CODES]
        channel_has_labels = assigned_counts[:, is_label].any(axis=1)
        if self.uses_las_codes and channel_has_labels.any():
            for channel in np.flatnonzero(~channel_has_labels):
                table[channel * LABEL_CODE_COUNT + UNCLASSIFIED] = ()
        return table
