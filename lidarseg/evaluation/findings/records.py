"""The kinds of finding, and the record of one finding."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lidarseg.io.crs import CoordinateSystem

if TYPE_CHECKING:
    from shapely import Geometry


class FindingKind(StrEnum):
    MISCLASSIFICATION = "misclassification"
    GROUND_SPIKE = "ground_spike"
    GROUND_PIT = "ground_pit"
    WATER_NOT_LEVEL = "water_not_level"
    UNFLAGGED_NOISE = "unflagged_noise"
    DATA_VOID = "data_void"
    FLIGHT_LINE_OFFSET = "flight_line_offset"
    TILE_EDGE = "tile_edge"
    CHECKPOINT_ERROR = "checkpoint_error"


class SeverityLevel(StrEnum):
    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"


# One unit of severity equals one square meter of certain confusion between building and vegetation.
MIN_SEVERITY = {SeverityLevel.HIGH: 20.0, SeverityLevel.MEDIUM: 8.0, SeverityLevel.LOW: 3.0}


class FindingKey(NamedTuple):
    """Adjacent points form one finding only if their keys are equal."""

    kind: FindingKind
    delivered_class: int | None = None
    suggested_class: int | None = None
    is_on_ground: bool = False  # the points lie on the delivered ground surface


@dataclass(frozen=True)
class FindingSection:
    """A vertical slice through a finding. Each array has one entry per point."""

    axis: int  # 0: west to east, 1: south to north
    width_meters: float
    distances: np.ndarray  # meters along `axis` from the finding's location
    elevations: np.ndarray  # meters
    delivered_codes: np.ndarray
    suggested_codes: np.ndarray
    is_flagged: np.ndarray


@dataclass(frozen=True)
class Finding:
    """One object to review. Coordinates are metric, as `CoordinateSystem.get_xyz_meters` returns them."""

    kind: FindingKind
    severity: float
    polygon: "Geometry"
    location: tuple[float, float]  # a flagged point near the center
    coordinate_system: CoordinateSystem
    file: str
    point_count: int = 0
    delivered_class: int | None = None
    suggested_class: int | None = None
    dz_meters: float | None = None  # the vertical size of the defect, where the kind has one
    detail: str = ""  # names the flight lines or the checkpoint
    section: FindingSection | None = None

    @property
    def level(self) -> SeverityLevel:
        levels = (level for level, minimum in MIN_SEVERITY.items() if self.severity >= minimum)
        return next(levels, SeverityLevel.LOW)
