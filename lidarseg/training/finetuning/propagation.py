"""Propagation of sparse subclass labels to unlabeled points, by a linear discriminant of the bands.

Given a few polygons of road, grass and soil, a network memorizes their surroundings. A linear discriminant has too few
parameters for that, so its likelihoods on all other ground points teach the network to use the bands instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MIN_CLASS_POINTS = 30
MIN_LIKELIHOOD_RATIO = 0.02  # bounds the loss where the discriminant is wrong, so that labels and context prevail
COVARIANCE_RIDGE = 1e-3  # relative to each band's variance


@dataclass(frozen=True)
class BandDiscriminant:
    """Gaussians with a shared covariance, for the classes that divide one class of the starting model."""

    class_indices: np.ndarray
    means: np.ndarray  # (class_count, band_count)
    covariance: np.ndarray  # (band_count, band_count)

    @classmethod
    def from_samples(
        cls, band_values: np.ndarray, point_classes: np.ndarray, class_indices: Sequence[int]
    ) -> "BandDiscriminant | None":
        """Fit those of `class_indices` that have enough points, and return None if fewer than two do.

        `band_values` has shape (point_count, band_count), with NaN for missing values. `point_classes` holds each
        point's class index.
        """
        is_complete = np.isfinite(band_values).all(axis=1)
        values_by_class = {index: band_values[is_complete & (point_classes == index)] for index in class_indices}
        values_by_class = {
            index: values for index, values in values_by_class.items() if len(values) >= MIN_CLASS_POINTS
        }
        if len(values_by_class) < 2 or not band_values.shape[1]:
            return None
        means = np.array([values.mean(axis=0, dtype=np.float64) for values in values_by_class.values()])
        covariance = np.mean([np.atleast_2d(np.cov(values.T)) for values in values_by_class.values()], axis=0)
        variances = covariance.diagonal() + means.var(axis=0)
        covariance += np.diag(np.where(variances > 0, COVARIANCE_RIDGE * variances, 1))
        return cls(np.array(list(values_by_class)), means, covariance)

    def compute_likelihood_ratios(self, band_values: np.ndarray) -> np.ndarray:
        """Return each class's likelihood relative to the best one's, (class_count, point_count).

        Missing bands are marginalized, so a point with none has the ratio 1 for every class.
        """
        is_known = np.isfinite(band_values)
        pattern_keys = is_known @ (2.0 ** np.arange(is_known.shape[1]))
        log_likelihoods = np.zeros((len(self.means), len(band_values)))
        for key in np.unique(pattern_keys):
            points = np.flatnonzero(pattern_keys == key)
            bands = np.flatnonzero(is_known[points[0]])
            means = self.means[:, bands]
            weights = np.linalg.solve(self.covariance[np.ix_(bands, bands)], means.T).T
            offsets = -0.5 * (weights * means).sum(axis=1, keepdims=True)
            log_likelihoods[:, points] = weights @ band_values[np.ix_(points, bands)].T + offsets
        return np.maximum(np.exp(log_likelihoods - log_likelihoods.max(axis=0)), MIN_LIKELIHOOD_RATIO)


def average_neighbor_values(values: np.ndarray, neighbor_indices: np.ndarray) -> np.ndarray:
    """Return the mean of the known `values`, (voxel_count, band_count), over each row of `neighbor_indices`."""
    neighbor_values = values[neighbor_indices]
    known_counts = np.isfinite(neighbor_values).sum(axis=1)
    return np.nansum(neighbor_values, axis=1) / np.where(known_counts > 0, known_counts, np.nan)
