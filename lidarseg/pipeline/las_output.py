"""`writers.las` and `writers.copc`.

lidarseg's own writer produces every local output. If the stage has options, PDAL first applies them to a scratch copy,
and what PDAL loses on the way is restored.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lidarseg.io.formats import is_copc_path
from lidarseg.io.las.extra_bytes import ExtraBytesDescriptor
from lidarseg.io.las.header import FIRST_EXTENDED_FORMAT
from lidarseg.io.las.layout import LasLayout, normalize_field_name
from lidarseg.io.las.projection import with_coordinate_system
from lidarseg.io.las.reader import LasFile
from lidarseg.io.las.vlr import CLASS_LOOKUP_KEY
from lidarseg.io.view_fields import describe_unscaled_field, encode_extra_values, index_extra_fields, is_scaled
from lidarseg.io.views import restore_overlap_class, without_resume_stamp
from lidarseg.pipeline.graph import PipelineStage
from lidarseg.pipeline.pdal_output import execute_pdal_writer
from lidarseg.pipeline.reprojection import parse_srs
from lidarseg.pipeline.segment import PdalSegment, get_declared_system
from lidarseg.pipeline.workspace import PipelineWorkspace

# PDAL's own defaults drop extra fields and round coordinates to 0.01.
PRESERVING_OPTIONS = {"forward": "all", "extra_dims": "all"}
COPC_ONLY_OPTIONS = ("pipeline", "fixed_seed", "threads")
COMPRESSION_VALUES = ("true", "laszip", "lazperf")
EXTENDED_MINOR_VERSION = 4
LEGACY_FALLBACK_FORMAT = 3  # holds GPS time and RGB


def has_only_preserving_options(writer: PipelineStage) -> bool:
    """Return whether `writer` asks for nothing but an unchanged copy, which needs no PDAL."""
    return all(PRESERVING_OPTIONS.get(option) == value for option, value in writer.options.items())


def sets_scale(writer: PipelineStage) -> bool:
    """Return whether `writer` rounds coordinates to a scale of its own."""
    return any(option.startswith("scale_") for option in writer.options)


def write_las_draft(workspace: PipelineWorkspace, writer: PipelineStage, view: Path, draft: Path) -> None:
    """Write `view` to `draft` in the format that `writer` and the name of `draft` select."""
    cloud = workspace.open_view(view)
    layout, chunks = cloud.layout, cloud.iter_chunks()
    if not has_only_preserving_options(writer):
        layout, chunks = _apply_writer_options(workspace, writer.options, cloud)
    if writer.driver == "writers.copc" or is_copc_path(draft):
        suffix = ".copc.laz"
    else:
        is_compressed = str(writer.options.get("compression")).lower() in COMPRESSION_VALUES
        suffix = ".laz" if is_compressed else draft.suffix
    path = workspace.store.create_scratch_path(suffix)
    workspace.store.write_cloud(path, layout, chunks, overwrite=False)
    path.rename(draft)


def write_remote_las(workspace: PipelineWorkspace, writer: PipelineStage, view: Path) -> None:
    """Have PDAL write `view` to the writer's URL."""
    cloud, segment = workspace.open_view(view), PdalSegment()
    options = _complete_options(writer.options, cloud.layout)
    if writer.driver == "writers.copc":
        options = {name: value for name, value in options.items() if name not in ("dataformat_id", "minor_version")}
    segment.add_stage(writer.driver, options | {"filename": writer.files[0]}, [segment.add_las_reader(cloud)])
    execute_pdal_writer(segment, None)


def _complete_options(given_options: Mapping[str, Any], source: LasLayout) -> dict[str, Any]:
    """Add the defaults that preserve `source`, as far as they are consistent with `given_options`."""
    options = PRESERVING_OPTIONS | {("dataformat_id" if k == "format" else k): v for k, v in given_options.items()}
    for axis in "xyz":
        if f"scale_{axis}" in options:  # the old offset may not suit a new scale
            options.setdefault(f"offset_{axis}", "auto")
    is_legacy_version = int(options.get("minor_version", EXTENDED_MINOR_VERSION)) < EXTENDED_MINOR_VERSION
    if is_legacy_version:
        options.setdefault(
            "dataformat_id", LEGACY_FALLBACK_FORMAT if source.has_extended_format else source.point_format
        )
    elif options["forward"] == "all":
        options.setdefault("dataformat_id", source.point_format)  # PDAL selects the extra fields before it forwards
    if int(options.get("dataformat_id", 0)) >= FIRST_EXTENDED_FORMAT:
        options.setdefault("minor_version", EXTENDED_MINOR_VERSION)
    return options


def _apply_writer_options(
    workspace: PipelineWorkspace, given_options: Mapping[str, Any], source: LasFile
) -> tuple[LasLayout, Iterator[np.ndarray]]:
    """Return the layout and the point records of `source` after PDAL's LAS writer has applied `given_options`."""
    options = _complete_options(given_options, source.layout)
    if str(options.get("pipeline")).lower() == "true":
        options["pdal_metadata"] = True  # the LAS writer's option, which includes the pipeline
    options = {name: value for name, value in options.items() if name not in (*COPC_ONLY_OPTIONS, "compression")}
    copy_path, segment = workspace.store.create_scratch_path(), PdalSegment()
    segment.add_stage("writers.las", options | {"filename": str(copy_path)}, [segment.add_las_reader(source)])
    execute_pdal_writer(segment, copy_path.parent)
    copy = LasFile(copy_path, name=source.name)

    originals = index_extra_fields([source.layout])
    keeps_all_types = options["extra_dims"] == "all"
    extras = tuple(
        _restore_descriptor(extra, originals.get(normalize_field_name(extra.name)), keeps_all_types)
        for extra in copy.layout.extras
    )
    layout = without_resume_stamp(replace(copy.layout, extras=extras))
    if layout.header["minor"] < EXTENDED_MINOR_VERSION:  # PDAL forwards the WKT bit, and loses the unit of Z
        system = parse_srs(options["a_srs"]) if options.get("a_srs") else get_declared_system(source)
        layout = with_coordinate_system(layout, system)
    if options["forward"] == "all":
        for vlr in source.layout.vlrs:
            if vlr.key == CLASS_LOOKUP_KEY:  # PDAL forwards no VLR that the specification defines
                layout = layout.with_vlr(vlr)
    return layout, _iter_restored_records(copy, layout, source.layout)


def _restore_descriptor(
    written: ExtraBytesDescriptor, original: ExtraBytesDescriptor | None, keeps_all_types: bool
) -> ExtraBytesDescriptor:
    """PDAL keeps only the name and type of an extra field, and writes a scaled field as float64."""
    if original is None or original.dtype.shape or written.dtype.shape:
        return written
    if keeps_all_types or (written.dtype == original.dtype and not is_scaled(original)):
        return original.without_range()
    return describe_unscaled_field(written.name, written.dtype, original)


def _iter_restored_records(copy: LasFile, layout: LasLayout, source: LasLayout) -> Iterator[np.ndarray]:
    """Yield the records of PDAL's `copy` in `layout`, which differs from the copy's only in its extra fields."""
    for written_records in copy.iter_chunks():
        records = np.zeros(len(written_records), layout.dtype)
        for name in layout.standard_format.dtype().names:
            records[name] = written_records[name]
        for index, extra in enumerate(layout.extras):
            values = written_records[f"extra {index}"]
            records[f"extra {index}"] = encode_extra_values(values, extra) if is_scaled(extra) else values
        if layout.has_extended_format and not source.has_extended_format:
            restore_overlap_class(records, layout, layout.get_field_values(records, "overlap") > 0)
        yield records
