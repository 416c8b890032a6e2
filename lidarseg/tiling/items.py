"""The items of a batch. Each item becomes one output and one result."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.io.las.reader import LasFile
from lidarseg.tiling.adjacency import FOOTPRINT_FIELDS, TileFootprint
from lidarseg.tiling.slices import map_slices


class BatchItem(Protocol):
    """What the batch driver needs of an item. Items are pickled for Dask workers.

    An item may also have `cached_fields`: the only fields, besides X and Y, that its clouds need to have decoded.
    """

    name: str  # unique in the batch
    tile: TileFootprint
    digest: str  # of the input, and of everything else that affects only this item's output

    @property
    def output(self) -> Path | None:
        """The item's own output file, if the command writes one."""

    @property
    def clouds(self) -> Sequence[LasFile]:
        """The item's input files."""


@dataclass(eq=False)
class TileItem:
    """An item of one input file. Subclasses can collect statistics by overriding `scan_fields` and `scan_chunk`."""

    name: str
    output: Path | None
    cloud: LasFile
    tile: TileFootprint = field(init=False)
    digest: str = field(init=False, default="")
    cached_fields: Collection[str] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.tile = TileFootprint(self.cloud)

    @property
    def clouds(self) -> list[LasFile]:
        return [self.cloud]

    @property
    def scan_fields(self) -> Sequence[str]:
        """The fields that `scan_chunk` reads. With none, it is not called."""
        return ()

    def scan_chunk(self, records: np.ndarray) -> None:
        """Receive the next chunk of point records."""

    def scan_cloud(self, needs_footprint: bool) -> None:
        """Compute the digest, call `scan_chunk`, and measure `tile` if `needs_footprint`."""
        self.digest = self.cloud.digest
        fields = (*self.scan_fields, *(FOOTPRINT_FIELDS if needs_footprint else ()))

        def scan_chunks() -> Iterator[np.ndarray]:
            for records in self.cloud.iter_chunks(fields):
                if self.scan_fields:
                    self.scan_chunk(records)
                yield records

        if needs_footprint:
            for footprint in map_slices(self._measure_footprint, self.cloud, scan_chunks()):
                self.tile.add_footprint(footprint)
        elif self.scan_fields:
            for _ in scan_chunks():
                pass
        self.tile.point_count = self.cloud.point_count

    def _measure_footprint(self, records: np.ndarray) -> TileFootprint:
        footprint = TileFootprint(self.cloud)
        footprint.add_points(records, self.cloud.get_xyz_meters(records))
        return footprint


ItemT = TypeVar("ItemT", bound=BatchItem)
TileItemT = TypeVar("TileItemT", bound=TileItem)


@contextmanager
def cache_clouds(item: BatchItem, store: ArrayStore, extra_fields: Collection[str] = ()) -> Iterator[None]:
    """Decode an item's clouds once for all passes in the block: its `cached_fields` and `extra_fields`, or all."""
    fields = getattr(item, "cached_fields", None)
    with ExitStack() as stack:
        for cloud in item.clouds:
            stack.enter_context(cloud.cache_chunks(store, None if fields is None else [*fields, *extra_fields]))
        yield


def count_item_points(item: BatchItem) -> int:
    """Return the number of points in all of an item's clouds."""
    return sum(cloud.point_count for cloud in item.clouds)
