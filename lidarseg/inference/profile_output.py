"""What a delivery profile changes in a classified cloud: its header, CRS records, class codes and flags."""

from dataclasses import replace

import numpy as np

from lidarseg.core.errors import LidarsegError
from lidarseg.io.crs import CoordinateSystem
from lidarseg.io.las.conversion import upgrade_point_format
from lidarseg.io.las.header import WKT_BIT
from lidarseg.io.las.layout import LasLayout
from lidarseg.io.las.ogc_wkt import find_wkt_defect, is_crs_vlr, normalize_wkt
from lidarseg.schema.codes import CLASS_CODE_COUNT, GROUND, UNCLASSIFIED, WATER
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.schema.profile import Profile


def build_code_table(profile: Profile | None, metadata: ModelMetadata) -> np.ndarray:
    """Return the code to write for each predicted code: uint8, shape (256,)."""
    table = np.arange(CLASS_CODE_COUNT, dtype=np.uint8)
    if profile is None:
        return table
    if profile.terrain == "ground":
        terrain_codes = [definition.code for definition in metadata.classes if definition.terrain]
        table[[code for code in terrain_codes if code != WATER]] = GROUND
    for predicted_code, written_code in profile.map.items():
        table[int(predicted_code)] = written_code
    table[np.isin(table, profile.rules.forbidden_classes)] = UNCLASSIFIED
    return table


def apply_profile_layout(profile: Profile, layout: LasLayout, coordinate_system: CoordinateSystem) -> LasLayout:
    """Return `layout` with the version, point format, source id and CRS record that `profile` requires."""
    rules = profile.rules
    if rules.las_1_4:
        if layout.header["minor"] > 4:
            raise LidarsegError(f"is LAS 1.{layout.header['minor']}, and profile {profile.name} requires LAS 1.4")
        layout = upgrade_point_format(layout, coordinate_system, (), extended=True)
    if rules.file_source_id is not None:
        layout = layout.with_header(source_id=rules.file_source_id)
    if rules.wkt_crs:
        wkt = normalize_wkt(coordinate_system.to_wkt())
        if not wkt:
            raise LidarsegError(f"has no CRS, which profile {profile.name} requires; assign one with --crs")
        if defect := find_wkt_defect(wkt):
            raise LidarsegError(f"has a CRS that profile {profile.name} does not allow: its WKT {defect}")
        layout = replace(
            layout,
            vlrs=tuple(vlr for vlr in layout.vlrs if not is_crs_vlr(vlr)),
            evlrs=tuple(vlr for vlr in layout.evlrs if not is_crs_vlr(vlr)),
        )
        layout = layout.with_wkt(wkt).with_header(encoding=layout.header["encoding"] | WKT_BIT)
    return layout


def apply_profile_flags(profile: Profile, layout: LasLayout, records: np.ndarray, codes: np.ndarray) -> None:
    """Set the flags of the output `records`, and replace forbidden `codes` with class 1. Modifies both in place."""
    rules = profile.rules
    if rules.withheld_classes:
        withheld = layout.get_stored_field(records, "withheld")
        withheld[:] = np.asarray(withheld) | np.isin(codes, rules.withheld_classes)
    if rules.no_overlap_flag and "overlap" in layout.field_names:
        layout.get_stored_field(records, "overlap")[:] = np.zeros(len(records), np.uint8)
    codes[np.isin(codes, rules.forbidden_classes)] = UNCLASSIFIED
