"""One pass over a delivered file that measures everything the rules of a profile refer to."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lidarseg.core.array_store import ArrayStore, StoredArray
from lidarseg.core.parallel import map_parallel
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.las.extra_bytes import decode_las_string
from lidarseg.io.las.ogc_wkt import is_crs_vlr
from lidarseg.io.las.reader import LasFile
from lidarseg.io.las.vlr import WKT_KEY
from lidarseg.schema.codes import CLASS_CODE_COUNT
from lidarseg.schema.profile import Profile
from lidarseg.tiling.adjacency import PIXEL_SIZE_METERS, TileFootprint

POINTS_PER_HASH_BUCKET = 4_000_000  # bounds the memory of the search for duplicates
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class DeliveryFacts:
    """The header values and point statistics of one file. They are small, and can be pickled."""

    name: str
    header: np.ndarray
    point_format: int
    is_compressed: bool
    coordinate_system: CoordinateSystem
    wkt: str
    crs_record_count: int
    point_count: int
    class_counts: np.ndarray = field(default_factory=lambda: np.zeros(CLASS_CODE_COUNT, np.int64))
    withheld_class_counts: np.ndarray = field(default_factory=lambda: np.zeros(CLASS_CODE_COUNT, np.int64))
    overlap_flag_count: int = 0
    missing_source_id_count: int = 0
    missing_gps_time_count: int = 0
    first_return_count: int = 0
    max_intensity: int = 0
    max_return_count: int = 0
    duplicate_count: int = 0
    bounds: np.ndarray = field(default_factory=lambda: np.zeros(4))  # meters: min x, min y, max x, max y
    covered_area_m2: float = 0.0


def inspect_cloud(cloud: LasFile, profile: Profile, scratch_directory: Path | None = None) -> DeliveryFacts:
    """Measure `cloud` in bounded memory. Duplicates are counted only if `profile` has a rule for them."""
    layout = cloud.layout
    facts = DeliveryFacts(
        cloud.name,
        layout.header,
        layout.point_format,
        is_compressed=cloud.decoder is not None,
        coordinate_system=cloud.coordinate_system,
        wkt=decode_las_string(layout.get_vlr_data(WKT_KEY) or b""),
        crs_record_count=sum(map(is_crs_vlr, (*layout.vlrs, *layout.evlrs))),
        point_count=cloud.point_count,
    )
    footprint = TileFootprint(cloud)
    with ArrayStore(scratch_directory) as store:
        duplicates = _DuplicateCounter(store, cloud.point_count)
        for records in cloud.iter_chunks():
            _count_points(facts, cloud, records)
            footprint.add_points(records, cloud.get_xyz_meters(records))
            if profile.rules.no_duplicates:
                duplicates.add_points(records)
        facts.duplicate_count = duplicates.count_duplicates()
    if cloud.point_count:
        facts.bounds = footprint.bounds
        # Pixels on the border are only partly covered, so the bounding box is smaller for a full rectangle.
        pixel_area_m2 = len(footprint.occupancy.pixel_ids) * PIXEL_SIZE_METERS**2
        facts.covered_area_m2 = min(pixel_area_m2, float(np.prod(footprint.bounds[2:] - footprint.bounds[:2])))
    return facts


def _count_points(facts: DeliveryFacts, cloud: LasFile, records: np.ndarray) -> None:
    codes = cloud.get_field_values(records, "classification")
    is_withheld = cloud.get_field_values(records, "withheld") != 0
    facts.class_counts += np.bincount(codes, minlength=CLASS_CODE_COUNT)
    facts.withheld_class_counts += np.bincount(codes[is_withheld], minlength=CLASS_CODE_COUNT)
    if "overlap" in cloud.layout.standard_format.dimension_names:
        facts.overlap_flag_count += int(np.count_nonzero(cloud.get_field_values(records, "overlap")))
    facts.missing_source_id_count += int(np.count_nonzero(records["point_source_id"] == 0))
    has_gps_time = "gps_time" in (records.dtype.names or ())
    facts.missing_gps_time_count += int(np.count_nonzero(records["gps_time"] == 0)) if has_gps_time else len(records)
    is_first_return = cloud.get_field_values(records, "return_number") <= 1
    facts.first_return_count += int(np.count_nonzero(is_first_return & ~is_withheld))
    facts.max_intensity = max(facts.max_intensity, int(records["intensity"].max()))
    max_return_count = int(cloud.get_field_values(records, "number_of_returns").max())
    facts.max_return_count = max(facts.max_return_count, max_return_count)


class _DuplicateCounter:
    """Counts points that repeat another's X, Y, Z and GPS time, by 64-bit hashes that are compared in buckets."""

    def __init__(self, store: ArrayStore, point_count: int) -> None:
        self._store = store
        bucket_count = point_count // POINTS_PER_HASH_BUCKET + 1
        self._bucket_starts = np.array([(index << 64) // bucket_count for index in range(bucket_count)], np.uint64)
        self._chunks: list[tuple[StoredArray, list[int]]] = []  # sorted hashes, and where each bucket begins in them

    def add_points(self, records: np.ndarray) -> None:
        columns = [records[axis].astype(np.int64) for axis in "XYZ"]
        if "gps_time" in (records.dtype.names or ()):
            columns.append(records["gps_time"].astype(np.float64))
        hashes = np.zeros(len(records), np.uint64)
        for column in columns:
            hashes = (hashes ^ column.view(np.uint64)) * HASH_MULTIPLIER
            hashes ^= hashes >> np.uint64(32)
        hashes.sort()
        offsets = [*np.searchsorted(hashes, self._bucket_starts).tolist(), len(hashes)]
        self._chunks.append((self._store.store_array(hashes), offsets))

    def count_duplicates(self) -> int:
        if not self._chunks:
            return 0
        return sum(map_parallel(self._count_in_bucket, range(len(self._bucket_starts)), max_pending=1))

    def _count_in_bucket(self, index: int) -> int:
        hashes = np.concatenate([stored[offsets[index] : offsets[index + 1]] for stored, offsets in self._chunks])
        hashes.sort()
        return int(np.count_nonzero(hashes[1:] == hashes[:-1]))
