"""Farthest-point sampling (FPS)."""

import numpy as np

from lidarseg.geometry.jit import kernel

FPS_BUCKET_SIZE = 64  # points whose distances FPS updates, or skips, together
INDEX_BITS, INDEX_MASK = 32, 0xFFFFFFFF


@kernel
def sample_farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """Return `count` indices in farthest-point order from point 0, so that every prefix is such a sample too.

    Buckets too far from a new sample to change are skipped, which saves time when `points` are spatially sorted.
    """
    bucket_count = (len(points) + FPS_BUCKET_SIZE - 1) // FPS_BUCKET_SIZE
    padded_count = bucket_count * FPS_BUCKET_SIZE
    xyz = np.empty((3, padded_count), np.float32)
    lower = np.full((3, bucket_count), np.inf, np.float32)
    upper = np.full((3, bucket_count), -np.inf, np.float32)
    for point in range(padded_count):
        bucket = point // FPS_BUCKET_SIZE
        for axis in range(3):
            xyz[axis, point] = value = points[min(point, len(points) - 1), axis]
            lower[axis, bucket], upper[axis, bucket] = min(lower[axis, bucket], value), max(upper[axis, bucket], value)
    # Squared distances are stored as their bits, which have the same order, because integer reductions vectorize.
    infinity_bits = np.float32(np.inf).view(np.int32)
    distances = np.full(padded_count, infinity_bits, np.int32)
    bucket_maxima = np.full(bucket_count, infinity_bits, np.int32)
    box_distances = np.empty(bucket_count, np.int32)
    samples = np.empty(count, np.int32)
    zero, farthest = np.float32(0), 0
    for sample in range(count):
        samples[sample] = farthest
        x, y, z = xyz[0, farthest], xyz[1, farthest], xyz[2, farthest]
        for bucket in range(bucket_count):
            dx = max(lower[0, bucket] - x, x - upper[0, bucket], zero)
            dy = max(lower[1, bucket] - y, y - upper[1, bucket], zero)
            box_distances[bucket] = np.float32(dx * dx + dy * dy).view(np.int32)
        max_key = 0
        for bucket in range(bucket_count):
            if box_distances[bucket] < bucket_maxima[bucket]:
                maximum = np.int32(0)
                for offset in range(FPS_BUCKET_SIZE):
                    index = np.uint64(bucket * FPS_BUCKET_SIZE + offset)
                    dx, dy, dz = xyz[0, index] - x, xyz[1, index] - y, xyz[2, index] - z
                    distance = min(distances[index], np.float32(dx * dx + dy * dy + dz * dz).view(np.int32))
                    distances[index] = distance
                    maximum = max(maximum, distance)
                bucket_maxima[bucket] = maximum
            key = np.int64(bucket_maxima[bucket]) << INDEX_BITS | (bucket_count - bucket)
            max_key = max(max_key, key)  # type: ignore[assignment]
        farthest = (bucket_count - (max_key & INDEX_MASK)) * FPS_BUCKET_SIZE
        while distances[farthest] != max_key >> INDEX_BITS:
            farthest += 1
    return samples
