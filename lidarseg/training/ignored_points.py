"""The points that a class map ignores, and the check that they do not hide one of its classes.

A network never learns what ignored points are. If they are the trees of a scene, it gives trees another class, while
the validation scores, which leave them out too, stay perfect.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from lidarseg.core.errors import LidarsegError
from lidarseg.labels.dimensions import LABEL_CODE_COUNT, UNLABELED_CODE
from lidarseg.schema.class_map import ClassMap
from lidarseg.schema.codes import HIGH_NOISE, LOW_NOISE
from lidarseg.training.labeled_files import LabeledFile

MIN_ELEVATED_HEIGHT_METERS = 2.5  # above cars, hedges and fences
MAX_ELEVATED_IGNORED_FRACTION = 0.03  # of the labeled and ignored points
SAMPLE_POINT_COUNT = 200_000  # over all files
MIN_FILE_SAMPLE_POINT_COUNT = 5_000
LOWEST_QUANTILE = 0.05  # of the heights in a file with no terrain labels: its ground level


def compute_ignored_fraction(files: Sequence[LabeledFile]) -> float:
    """Return the fraction of the classified points whose code the class map ignores."""
    ignored_count = sum(int(file.key_counts[_get_ignored_key_mask(file)].sum()) for file in files)
    return ignored_count / (ignored_count + sum(file.label_counts.total() for file in files))


def check_ignored_points(files: Sequence[LabeledFile], class_map: ClassMap, model_codes: Sequence[int]) -> None:
    """Raise `LidarsegError` if many ignored points are elevated while the model lacks a class of the map."""
    missing_classes = [
        class_map.get_class_definition(entry.code)
        for entry in class_map.classes
        if entry.code not in (*model_codes, LOW_NOISE, HIGH_NOISE)
    ]
    missing_names = [definition.name for definition in missing_classes if not definition.terrain]
    if not missing_names or compute_ignored_fraction(files) <= MAX_ELEVATED_IGNORED_FRACTION:
        return

    sample_size = max(SAMPLE_POINT_COUNT // len(files), MIN_FILE_SAMPLE_POINT_COUNT)
    elevated_counts = sum(_count_elevated_ignored_points(file, class_map, sample_size) for file in files)
    classified_count = sum(file.label_counts.total() for file in files) / (1 - compute_ignored_fraction(files))
    elevated_fraction = np.sum(elevated_counts) / classified_count
    if elevated_fraction > MAX_ELEVATED_IGNORED_FRACTION:
        code = int(np.argmax(elevated_counts))
        raise LidarsegError(
            f"the class map ignores {elevated_fraction:.0%} of the points although they are above the ground (mostly "
            f"code {code}), and no point is labelled {' or '.join(missing_names)}, so the model would misclassify "
            f"them; merge code {code} into a class in a --classes TOML file, leave out --classes to learn it as its "
            "own class, add files with the missing labels, or use --from with a model that has them"
        )


def _get_ignored_key_mask(file: LabeledFile) -> np.ndarray:
    """Return whether the map ignores each label key. Codes that are unlabeled by definition do not count."""
    reader = file.reader
    is_ignored = np.array([label == () for label in reader.allowed_codes])
    is_ignored[[*reader.reserved_codes, UNLABELED_CODE]] = False
    return np.resize(is_ignored, len(file.key_counts))


def _count_elevated_ignored_points(file: LabeledFile, class_map: ClassMap, sample_size: int) -> np.ndarray:
    """Estimate from about `sample_size` points how many of each ignored code are above the nearest terrain point."""
    stride = max(file.cloud.point_count // sample_size, 1) | 1  # odd, since channels and returns alternate
    points = np.concatenate([chunk[::stride].copy() for chunk in file.cloud.iter_chunks()])
    xyz, keys = file.cloud.get_xyz_meters(points).T, file.reader.read_label_keys(points)
    terrain_codes = {code for code in range(UNLABELED_CODE) if class_map.get_class_definition(code).terrain}
    is_terrain_key = np.array([bool(terrain_codes.intersection(label or ())) for label in file.labels_by_key])
    terrain_xyz = xyz[is_terrain_key[keys]]
    is_ignored = _get_ignored_key_mask(file)[keys]
    if len(terrain_xyz):
        _, nearest_indices = KDTree(terrain_xyz[:, :2]).query(xyz[is_ignored, :2])
        terrain_z = terrain_xyz[nearest_indices, 2]
    else:
        terrain_z = np.quantile(xyz[:, 2], LOWEST_QUANTILE)
    is_elevated = xyz[is_ignored, 2] - terrain_z > MIN_ELEVATED_HEIGHT_METERS
    return stride * np.bincount(keys[is_ignored][is_elevated] % LABEL_CODE_COUNT, minlength=LABEL_CODE_COUNT)
