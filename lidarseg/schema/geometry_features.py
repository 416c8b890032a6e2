"""The names of the geometric input features, in the order in which each group is computed.

Stored models refer to these names, so a feature's definition never changes: a new definition gets a new name.
Window sizes in the names are in meters, at the default voxel size of 0.75 m.
"""

from dataclasses import dataclass

from lidarseg.core.validation import require_condition

HEIGHT_FEATURES = (
    "above_floor",
    "below_column_top",
    "gap_below",
    "above_terrain",
    "above_column_minimum",
    "above_erosion_2m",
    "above_opening_2m",
    "above_opening_5m",
    "above_terrain_fine",
    "above_opening_8m",
    "above_opening_20m",
    "above_opening_44m",
    "above_opening_92m",
    "above_erosion_20m",
    "above_erosion_44m",
)
SHAPE_FEATURES = (
    "voxel_log_count",
    "voxel_vertical_extent",
    "voxel_has_plane",
    "voxel_thickness",
    "voxel_width",
    "voxel_length",
    "voxel_normal_z",
    "neighborhood_thickness",
    "neighborhood_planarity",
    "neighborhood_sphericity",
    "neighborhood_length",
    "neighborhood_normal_z",
    "neighborhood_verticality",
    "neighborhood_plane_distance",
    "neighborhood_relative_count",
)
CONTEXT_FEATURES = (
    "trend_slope",
    "above_detrended_erosion_4m",
    "above_detrended_erosion_10m",
    "above_detrended_opening_7m",
    "above_closing_4m",
    "relief_14m",
    "coverage_14m",
    "near_drop_fraction",
    "near_rise_fraction",
    "near_opposite_drops",
    "far_drop_fraction",
    "far_rise_fraction",
    "far_drop_height",
    "above_walled_surface",
)
POINT_FEATURES = (
    "offset_x",
    "offset_y",
    "offset_z",
    "above_voxel_bottom",
    "below_voxel_top",
    "above_floor_fine",
    "above_floor",
    "voxel_plane_distance",
    "neighborhood_plane_distance",
)
VERSION_1_VOXEL_FEATURES = HEIGHT_FEATURES + SHAPE_FEATURES
VOXEL_FEATURES = HEIGHT_FEATURES + SHAPE_FEATURES + CONTEXT_FEATURES


@dataclass(frozen=True)
class GeometrySpec:
    """How a model sees geometry. The defaults describe format version 1, whose files do not store these keys."""

    voxel_features: tuple[str, ...] = VERSION_1_VOXEL_FEATURES
    adaptive_layers: bool = (
        False  # voxels start at the lowest point of their column, and not at multiples of their size
    )

    def __post_init__(self) -> None:
        for name in self.voxel_features:
            require_condition(name in VOXEL_FEATURES, f"uses the unknown input feature '{name}'; upgrade lidarseg")

    @property
    def uses_context_features(self) -> bool:
        return any(name in CONTEXT_FEATURES for name in self.voxel_features)


DEFAULT_GEOMETRY = GeometrySpec(VOXEL_FEATURES, adaptive_layers=True)
