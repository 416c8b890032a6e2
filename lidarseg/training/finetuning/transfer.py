"""The initial weights of a fine-tuned network."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from lidarseg.core.errors import attach_file_context
from lidarseg.core.validation import require_condition
from lidarseg.io.model_file import Model
from lidarseg.nets.weights import export_weights, load_weights
from lidarseg.schema.metadata import ModelMetadata

NEW_INPUT_SCALE = 0.5  # on the random weights of new inputs, so that they disturb the trained features less
OUTPUT_WEIGHT_NAMES = ("classify.weight", "classify.bias")


def transfer_weights(
    start: Model, metadata: ModelMetadata, network: nn.Module, source_indices: Sequence[int | None]
) -> None:
    """Load the weights of `start` into `network`, a randomly initialized network for `metadata`.

    Inputs are matched by name. `source_indices` gives, for each class, the index of the starting model's class whose
    output weights it takes, or None to keep the random ones.
    """
    weights, random_weights = dict(start.weights), export_weights(network)
    start_names, names = start.metadata.inputs.names, metadata.inputs.names
    first_layers = ["embed.linear"] if metadata.architecture.stem else ["agm.0.alpha", "agm.0.gamma"]
    with attach_file_context(start.path):
        has_same_layers = weights.keys() == random_weights.keys()
        require_condition(has_same_layers, "has another network than 'network' in the configuration asks for")
        for name in (*(f"backbone.{layer}.weight" for layer in first_layers), "from_point.weight"):
            weights[name] = _transfer_input_weights(weights[name], random_weights[name], start_names, names)
        for name in OUTPUT_WEIGHT_NAMES:
            has_class_rows = len(weights[name]) == len(start.metadata.classes)
            require_condition(has_class_rows, f"has weights of the wrong size in '{name}'")
            rows = [
                random_row if source_index is None else weights[name][source_index]
                for random_row, source_index in zip(random_weights[name], source_indices)
            ]
            weights[name] = np.stack(rows)
        load_weights(network, weights)


def match_classes_by_code(start: ModelMetadata, metadata: ModelMetadata) -> list[int | None]:
    """Return `source_indices` for `transfer_weights`. A new class on the terrain, such as road, starts as ground."""
    index_by_code = {definition.code: index for index, definition in enumerate(start.classes)}
    terrain_index = next((index for index, definition in enumerate(start.classes) if definition.terrain), None)
    return [
        index_by_code.get(definition.code, terrain_index if definition.terrain else None)
        for definition in metadata.classes
    ]


def _transfer_input_weights(
    start_weights: np.ndarray, random_weights: np.ndarray, start_names: Sequence[str], names: Sequence[str]
) -> np.ndarray:
    """The columns are the geometric features, which do not change, and then the named inputs."""
    geometry_count = random_weights.shape[1] - len(names)
    expected_shape = (len(random_weights), geometry_count + len(start_names))
    require_condition(start_weights.shape == expected_shape, "has weights of the wrong size in its first layers")
    weights = NEW_INPUT_SCALE * random_weights
    weights[:, :geometry_count] = start_weights[:, :geometry_count]
    for column, name in enumerate(names, geometry_count):
        if name in start_names:
            weights[:, column] = start_weights[:, geometry_count + start_names.index(name)]
    return weights
