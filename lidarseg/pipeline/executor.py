"""Computes the points that leave each stage, on demand.

PDAL's stages run in segments. A segment is executed when a lidarseg stage or a writer needs its points, and it starts
from input files or from the stored views of earlier stages.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lidarseg.core.errors import attach_file_context
from lidarseg.core.progress import ProgressCallback, logger, scale_progress
from lidarseg.io.pdal import execute_pdal_stages, get_point_views, prepare_foreign_view
from lidarseg.io.view_fields import find_lost_fields
from lidarseg.io.views import save_view
from lidarseg.pipeline.filters import MULTI_VIEW_FILTERS, TaggedView, apply_filter
from lidarseg.pipeline.graph import PipelineStage, StageKind, resolve_sources
from lidarseg.pipeline.readers import is_local_las, is_native_reader
from lidarseg.pipeline.reprojection import add_reprojection
from lidarseg.pipeline.segment import (
    REPROJECTION,
    PdalSegment,
    PointStream,
    changes_crs,
    find_crs_conflict,
    get_declared_system,
)
from lidarseg.pipeline.stages import parse_stage_options
from lidarseg.pipeline.workspace import PipelineWorkspace

MERGE = "filters.merge"
# These produce a mesh or a raster, which a LAS file cannot store.
MESH_FILTERS = ("filters.delaunay", "filters.faceraster", "filters.greedyprojection", "filters.poisson")
# These formats have records without a position, which must be removed before any stage uses them.
READERS_WITH_INVALID_RECORDS = ("readers.e57", "readers.pcd")


class PipelineExecutor:
    """Executes the readers and filters among `stages`, each at most once if several stages use its points."""

    def __init__(
        self, stages: Sequence[PipelineStage], workspace: PipelineWorkspace, progress: ProgressCallback
    ) -> None:
        self.workspace = workspace
        self._progress = progress
        self._views: dict[PipelineStage, list[Path]] = {}
        self._lidarseg_stages = [stage for stage in stages if stage.is_lidarseg_stage]
        consumer_counts = Counter(source for stage in stages for source in resolve_sources(stage.inputs))
        self._shared_filters = {
            stage
            for stage, consumer_count in consumer_counts.items()
            if consumer_count > 1 and stage.kind is StageKind.FILTER and stage.type not in MESH_FILTERS
        }

    def get_views(self, stages: Sequence[PipelineStage], is_exact: bool = False) -> list[Path]:
        """Return the output of `stages` as LAS files. `is_exact` is as in `save_view`."""
        for stage in stages:
            if stage not in self._views:
                self._views[stage] = self._compute_views(stage, is_exact)
        return [view for stage in stages for view in self._views[stage]]

    def get_merged_view(self, stages: Sequence[PipelineStage], is_exact: bool = False) -> Path:
        """Return the output of `stages` as one LAS file."""
        if len(stages) == 1 and self._is_stored(stages[0]) and len(views := self.get_views(stages)) == 1:
            return views[0]
        segment = PdalSegment()
        stream = segment.add_stage(MERGE, {}, self.add_sources(segment, stages))
        return self._execute_segment(segment, stream, is_exact)[0]

    def add_sources(
        self, segment: PdalSegment, stages: Sequence[PipelineStage], needs_crs: bool = False
    ) -> list[PointStream]:
        """Add to `segment` everything that produces the points of `stages`, and return the resulting streams.

        If the CRS is needed, as it is to compare several sources, a stage whose CRS is not yet known is executed now.
        """
        needs_crs = needs_crs or len(stages) > 1 or any(len(stage.files) > 1 for stage in stages)
        streams = []
        for stage in stages:
            if self._is_stored(stage) or (needs_crs and self._has_unknown_crs(stage)):
                streams += [segment.add_las_reader(self.workspace.open_view(view)) for view in self.get_views([stage])]
            elif stage.kind is StageKind.READER:
                streams += [self._add_reader(segment, stage, file_name) for file_name in stage.files or [None]]
            else:
                streams += self._add_filter(segment, stage)
        return streams

    def get_stage_progress(self, stage: PipelineStage) -> ProgressCallback:
        """Return the callback for a lidarseg stage. Each has an equal part of the run; PDAL reports no progress."""
        index, stage_count = self._lidarseg_stages.index(stage), len(self._lidarseg_stages)
        return scale_progress(self._progress, index / stage_count, (index + 1) / stage_count)

    def _is_stored(self, stage: PipelineStage) -> bool:
        """Return whether later stages read the output of `stage` from LAS files."""
        if stage.is_lidarseg_stage or stage in self._shared_filters or stage in self._views:
            return True
        return is_native_reader(stage) or stage.driver in READERS_WITH_INVALID_RECORDS

    def _has_unknown_crs(self, stage: PipelineStage) -> bool:
        if self._is_stored(stage) or stage.type in (REPROJECTION, *MESH_FILTERS):
            return False
        if changes_crs(stage.type, stage.options):
            return True
        if stage.kind is StageKind.READER:
            return not all(is_local_las(stage, file_name) for file_name in stage.files or [None])
        return any(map(self._has_unknown_crs, resolve_sources(stage.inputs)))

    def _add_reader(self, segment: PdalSegment, reader: PipelineStage, file_name: Any) -> PointStream:
        driver = reader.get_driver(file_name)
        if not is_local_las(reader, file_name):
            return segment.add_foreign_reader(driver, reader.options, file_name)
        cloud = self.workspace.open_view(self.workspace.import_source(file_name))
        return segment.add_las_reader(cloud, driver, reader.options)

    def _add_filter(self, segment: PdalSegment, stage: PipelineStage) -> list[PointStream]:
        """Inputs in different CRSs pass through separate copies of the filter, since a reprojection may follow."""
        inputs = self.add_sources(segment, resolve_sources(stage.inputs), needs_crs=stage.type == REPROJECTION)
        if stage.type == REPROJECTION:
            return [add_reprojection(segment, stage.options, stream) for stream in inputs]
        _, conflict = find_crs_conflict(inputs)
        groups = [[stream] for stream in inputs] if conflict and stage.type != MERGE else [inputs]
        return [segment.add_stage(stage.type, stage.options, group) for group in groups]

    def _compute_views(self, stage: PipelineStage, is_exact: bool) -> list[Path]:
        if stage.is_lidarseg_stage:
            return self._apply_lidarseg_filter(stage)
        if is_native_reader(stage):
            return [self.workspace.import_source(path) for path in stage.files]
        if stage.kind is StageKind.READER:
            views = []
            for file_name in stage.files or [None]:
                segment = PdalSegment()
                views += self._execute_segment(segment, self._add_reader(segment, stage, file_name), is_exact)
            return views
        segment = PdalSegment()
        streams = self._add_filter(segment, stage)
        if len(streams) > 1:  # PDAL executes only one terminal stage; this one changes nothing
            streams = [segment.add_stage("filters.decimation", {"step": 1}, streams)]
        return self._execute_segment(segment, streams[0], is_exact)

    def _apply_lidarseg_filter(self, stage: PipelineStage) -> list[Path]:
        sources = resolve_sources(stage.inputs)
        if stage.type in MULTI_VIEW_FILTERS:
            views = [TaggedView(source.tag, view) for source in sources for view in self.get_views([source])]
        else:
            views = [TaggedView("", self.get_merged_view(sources))]
        arguments = parse_stage_options(stage.type, stage.options)
        return apply_filter(self.workspace, stage.type, arguments, views, self.get_stage_progress(stage))

    def _execute_segment(self, segment: PdalSegment, stream: PointStream, is_exact: bool) -> list[Path]:
        """Run `segment`, which ends in `stream`, and store each of its views."""
        pipeline = execute_pdal_stages(segment.stages)
        if stream.coordinate_system is None:
            wkt = pipeline.srswkt2 or None
        else:
            wkt = stream.coordinate_system.to_wkt() if stream.is_reprojected else None
        arrays = get_point_views(pipeline)
        del pipeline  # frees PDAL's copy of the points

        # The first origin supplies the header, so one that has a CRS is preferred.
        origins = sorted(segment.origins, key=lambda cloud: get_declared_system(cloud).crs is None)
        layouts, name = [cloud.layout for cloud in origins], stream.source_name
        if lost_fields := find_lost_fields(arrays[0], layouts):
            logger.warning(
                f"{name}: PDAL does not keep these extra fields under their names: {', '.join(lost_fields)}."
            )
        views = []
        for array in arrays:
            views.append(self.workspace.create_view_path(name))
            with attach_file_context(name):
                if segment.foreign_drivers:
                    array = prepare_foreign_view(array, name)
                save_view(array, views[-1], layouts, wkt, is_exact or bool(segment.foreign_drivers), segment.is_metric)
        return views
