"""Which class codes of a cloud lie on the terrain."""

from collections.abc import Sequence

import numpy as np

from lidarseg.io.cloud import Cloud
from lidarseg.schema.codes import CLASS_CODE_COUNT, TERRAIN_CODES, WATER

TERRAIN_FIELDS = ("Z", "classification", "withheld")  # what `read_terrain_masks` and the coordinates need decoded


def get_terrain_codes(cloud: Cloud, requested_codes: Sequence[int] = ()) -> list[int]:
    """Return `requested_codes`, or else water and the classes that the cloud marks as terrain (default: 2 and 11)."""
    if requested_codes:
        return list(requested_codes)
    codes = [definition.code for definition in cloud.classes if definition.terrain] or list(TERRAIN_CODES)
    return sorted({*codes, *get_water_codes(cloud)})


def get_water_codes(cloud: Cloud) -> list[int]:
    """Return the LAS code of water, unless the cloud gives that code another meaning."""
    names = [definition.name.lower() for definition in cloud.classes if definition.code == WATER]
    is_water = "water" in names[0] if names else not cloud.layout.provenance.get("own_codes")
    return [WATER] if is_water else []


def match_codes(classification: np.ndarray, codes: Sequence[int]) -> np.ndarray:
    """Return the mask of the points whose class is one of `codes`. A lookup table is faster than `np.isin`."""
    return np.isin(np.arange(CLASS_CODE_COUNT), codes).take(classification)


def read_terrain_masks(
    cloud: Cloud, records: np.ndarray, requested_codes: Sequence[int] = ()
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the masks of the valid `records`, of those on the terrain, and of the terrain records on water."""
    classification = cloud.get_field_values(records, "classification")
    is_valid = cloud.get_valid_mask(records)
    is_terrain = is_valid & match_codes(classification, get_terrain_codes(cloud, requested_codes))
    return is_valid, is_terrain, is_terrain & match_codes(classification, get_water_codes(cloud))
