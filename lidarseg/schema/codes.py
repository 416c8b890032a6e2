"""The standard classification codes of LAS 1.4 (R15, table 17)."""

from collections.abc import Iterable

from lidarseg.core.validation import require_condition

NEVER_CLASSIFIED = 0
UNCLASSIFIED = 1
GROUND = 2
LOW_VEGETATION = 3
MEDIUM_VEGETATION = 4
HIGH_VEGETATION = 5
BUILDING = 6
LOW_NOISE = 7
WATER = 9
RAIL = 10
ROAD = 11
OVERLAP = 12  # in point formats 0 to 5; later formats have a flag for it
WIRE_GUARD = 13
WIRE = 14
TOWER = 15
WIRE_CONNECTOR = 16
BRIDGE_DECK = 17
HIGH_NOISE = 18

MAX_CLASS_CODE = 255
MAX_LEGACY_CLASS_CODE = 31  # in point formats 0 to 5
CLASS_CODE_COUNT = MAX_CLASS_CODE + 1
TERRAIN_CODES = (GROUND, ROAD)

ASPRS_CLASS_NAMES = {
    NEVER_CLASSIFIED: "Never classified",
    UNCLASSIFIED: "Other",
    GROUND: "Ground",
    LOW_VEGETATION: "Low vegetation",
    MEDIUM_VEGETATION: "Medium vegetation",
    HIGH_VEGETATION: "High vegetation",
    BUILDING: "Building",
    LOW_NOISE: "Low noise",
    WATER: "Water",
    RAIL: "Rail",
    ROAD: "Road",
    OVERLAP: "Overlap",
    WIRE_GUARD: "Wire guard",
    WIRE: "Wire",
    TOWER: "Pylon",
    WIRE_CONNECTOR: "Wire connector",
    BRIDGE_DECK: "Bridge deck",
    HIGH_NOISE: "High noise",
}


def validate_class_codes(codes: Iterable[int]) -> None:
    """Raise a `LidarsegError` for a code that LAS cannot store."""
    for code in codes:
        require_condition(0 <= code <= MAX_CLASS_CODE, f"code {code} is outside 0 to 255, the range of LAS classes")
