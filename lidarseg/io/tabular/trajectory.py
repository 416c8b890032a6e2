"""Sensor trajectories, read from text tables."""

from pathlib import Path

import numpy as np

from lidarseg.core.errors import LidarsegError, attach_file_context
from lidarseg.io.tabular.columns import AXES, infer_units, map_columns_to_fields
from lidarseg.io.tabular.text import ColumnSelection, TextTable

TRAJECTORY_FIELDS = ("gps_time", *AXES)


def read_trajectory(path: Path) -> np.ndarray:
    """Return time, x, y and z, shape (row_count, 4). Without a header, the table must have exactly these columns."""
    with attach_file_context(path):
        table = TextTable(path)
        names = table.header
        if not names and table.column_count == len(TRAJECTORY_FIELDS):
            names = list(TRAJECTORY_FIELDS)
        fields = map_columns_to_fields(names)
        if any(fields.count(field) != 1 for field in TRAJECTORY_FIELDS):
            content = f"the columns {', '.join(names)}" if names else f"{table.column_count} columns and no header"
            raise LidarsegError(f"has {content}; a trajectory needs a header that names time, x, y and z once each")
        if (infer_units(names) or "").startswith("degrees"):
            raise LidarsegError("is in degrees; reproject it to the CRS of the point cloud")
        indices = [fields.index(field) for field in TRAJECTORY_FIELDS]
        chunks = table.iter_rows(ColumnSelection(names, indices, required_indices=indices))
        rows = np.concatenate([np.empty((0, len(indices))), *chunks])
        if len(np.unique(rows[:, 0])) < 2:
            raise LidarsegError("has fewer than two distinct times, so it is not a trajectory")
        return rows
