"""Connected components of graphs and of point sets."""

import numpy as np

from lidarseg.geometry.jit import kernel
from lidarseg.geometry.neighbors import find_nearest_neighbors

LINK_COUNT = 10


@kernel
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def label_components(node_count: int, first_nodes: np.ndarray, second_nodes: np.ndarray) -> np.ndarray:
    """Return the component of each node, numbered from 0, of the graph with the edges (first_nodes, second_nodes)."""
    parents = np.empty(node_count, np.int32)
    for node in range(node_count):
        parents[node] = node
    for first, second in zip(first_nodes, second_nodes):
        if parents[first] == parents[second]:
            continue
        first_root, second_root = _find_root(parents, first), _find_root(parents, second)
        parents[max(first_root, second_root)] = min(first_root, second_root)
    labels = np.empty(node_count, np.int32)
    component_count = 0
    for node in range(node_count):  # a root is the lowest node of its component, so it comes first
        root = _find_root(parents, node)
        labels[node] = component_count if root == node else labels[root]
        component_count += root == node
    return labels


def cluster_points(points: np.ndarray, link_distance: float) -> list[np.ndarray]:
    """Return the indices of each cluster of `points` (n, 3), linking each to its nearest in `link_distance`."""
    if not len(points):
        return []
    neighbors, _ = find_nearest_neighbors(points, points, LINK_COUNT, link_distance)
    nodes = np.repeat(np.arange(len(points), dtype=np.int32), LINK_COUNT)
    labels = label_components(len(points), nodes, neighbors.ravel())
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
