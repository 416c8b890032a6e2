"""Group the points that a detector flagged in one cell into fragments: the parts of findings in that cell."""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy import ndimage

from lidarseg.evaluation.findings.records import FindingKey, FindingSection
from lidarseg.evaluation.findings.window import CellWindow, find_runs

MAX_SECTIONS_PER_KEY = 20
MAX_SECTION_POINTS = 1500
SECTION_HALF_LENGTH_METERS = 20.0
MAX_OUTLINE_RUNS = 130  # scattered points get a coarser outline, which bounds the vertices and the time


@dataclass(frozen=True)
class Evidence:
    """Points of one window that a detector flagged for the same reason."""

    key: FindingKey
    indices: np.ndarray  # into the window's point arrays
    severities: np.ndarray  # per point; a finding's severity is their sum
    dz_meters: np.ndarray | None = None  # per point
    detail: str = ""
    buffer_pixels: int = 1  # points are connected if their buffers touch


@dataclass(frozen=True)
class PixelMask:
    """A region as a boolean raster, indexed [x, y], whose south-west corner is `origin` (meters)."""

    origin: tuple[float, float]
    pixel_size: float
    mask: np.ndarray

    @property
    def run_count(self) -> int:
        return int(np.count_nonzero(np.diff(self.mask, axis=1, prepend=False) & self.mask))

    def halve_resolution(self) -> "PixelMask":
        """Return a region of pixels twice as large that contains this one."""
        padded = np.pad(self.mask, [(0, length % 2) for length in self.mask.shape])
        return PixelMask(self.origin, 2 * self.pixel_size, padded.reshape(len(padded) // 2, 2, -1, 2).any((1, 3)))

    def to_polygon(self) -> shapely.Geometry:
        steps = np.diff(self.mask.astype(np.int8), axis=1, prepend=0, append=0)
        x_indices, y_starts = np.nonzero(steps == 1)
        y_stops = np.nonzero(steps == -1)[1]
        west = self.origin[0] + self.pixel_size * x_indices
        south, north = self.origin[1] + self.pixel_size * y_starts, self.origin[1] + self.pixel_size * y_stops
        return shapely.union_all(shapely.box(west, south, west + self.pixel_size, north))


@dataclass
class Fragment:
    """The part of a finding whose points one window owns. The fields are those of `Finding`."""

    key: FindingKey
    outline: PixelMask
    severity: float
    point_count: int
    location: tuple[float, float]
    file_index: int
    delivered_class: int | None  # the most frequent code, where the key stands for several
    dz_meters: float | None
    detail: str
    section: FindingSection | None


def group_evidence(
    window: CellWindow,
    evidence: Evidence,
    min_severity: float,
    max_count: int | None = None,
    with_sections: bool = True,
) -> list[Fragment]:
    """Return a fragment for each connected component of `evidence`, most severe first, up to `max_count`.

    `min_severity` applies to a component's sum over the whole window, so that an object on a cell border is kept.
    """
    if evidence.severities.sum() < min_severity:
        return []
    is_flagged = window.sum_by_pixel(evidence.indices) > 0
    components, _ = ndimage.label(_buffer_mask(is_flagged, evidence.buffer_pixels))
    point_components = components.ravel()[window.pixels[evidence.indices]]
    is_severe = np.bincount(point_components, evidence.severities) >= min_severity
    selected = np.flatnonzero(is_severe[point_components] & window.is_owned[evidence.indices])
    selected = selected[np.argsort(point_components[selected], kind="stable")]
    groups = [selected[start : start + count] for start, count in zip(*find_runs(point_components[selected]))]
    groups.sort(key=lambda group: -evidence.severities[group].sum())
    return [
        _build_fragment(window, evidence, group, with_sections and rank < MAX_SECTIONS_PER_KEY)
        for rank, group in enumerate(groups[:max_count])
    ]


def _buffer_mask(mask: np.ndarray, buffer_pixels: int) -> np.ndarray:
    return ndimage.maximum_filter(mask, size=2 * buffer_pixels + 1, mode="constant")


def _build_fragment(window: CellWindow, evidence: Evidence, group: np.ndarray, with_section: bool) -> Fragment:
    """`group` indexes the arrays of `evidence`."""
    indices, severities = evidence.indices[group], evidence.severities[group]
    x, y = window.x[indices], window.y[indices]
    squared_distances = (x - np.average(x, weights=severities)) ** 2 + (y - np.average(y, weights=severities)) ** 2
    center_index = int(indices[squared_distances.argmin()])
    longer_axis = int(np.ptp(y) > np.ptp(x))
    key = evidence.key
    return Fragment(
        key=key,
        outline=_build_outline(window, indices, evidence.buffer_pixels),
        severity=float(severities.sum()),
        point_count=len(indices),
        location=(window.origin[0] + float(window.x[center_index]), window.origin[1] + float(window.y[center_index])),
        file_index=int(window.file_indices[center_index]),
        delivered_class=None if key.delivered_class is None else _find_mode(window.delivered_codes[indices]),
        dz_meters=None if evidence.dz_meters is None else float(np.median(evidence.dz_meters[group])),
        detail=evidence.detail,
        section=extract_section(window, center_index, longer_axis, evidence.indices) if with_section else None,
    )


def _find_mode(codes: np.ndarray) -> int:
    return int(np.bincount(codes).argmax())


def _build_outline(window: CellWindow, indices: np.ndarray, buffer_pixels: int) -> PixelMask:
    x_indices, y_indices = np.divmod(window.pixels[indices], window.shape[1])
    x_start, y_start = int(x_indices.min()) - buffer_pixels, int(y_indices.min()) - buffer_pixels
    mask = np.zeros(
        (x_indices.max() + buffer_pixels + 1 - x_start, y_indices.max() + buffer_pixels + 1 - y_start), bool
    )
    mask[x_indices - x_start, y_indices - y_start] = True
    origin = window.origin[0] + x_start * window.pixel_size, window.origin[1] + y_start * window.pixel_size
    outline = PixelMask(origin, window.pixel_size, _buffer_mask(mask, buffer_pixels))
    while outline.run_count > MAX_OUTLINE_RUNS:
        outline = outline.halve_resolution()
    return outline


def extract_section(window: CellWindow, center_index: int, axis: int, flagged_indices: np.ndarray) -> FindingSection:
    """Cut a slice two pixels wide along `axis` through the point at `center_index`, which it always contains."""
    along, across = (window.x, window.y) if axis == 0 else (window.y, window.x)
    indices = np.flatnonzero(np.abs(across - across[center_index]) <= window.pixel_size)
    indices = indices[np.abs(along[indices] - along[center_index]) <= SECTION_HALF_LENGTH_METERS]
    offsets = np.abs(across[indices] - across[center_index])
    nearest = np.argsort(offsets, kind="stable")[:MAX_SECTION_POINTS]
    indices = indices[nearest]
    is_flagged = np.zeros(len(along), bool)
    is_flagged[flagged_indices] = True
    return FindingSection(
        axis=axis,
        width_meters=2 * float(offsets[nearest[-1]]),
        distances=along[indices] - along[center_index],
        elevations=window.z[indices],
        delivered_codes=window.delivered_codes[indices],
        suggested_codes=window.suggested_codes[indices],
        is_flagged=is_flagged[indices],
    )
