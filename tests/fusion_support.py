"""Generated channels for the tests of `fuse`, and a plain SciPy reference for its bands."""

from pathlib import Path

import laspy
import numpy as np
from scipy.spatial import KDTree
from support import generate_scene, write_scene

BAND_FIELDS = ("intensity_mir", "intensity_nir", "intensity_green")
CHANNEL_FILES = ("a.las", "b.las", "c.las")
NO_DATA = -9999


def generate_channels(size=30.0):
    """Return three scans of one scene. Green is sparse, so many points have no Green neighbor."""
    return [generate_scene(size, density, seed) for seed, density in enumerate((4, 3, 0.7))]


def write_channels(names=CHANNEL_FILES, scans=None, **options):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
    return [write_scene(name, scan, **options) for name, scan in zip(names, scans or generate_channels())]


def concatenate_scans(scans):
    return {name: np.concatenate([scan[name] for scan in scans]) for name in scans[0]}


def compute_reference_bands(xyz, channels, intensity, radius=1.0, method="idw"):
    """Return each point's bands, and which points have neither a tie nor a neighbor at exactly the radius."""
    bands, is_unambiguous = np.full((len(xyz), 3), np.nan), np.ones(len(xyz), bool)
    k = 1 if method == "nearest" else 5
    for channel in np.unique(channels[channels > 0]):
        is_source = channels == channel
        distances, indices = KDTree(xyz[is_source]).query(xyz[~is_source], k + 1, distance_upper_bound=radius + 0.1)
        with np.errstate(invalid="ignore"):
            has_tie = distances[:, k] - distances[:, k - 1] < 1e-6
            is_unambiguous[~is_source] &= ~has_tie & (np.abs(distances - radius) > 1e-6).all(1)
            is_near = distances[:, :k] <= radius
            values = np.ma.array(np.append(intensity[is_source], 0).astype(float)[indices[:, :k]], mask=~is_near)
            weights = is_near / np.maximum(distances[:, :k], 1e-7) ** 2
            combined = np.ma.median(values, 1) if method == "median" else (values * weights).sum(1) / weights.sum(1)
        bands[is_source, channel - 1] = intensity[is_source]
        bands[~is_source, channel - 1] = combined.filled(NO_DATA)
    return bands, is_unambiguous


def read_bands(path):
    las = laspy.read(path)
    return np.stack([las[field] for field in BAND_FIELDS], 1)


def assert_fused(path, **options):
    """Assert that the bands of the file match the reference, and return the file."""
    las = laspy.read(path)
    channels, intensity = np.asarray(las.channel), np.asarray(las.intensity)
    expected, is_unambiguous = compute_reference_bands(las.xyz, channels, intensity, **options)
    assert is_unambiguous.mean() > 0.97
    for field, values in zip(BAND_FIELDS, expected.T):
        if field in las.point_format.dimension_names:
            assert np.allclose(las[field][is_unambiguous], values[is_unambiguous], rtol=1e-4), field
        else:
            assert np.isnan(values).all()
    return las
