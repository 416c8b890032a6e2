"""Writing a cloud's blocks as LAS or as a NumPy array."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from lidarseg.core.errors import FileError, attach_file_context
from lidarseg.features.block_sampling import PointBlock
from lidarseg.geometry.pyramid import repeat_rows
from lidarseg.io.atomic import open_atomic_output
from lidarseg.io.cloud import Cloud
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.las.conversion import convert_points
from lidarseg.io.las.extra_bytes import DESCRIPTION_PREFIX, ExtraBytesDescriptor
from lidarseg.io.tabular.npy import write_npy_blocks
from lidarseg.schema.features import FUSED_FIELDS
from lidarseg.schema.metadata import ModelMetadata


def write_block_cloud(
    output: Path, cloud: Cloud, blocks: Iterable[PointBlock], files: CloudStore, overwrite: bool
) -> tuple[int, int]:
    """Write the `blocks` of `cloud` with all its fields, plus `block` and `core`. Returns block and point counts."""
    block_field = cloud.layout.find_available_name("block", "<u4")
    core_field = cloud.layout.find_available_name("core", "u1")
    added_fields = [
        ExtraBytesDescriptor.from_dtype(block_field, "<u4", DESCRIPTION_PREFIX + "block, from 0"),
        ExtraBytesDescriptor.from_dtype(core_field, "u1", DESCRIPTION_PREFIX + "1 core, 0 context"),
    ]
    with attach_file_context(cloud.name):
        layout = cloud.layout.with_extras(added_fields)
    if "stamp" in layout.provenance:  # --resume would mistake this file for its input
        layout = layout.with_provenance({key: value for key, value in layout.provenance.items() if key != "stamp"})
    block_sizes: list[int] = []

    def build_chunks() -> Iterator[np.ndarray]:
        for index, block in enumerate(blocks):
            records = convert_points(block.records, cloud.layout, layout)
            layout.get_stored_field(records, block_field)[:] = index
            layout.get_stored_field(records, core_field)[:] = block.is_core
            block_sizes.append(len(records))
            yield records

    files.write_cloud(output, layout, build_chunks(), overwrite=overwrite)
    return len(block_sizes), sum(block_sizes)


def list_array_columns(cloud: Cloud, metadata: ModelMetadata | None) -> tuple[str, ...]:
    """Return the columns of a block array, in the order of the paper's data: coordinates, bands, label."""
    bands = [name for name in FUSED_FIELDS if name in cloud.layout.field_names] or ["intensity"]
    if metadata:
        bands += [band.field for band in metadata.inputs.bands if band.field != "intensity"]
    band_fields = dict.fromkeys(filter(None, map(cloud.layout.find_field, bands)))
    return ("x", "y", "z", *band_fields, "label" if cloud.layout.provenance.get("table_labels") else "classification")


def write_block_array(
    output: Path, cloud: Cloud, blocks: Iterable[PointBlock], block_size: int, columns: Sequence[str], overwrite: bool
) -> int:
    """Write a .npy file of shape (block_count, block_size, column_count), and return `block_count`.

    `columns` are those of `list_array_columns`. Coordinates are in meters, and a short block repeats its points.
    """
    band_fields = columns[3:-1]

    def build_arrays() -> Iterator[np.ndarray]:
        for records, _ in blocks:
            codes = cloud.get_field_values(records, "classification")
            labels = np.where(np.isin(codes, cloud.reserved_codes), 0, codes)
            bands = [cloud.get_field_values(records, name) for name in band_fields]
            yield repeat_rows(np.column_stack([*cloud.get_xyz_meters(records), *bands, labels]), block_size)

    classes = cloud.layout.provenance.get("classes", [])
    with open_atomic_output(output, overwrite=overwrite) as stream:
        block_count = write_npy_blocks(stream, build_arrays(), block_size, columns, classes)
        if not block_count:
            raise FileError(cloud.name, "has no points to divide into blocks")
    return block_count
