"""Fusion as one would write it with laspy and SciPy, to time `lidarseg fuse` against: plain_fuse.py C1 C2 C3 OUT"""

import sys

import laspy
import numpy as np
from scipy.spatial import cKDTree

BAND_FIELDS = ["intensity_mir", "intensity_nir", "intensity_green"]
NEIGHBOR_COUNT, RADIUS_METERS, NO_DATA = 5, 1.0, -9999

clouds = [laspy.read(path) for path in sys.argv[1:4]]
header = clouds[0].header
records = np.concatenate([cloud.points.array for cloud in clouds])
fused = laspy.LasData(header, laspy.PackedPointRecord(records, header.point_format))
band_dimensions = [laspy.ExtraBytesParams(field, "f4") for field in BAND_FIELDS]
fused.add_extra_dims([laspy.ExtraBytesParams("channel", "u1"), *band_dimensions])
fused.channel = channels = np.repeat([1, 2, 3], [len(cloud) for cloud in clouds])
xyz = fused.xyz
for channel, (field, cloud) in enumerate(zip(BAND_FIELDS, clouds), 1):
    is_query = channels != channel
    tree = cKDTree(cloud.xyz)
    distances, indices = tree.query(xyz[is_query], NEIGHBOR_COUNT, distance_upper_bound=RADIUS_METERS, workers=-1)
    weights = 1 / np.maximum(distances, 1e-7) ** 2
    weight_sums = weights.sum(1)
    means = (weights * np.append(cloud.intensity, 0)[indices]).sum(1) / np.maximum(weight_sums, 1e-30)
    band = np.array(fused.intensity, np.float32)
    band[is_query] = np.where(weight_sums > 0, means, NO_DATA)
    fused[field] = band
fused.write(sys.argv[4])
