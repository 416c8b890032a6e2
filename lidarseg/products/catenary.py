"""The catenary model of one conductor span, and its least-squares fit. Lengths are in meters."""

from dataclasses import dataclass

import numpy as np

MIN_CURVATURE = 1e-6  # 1/m; a straight line within any span length
MAX_CURVATURE = 0.1  # 1/m
MAX_COSH_ARGUMENT = 20.0  # keeps extrapolation finite
POINT_NOISE_METERS = 0.08
# Gaussian priors, which matter only for short pieces: the spread of the curvature of real lines, and of the tangent
# of the angle by which wind swings a span out of the vertical plane.
CURVATURE_PRIOR_STD = 0.01
SWING_PRIOR_STD = 0.05
FIT_ITERATIONS = 3


@dataclass(frozen=True, eq=False)
class Catenary:
    """A hanging conductor. A station is a horizontal distance from `origin` along `direction`."""

    origin: np.ndarray  # (3,): the point of the curve at station 0
    direction: np.ndarray  # (2,): a horizontal unit vector
    slope: float  # dz/dstation at station 0
    curvature: float  # 1/m: the inverse of the catenary constant
    swing: float  # 1/m: the offset to the left is swing * station**2
    start: float  # the stations of the two ends
    end: float

    @property
    def length(self) -> float:
        """The horizontal distance between the ends."""
        return self.end - self.start

    @property
    def normal(self) -> np.ndarray:
        """The horizontal unit vector to the left of `direction`."""
        return np.array([-self.direction[1], self.direction[0]])

    @property
    def sag(self) -> float:
        """The greatest vertical distance from the chord between the ends down to the curve."""
        stations = np.linspace(self.start, self.end, 101)
        heights = self.compute_heights(stations)
        chord = np.linspace(heights[0], heights[-1], len(stations))
        return float((chord - heights).max())

    def compute_heights(self, stations: np.ndarray) -> np.ndarray:
        """Return Z at each of `stations`."""
        return self.origin[2] + _compute_rise(stations, self.slope, self.curvature)

    def compute_points(self, stations: np.ndarray) -> np.ndarray:
        """Return the points of the curve, shape (station_count, 3), also beyond its ends."""
        xy = self.origin[:2] + np.outer(stations, self.direction) + np.outer(self.swing * stations**2, self.normal)
        return np.column_stack([xy, self.compute_heights(stations)])

    def sample_points(self, max_spacing: float) -> np.ndarray:
        """Return points from end to end, shape (n, 3), at most `max_spacing` apart horizontally."""
        segment_count = max(int(np.ceil(self.length / max_spacing)), 2)
        return self.compute_points(np.linspace(self.start, self.end, segment_count + 1))

    def project_points(self, xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the stations of `xyz`, shape (n, 3), and their residuals, shape (n, 2).

        A residual is the offset from the unbounded curve in its normal plane: to the left, and upward.
        """
        offsets = xyz[:, :2] - self.origin[:2]
        stations = offsets @ self.direction
        lateral = offsets @ self.normal - self.swing * stations**2
        secant = np.cosh(_compute_argument(stations, self.slope, self.curvature))
        vertical = (xyz[:, 2] - self.compute_heights(stations)) / secant
        return stations, np.column_stack([lateral, vertical])

    def measure_residuals(self, xyz: np.ndarray) -> np.ndarray:
        """Return the distance of each point near the curve from the unbounded curve."""
        return np.hypot(*self.project_points(xyz)[1].T)

    def measure_distances(self, xyz: np.ndarray) -> np.ndarray:
        """Return the 3-D distance of each of `xyz`, shape (n, 3), from the curve between its ends."""
        point_stations = (xyz[:, :2] - self.origin[:2]) @ self.direction
        stations = point_stations.clip(self.start, self.end)
        for _ in range(FIT_ITERATIONS):  # Gauss-Newton steps toward the nearest point of the curve
            slopes = np.sinh(_compute_argument(stations, self.slope, self.curvature))
            gradient = point_stations - stations + (xyz[:, 2] - self.compute_heights(stations)) * slopes
            stations = (stations + gradient / (1 + slopes**2)).clip(self.start, self.end)
        return np.linalg.norm(xyz - self.compute_points(stations), axis=1)


def fit_catenary(xyz: np.ndarray) -> Catenary:
    """Fit a catenary to at least three points, shape (n, 3). Its ends are at the outermost points."""
    center = xyz.mean(axis=0)
    offsets = xyz - center
    direction = np.linalg.eigh(offsets[:, :2].T @ offsets[:, :2])[1][:, -1]
    normal = np.array([-direction[1], direction[0]])
    stations = offsets[:, :2] @ direction
    design = np.vander(stations, 3, increasing=True)

    # A catenary is a parabola plus a small remainder, so fit the parabola and subtract the remainder in turn.
    remainder = np.zeros(len(xyz))
    for _ in range(FIT_ITERATIONS):
        height, slope, quadratic = _solve_quadratic(design, offsets[:, 2] - remainder, CURVATURE_PRIOR_STD / 2)
        secant = np.hypot(1, slope)
        curvature = min(max(2 * quadratic / secant, MIN_CURVATURE), MAX_CURVATURE)
        parabola = slope * stations + curvature * secant / 2 * stations**2
        remainder = _compute_rise(stations, slope, curvature) - parabola
    height = np.mean(offsets[:, 2] - _compute_rise(stations, slope, curvature))

    shift, rotation, swing = _solve_quadratic(design, offsets[:, :2] @ normal, SWING_PRIOR_STD * curvature / 2)
    origin = center + np.append(shift * normal, height)
    direction = (direction + rotation * normal) / np.hypot(1, rotation)
    return Catenary(origin, direction, slope, curvature, swing, float(stations.min()), float(stations.max()))


def _solve_quadratic(design: np.ndarray, values: np.ndarray, quadratic_prior_std: float) -> list[float]:
    """Return the coefficients of 1, x and x**2 by ridge regression with a prior on the last."""
    ridge = np.diag([0.0, 1e-6, (POINT_NOISE_METERS / quadratic_prior_std) ** 2])
    return np.linalg.solve(design.T @ design + ridge, design.T @ values).tolist()


def _compute_argument(stations: np.ndarray, slope: float, curvature: float) -> np.ndarray:
    return np.clip(curvature * stations + np.arcsinh(slope), -MAX_COSH_ARGUMENT, MAX_COSH_ARGUMENT)


def _compute_rise(stations: np.ndarray, slope: float, curvature: float) -> np.ndarray:
    return (np.cosh(_compute_argument(stations, slope, curvature)) - np.hypot(1, slope)) / curvature
