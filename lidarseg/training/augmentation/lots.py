"""A random grid of rectangular lots, with which one pass over the points adds many objects. Lengths are in meters."""

import math

import numpy as np


class Lots:
    """Rows of equal lots at a random angle, each row shifted at random. They cover `radius` around the origin."""

    def __init__(self, length: float, width: float, radius: float, rng: np.random.Generator) -> None:
        self.length, self.width = length, width
        angle = rng.uniform(0, np.pi)
        self._cos, self._sin = math.cos(angle), math.sin(angle)
        self._half_counts = math.ceil(radius / length) + 1, math.ceil(radius / width) + 1
        self._row_shifts = rng.random(2 * self._half_counts[1], np.float32)
        self._first_row = rng.random()
        columns, rows = np.indices([2 * count for count in self._half_counts]).reshape(2, -1)
        u = (columns + 0.5 - self._half_counts[0] - self._row_shifts[rows]) * length
        v = (rows + 0.5 - self._half_counts[1] - self._first_row) * width
        self.centers = np.c_[self._cos * u - self._sin * v, self._sin * u + self._cos * v].astype(np.float32)

    def __len__(self) -> int:
        return len(self.centers)

    def locate_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each point's lot, and its offsets from that lot's center along the length and the width."""
        x, y = np.ascontiguousarray(points[:, :2].T)
        half_column_count, half_row_count = self._half_counts
        v = (self._cos * y - self._sin * x) / self.width + (half_row_count + self._first_row)
        rows = v.astype(np.int32).clip(0, 2 * half_row_count - 1)
        u = (self._cos * x + self._sin * y) / self.length + half_column_count + self._row_shifts[rows]
        columns = u.astype(np.int32).clip(0, 2 * half_column_count - 1)
        return columns * 2 * half_row_count + rows, (u % 1 - 0.5) * self.length, (v % 1 - 0.5) * self.width

    def draw_values(self, low: float, high: float, rng: np.random.Generator) -> np.ndarray:
        """Return a log-uniform value for each lot."""
        return np.exp(rng.uniform(np.log(low), np.log(high), len(self))).astype(np.float32)

    def draw_mask(self, fraction: float, rng: np.random.Generator) -> np.ndarray:
        return rng.random(len(self)) < fraction
