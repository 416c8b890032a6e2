"""The first pass over the training files: their extents, label counts and band samples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lidarseg.core.errors import FileError, LidarsegError
from lidarseg.core.progress import logger
from lidarseg.features.bands import BandSamples
from lidarseg.io.cloud import Cloud, compute_point_fingerprint
from lidarseg.labels.dimensions import ASSIGNED_CODES, LABEL_CHANNEL_COUNT, LABEL_CODE_COUNT, LabelReader
from lidarseg.schema.class_map import AllowedClassCodes, ClassMap
from lidarseg.tiling.adjacency import TileFootprint

LabelCounts = Counter[AllowedClassCodes]
"""The number of points with each label. A label is the tuple of the class codes that it allows."""

MAX_CLASS_INDEX = 5  # the Titan benchmark's six classes are often numbered from 0
NON_TITAN_CODES = {0, 1, 4}


@dataclass(eq=False)
class LabeledFile:
    tile: TileFootprint
    reader: LabelReader
    key_counts: np.ndarray  # the number of points with each label key of `reader`
    labels_by_key: list[AllowedClassCodes | None]
    label_counts: LabelCounts
    band_samples: BandSamples
    fingerprint: tuple[int, ...]
    is_validation: bool = False

    @classmethod
    def from_cloud(
        cls, cloud: Cloud, class_map: ClassMap, label_field: str | None, band_fields: Sequence[str]
    ) -> "LabeledFile":
        """Read `cloud` once."""
        tile = TileFootprint(cloud)
        reader = LabelReader(cloud, class_map, label_field)
        band_samples = BandSamples(band_fields)
        key_counts = np.zeros(LABEL_CHANNEL_COUNT * LABEL_CODE_COUNT, np.int64)
        fingerprint = np.zeros(3, np.int64)
        for points in cloud.iter_chunks():
            tile.add_points(points, cloud.get_xyz_meters(points))
            band_samples.add_points(cloud, points)
            key_counts += np.bincount(reader.read_label_keys(points), minlength=len(key_counts))
            fingerprint += compute_point_fingerprint(points)

        labels_by_key = reader.build_allowed_codes_table(key_counts)
        label_counts = LabelCounts()
        for key in np.flatnonzero(key_counts):
            if label := labels_by_key[key]:
                label_counts[label] += int(key_counts[key])
        has_assigned_codes = key_counts.reshape(LABEL_CHANNEL_COUNT, LABEL_CODE_COUNT)[:, ASSIGNED_CODES].any()
        if reader.uses_las_codes and not has_assigned_codes and len(label_counts) < 2:
            label_counts.clear()  # scanners deliver clouds that are all class 1
        return cls(tile, reader, key_counts, labels_by_key, label_counts, band_samples, tuple(fingerprint.tolist()))

    @property
    def cloud(self) -> Cloud:
        return self.tile.cloud

    @property
    def name(self) -> str:
        return self.cloud.name


def count_labels(files: Sequence[LabeledFile]) -> LabelCounts:
    return sum((file.label_counts for file in files), LabelCounts())


def list_labeled_codes(label_counts: LabelCounts) -> list[int]:
    """Return the class codes that any label allows, sorted."""
    return sorted({code for label in label_counts for code in label})


def select_labeled_files(
    files: Sequence[LabeledFile], class_map_name: str | None, min_class_count: int
) -> list[LabeledFile]:
    """Return the `files` that have labels. Raises `LidarsegError` if their labels cannot train a model."""
    codes = list_labeled_codes(count_labels(files))
    if len(codes) < min_class_count:
        subject = files[0].name if len(files) == 1 else "the training data"
        problem = "has only one class" if codes else "has no labels"
        raise FileError(subject, f"{problem}; label it, or name the field with --label-field")
    if str(class_map_name).lower() == "titan" and max(codes) <= MAX_CLASS_INDEX and NON_TITAN_CODES & set(codes):
        raise LidarsegError("these labels run from 0 to 5, in an unknown order; give --classes a TOML file")
    for file in files:
        if not file.label_counts:
            logger.warning(f"{file.name} has no labels, and is left out.")
    return [file for file in files if file.label_counts]
