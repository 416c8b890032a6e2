"""Simulated scenes in which a fine-tuned network must keep agreeing with its starting model."""

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.parallel import map_parallel
from lidarseg.schema import codes
from lidarseg.schema.features import FeatureSpec
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.simulation.single_channel import simulate_single_channel_area
from lidarseg.tiling.grid import Grid
from lidarseg.training.augmentation.settings import AugmentationSettings
from lidarseg.training.corpus import CELL_SIZE_VOXELS, build_area
from lidarseg.training.sampler import BlockSampler
from lidarseg.training.windows import TrainingArea

MAX_SCENE_COUNT = 10  # two of each landscape type
BLOCKS_PER_SCENE = 20  # a short run gets only one scene for so many replayed blocks
SCENE_SIZE_METERS = 100.0
SCENE_SEED = 7
# The simulator's labels only steer sampling and augmentation, so they need not be classes of the model.
SCENE_CODES = (
    codes.UNCLASSIFIED,
    codes.GROUND,
    codes.HIGH_VEGETATION,
    codes.BUILDING,
    codes.WATER,
    codes.WIRE,
    codes.TOWER,
    codes.BRIDGE_DECK,
)
REPLAY_AUGMENTATION = AugmentationSettings(halls=0.1, wires=0.4, cliffs=0.1, forests=0.1, lakes=0.15, bridges=0.1)


def create_replay_sampler(metadata: ModelMetadata, block_count: float, store: ArrayStore) -> BlockSampler:
    """Simulate scenes with the inputs of `metadata` into `store`, for a run that replays about `block_count` blocks."""

    def simulate_area(index: int) -> TrainingArea:
        echoes = simulate_single_channel_area(index, SCENE_SIZE_METERS, np.random.default_rng([SCENE_SEED, index]))
        index_by_code = np.zeros(codes.CLASS_CODE_COUNT)
        index_by_code[list(SCENE_CODES)] = range(len(SCENE_CODES))
        columns = [index_by_code[echoes["code"]], *_build_value_columns(echoes, metadata.inputs)]
        grid = Grid(store, CELL_SIZE_VOXELS, metadata.architecture.voxel)
        grid.add_points(np.ascontiguousarray(echoes["xyz"].T), columns, np.ones(len(echoes), bool))
        return build_area(grid, len(SCENE_CODES), is_validation=False)

    scene_count = int(np.clip(block_count / BLOCKS_PER_SCENE, 1, MAX_SCENE_COUNT))
    areas = list(map_parallel(simulate_area, range(scene_count)))
    return BlockSampler(areas, [(code,) for code in SCENE_CODES], metadata, REPLAY_AUGMENTATION)


def _build_value_columns(echoes: np.ndarray, spec: FeatureSpec) -> list[np.ndarray]:
    """Every reflectance is the simulated intensity on that band's scale, and any other band is missing."""
    columns = []
    if spec.returns:
        continues_pulse = np.diff(echoes["pulse"]) == 0
        columns += [np.append(continues_pulse, False), np.append(False, continues_pulse)]
    intensities = echoes["strength"] / np.median(echoes["strength"])
    for band in spec.bands:
        if band.kind == "number":
            columns.append(np.full(len(echoes), np.nan))
        else:
            _, median, _ = band.quantiles
            columns.append(band.transform_values(intensities * median))
    return columns
