"""The Grad-CAM saliency of every point of a cloud, for one class."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import FileError, attach_file_context
from lidarseg.core.progress import ProgressCallback
from lidarseg.features.block_inputs import build_blocks
from lidarseg.features.neighborhood import CellNeighborhood, VoxelizedGrid
from lidarseg.inference.context import PredictionContext
from lidarseg.inference.device import Device, InputBatch, limit_torch_threads
from lidarseg.inference.predictor import create_grid, load_cloud_cells
from lidarseg.inference.torch_runner import load_network
from lidarseg.io.cloud import Cloud
from lidarseg.io.model_file import Model
from lidarseg.nets.saliency import compute_grad_cam
from lidarseg.tiling.loading import LoadedCloud

SALIENCY_COLUMN, CODE_COLUMN, IS_CLASSIFIED_COLUMN = range(3)
RESULT_COLUMN_COUNT = 3
FULL_SCALE_QUANTILE = 0.995  # of the positive saliencies; the maximum would depend on a single point
MAX_QUANTILE_SAMPLE_POINTS = 1_000_000


class SaliencyChunk(NamedTuple):
    """Consecutive points of a cloud, with one value for each."""

    records: np.ndarray
    percent: np.ndarray
    predicted_codes: np.ndarray
    is_classified: np.ndarray  # false for noise and withheld points, which the network does not see


@dataclass(frozen=True)
class CloudSaliency:
    """The results of `compute_saliency`, which can be read while their store is open."""

    loaded: LoadedCloud
    full_scale: float  # the saliency that becomes 100 percent

    def iterate_chunks(self) -> Iterator[SaliencyChunk]:
        """Yield the points in file order."""
        for records, results in self.loaded.iterate_results(RESULT_COLUMN_COUNT, np.float32):
            percent = np.rint(np.minimum(results[:, SALIENCY_COLUMN] / self.full_scale, 1) * 100)
            codes = results[:, CODE_COLUMN].astype(np.uint8)
            yield SaliencyChunk(records, percent, codes, results[:, IS_CLASSIFIED_COLUMN] > 0)


class SaliencyModel:
    """A network that keeps its gradients, for the class at `class_index` among those of `model`."""

    def __init__(self, model: Model, class_index: int, device: str) -> None:
        self._model, self._class_index = model, class_index
        self._device = Device.from_name(device, "float32")
        self._network = load_network(model).requires_grad_(False).to(self._device.torch_device)
        self._codes = np.array([definition.code for definition in model.metadata.classes])

    def compute_saliency(
        self, context: PredictionContext, cloud: Cloud, store: ArrayStore, progress: ProgressCallback
    ) -> CloudSaliency:
        """Run Grad-CAM on the blocks that `predict` would use for `cloud`."""
        grid = create_grid(context, store)
        loaded = load_cloud_cells(grid, context, cloud)
        if not grid.target_keys:
            raise FileError(cloud.name, "has no points to explain")
        with attach_file_context(cloud.name), limit_torch_threads(1):
            cells = VoxelizedGrid(grid, self._model.metadata, grid.target_keys)
            grid.compute_cells(
                lambda key: grid.set_result(key, self._explain_cell(cells.build_neighborhood(key))),
                grid.target_keys,
                progress,
            )

        stride = -(-cloud.point_count // MAX_QUANTILE_SAMPLE_POINTS)
        stored_results = (results for chunk in loaded.chunks for _, results in chunk.results)
        sample = np.concatenate([results[:][::stride, SALIENCY_COLUMN].copy() for results in stored_results])
        return CloudSaliency(loaded, float(np.quantile(sample[sample > 0], FULL_SCALE_QUANTILE)) if sample.any() else 1)

    def _explain_cell(self, cell: CellNeighborhood) -> np.ndarray:
        results = np.zeros((len(cell.rows), RESULT_COLUMN_COUNT), np.float32)
        for block, point_indices in build_blocks(self._model.metadata, cell):
            with self._device.make_current():
                inputs = InputBatch.from_blocks([block]).move_to(self._device)
                saliency, logits = (
                    tensor[0].cpu().numpy() for tensor in compute_grad_cam(self._network, *inputs, self._class_index)
                )
            results[point_indices, SALIENCY_COLUMN] = saliency[block.voxel_indices]
            results[point_indices, CODE_COLUMN] = self._codes[logits.argmax(axis=1)]
            results[point_indices, IS_CLASSIFIED_COLUMN] = 1
        return results
