"""How the classes of a starting model correspond to those of the fine-tuned one."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from lidarseg.schema.class_map import ClassMap
from lidarseg.schema.metadata import ModelMetadata
from lidarseg.training.model_classes import map_start_code

MIN_PARENT_PROBABILITY = 0.25  # the starting model's mean probability of a class, on the points of a subclass of it
FALLBACK_CREDIT = 0.1  # for a class that is allowed but not the default


@dataclass(frozen=True)
class ClassRelations:
    """A credit is the factor on a new class's probability when the starting model predicts one of its own classes.

    The matrices have shape (start_class_count, class_count). A row of zeros is a class that was left out.
    """

    successors: np.ndarray  # bool: the new class that continues each class, usually the one with its code
    credits: np.ndarray
    near_terrain_credits: np.ndarray  # for points below `near_terrain_meters`
    near_terrain_meters: float
    is_protected: np.ndarray  # for each class of the starting model: it is kept, with no labels and no subclass
    source_indices: list[int | None]  # for each new class: the starting model's class that it is most like

    @classmethod
    def from_models(
        cls,
        start: ModelMetadata,
        metadata: ModelMetadata,
        class_map: ClassMap,
        labeled_codes: Collection[int],
        mean_probabilities: np.ndarray,
        uses_las_codes: bool,
    ) -> "ClassRelations":
        """Relate the classes by code, and find the parents of the new ones.

        Args:
            start: The starting model.
            metadata: The new model.
            class_map: It may merge or leave out classes of `start`.
            labeled_codes: The classes that have labels.
            mean_probabilities: The starting model's mean probability of each of its classes on the points that are
                labeled with each new class, (start_class_count, class_count). NaN where none were sampled.
            uses_las_codes: If not, an equal code may be a coincidence, and counts only if the predictions agree.
        """
        codes = np.array([definition.code for definition in metadata.classes])
        is_labeled = np.isin(codes, list(labeled_codes))
        successors = np.array([codes == map_start_code(definition.code, class_map) for definition in start.classes])
        if not uses_las_codes:
            successors &= ~(mean_probabilities < MIN_PARENT_PROBABILITY)
        parents = _find_parents(start, metadata, mean_probabilities) & ~successors.any(axis=0)

        # If only the subclass has labels, as with roads but no other ground, unlabeled points default to the parent.
        has_unlabeled_successor = (successors & ~is_labeled).any(axis=1)
        subclass_credits = np.where(has_unlabeled_successor, FALLBACK_CREDIT, 1.0)
        credits = np.where(successors, 1.0, parents * subclass_credits[:, None])
        near_terrain_credits, near_terrain_meters = _add_terrain_layers(start, metadata, credits)

        similarities = (2 * successors + parents) * (1 + np.nan_to_num(mean_probabilities))
        source_indices = [int(column.argmax()) if column.any() else None for column in similarities.T]
        is_protected = has_unlabeled_successor & ~parents.any(axis=1)
        return cls(successors, credits, near_terrain_credits, near_terrain_meters, is_protected, source_indices)

    def list_subclass_groups(self) -> list[np.ndarray]:
        """Return the indices of the new classes that divide one class, for each such class. Groups are disjoint."""
        groups = []
        is_grouped = np.zeros(self.credits.shape[1], bool)
        for row in self.credits:
            indices = np.flatnonzero((row > 0) & ~is_grouped)
            if len(indices) > 1:
                groups.append(indices)
                is_grouped[indices] = True
        return groups


def _find_parents(start: ModelMetadata, metadata: ModelMetadata, mean_probabilities: np.ndarray) -> np.ndarray:
    """Return whether each class of `start` contains each new class.

    A terrain class divides the terrain, and a height layer its class. Any other class divides those that the starting
    model predicts for its points.
    """
    parents = mean_probabilities >= MIN_PARENT_PROBABILITY
    is_start_terrain = np.array([definition.terrain for definition in start.classes])
    for index, definition in enumerate(metadata.classes):
        has_layer = np.array([any(layer.code == definition.code for layer in item.layers) for item in start.classes])
        if definition.terrain and is_start_terrain.any():
            terrain_parents = parents[:, index] & is_start_terrain
            parents[:, index] = terrain_parents if terrain_parents.any() else is_start_terrain
        elif has_layer.any():
            parents[:, index] = has_layer
    return parents


def _add_terrain_layers(start: ModelMetadata, metadata: ModelMetadata, credits: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the credits near the terrain, and the height in meters below which they apply.

    They differ if a height layer has become a terrain class, as low vegetation becomes grass.
    """
    terrain_codes = [definition.code for definition in metadata.classes if definition.terrain]
    is_terrain = np.array([definition.terrain for definition in metadata.classes])
    near_terrain_credits, max_height = credits.copy(), -np.inf
    for index, definition in enumerate(start.classes):
        for layer in definition.layers:
            if layer.code in terrain_codes:
                near_terrain_credits[index] = np.where(is_terrain, 1.0, FALLBACK_CREDIT * credits[index])
                max_height = max(max_height, layer.below)
    return near_terrain_credits, max_height
