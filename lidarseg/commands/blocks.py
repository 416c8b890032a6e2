"""`blocks`: write the blocks that the network would classify, or the paper's FPS-kNN samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import UsageError, format_suggestion
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.features.block_sampling import generate_fps_knn_samples, generate_network_blocks
from lidarseg.io.discovery import find_clouds
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.formats import LAS_SUFFIXES
from lidarseg.io.model_file import select_model
from lidarseg.io.outputs import validate_output_path
from lidarseg.io.reading import Reading
from lidarseg.products.block_files import list_array_columns, write_block_array, write_block_cloud

METHODS = ("blocks", "fps-knn")
PAPER_SAMPLE_POINTS = 4096
MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 16, 65536


@dataclass(frozen=True)
class BlocksResult:
    """What `blocks` wrote. The field names are keys of the JSON output."""

    output: Path
    method: str
    blocks: int
    size: int  # voxels in a block, or points in a sample
    points: int  # as written, so a point counts once for each block that has it
    columns: tuple[str, ...] = ()  # of a .npy file


def blocks(
    input: Source,
    output: Source,
    *,
    model: Source | None = None,
    method: Literal["blocks", "fps-knn"] = "blocks",
    points: int | None = None,
    overwrite: bool = False,
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> BlocksResult:
    """Write the blocks of one cloud to a LAS, LAZ or .npy file. Noise and withheld points are left out.

    Args:
        model: The model whose voxel size, block size and bands are used.
        method: "blocks" for those of `predict`, or "fps-knn" for the nearest points of each farthest-point seed.
        points: The voxels in a block, or the points in a sample. Default: the model's number, or 4096.
    """
    output, sources = Path(output), find_clouds(input)
    if method not in METHODS:
        raise UsageError(f"unknown method '{method}'; {format_suggestion(method, METHODS)}")
    if points is not None and not MIN_BLOCK_SIZE <= points <= MAX_BLOCK_SIZE:
        raise UsageError(f"--points takes {MIN_BLOCK_SIZE} to {MAX_BLOCK_SIZE}, not {points}")
    if len(sources) > 1:
        raise UsageError(f"{input}: names {len(sources)} clouds, and blocks takes one")
    validate_output_path(output, sources, overwrite, (*LAS_SUFFIXES, ".npy"))
    metadata = None
    if method == "blocks" or model:
        selected_model, origin = select_model(model)
        metadata = selected_model.metadata
        logger.info(f"Model: {selected_model.name} ({origin})")
    block_size = points or (metadata.architecture.points if metadata else PAPER_SAMPLE_POINTS)
    is_array = output.suffix.lower() == ".npy"

    with CloudStore(reading) as files, ArrayStore(files.reading.scratch) as store:
        cloud = files.open_cloud(sources[0])
        if metadata and method == "blocks":
            point_blocks = generate_network_blocks(cloud, metadata, block_size, is_array, store, progress)
        else:
            point_blocks = generate_fps_knn_samples(cloud, block_size, store, progress)
        if is_array:
            columns = list_array_columns(cloud, metadata)
            block_count = write_block_array(output, cloud, point_blocks, block_size, columns, overwrite)
            return BlocksResult(output, method, block_count, block_size, block_count * block_size, columns)
        block_count, point_count = write_block_cloud(output, cloud, point_blocks, files, overwrite)
        return BlocksResult(output, method, block_count, block_size, point_count)
