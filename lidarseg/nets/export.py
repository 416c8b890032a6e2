"""Tracing the default 3DGTN into the program that `runtime.py` runs: python -m lidarseg.nets.export"""

import json
from typing import Any

from torch import Tensor, fx, nn

from lidarseg.geometry.pyramid import Level
from lidarseg.nets import ops
from lidarseg.nets.runtime import EXPORTED_ARCHITECTURE, OPERATIONS, PROGRAM_PATH
from lidarseg.nets.segmenter import Segmenter
from lidarseg.schema.metadata import NetworkSizes

# No layer has these sizes, so they show which axes of the weights depend on a model's inputs and classes.
MARKER_SIZES = NetworkSizes(1001, 1002, 1003)


class _TracedModule(nn.Module):
    def __init__(self, network: Segmenter) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Tensor, levels: Any, voxel_indices: Tensor, point_features: Tensor) -> Tensor:
        """Give the traced argument `levels` the length and the field names that the network expects."""
        level_count, field_count = len(EXPORTED_ARCHITECTURE.stages) + 1, len(Level._fields)
        pyramid = [Level(*(levels[index][field] for field in range(field_count))) for index in range(level_count)]
        return self.network(features, pyramid, voxel_indices, point_features)


class _Tracer(fx.Tracer):
    """Records the functions of `ops` that the runtime implements as single steps, and linear layers as one of them."""

    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__(autowrap_functions=tuple(getattr(ops, name) for name in OPERATIONS if hasattr(ops, name)))

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(module, nn.Linear):
            return ops.apply_linear(args[0], module.weight.T, module.bias)
        return forward(*args, **kwargs)


class _ProgramBuilder:
    """Steps are lists of a result's name, an operation, and the names of its arguments."""

    def __init__(self) -> None:
        self.literals: dict[str, Any] = {}
        self.steps: list[list[str]] = []

    def add_step(self, name: str, operation: str, arguments: Any) -> str:
        assert operation in OPERATIONS, f"the runtime has no operation '{operation}'"
        argument_names = [self.name_value(value, f"{name}.{index}") for index, value in enumerate(arguments)]
        self.steps.append([name, operation, *argument_names])
        return name

    def name_value(self, value: Any, new_name: str) -> str:
        if isinstance(value, fx.Node):
            return str(value.target).removeprefix("network.") if value.op == "get_attr" else value.name
        if isinstance(value, slice):
            return self.add_step(new_name, "slice", (value.start, value.stop, value.step))
        if isinstance(value, tuple | list):
            return self.add_step(new_name, "tuple", value)
        self.literals[repr(value)] = value
        return repr(value)


def format_program() -> str:
    """Return the JSON text of the program, with one weight or step in each line."""
    network = Segmenter(EXPORTED_ARCHITECTURE, *MARKER_SIZES).eval()
    size_names = dict(zip(MARKER_SIZES, NetworkSizes._fields))
    shapes = {
        name: [size_names.get(size, size) for size in value.shape] for name, value in network.state_dict().items()
    }
    graph, builder = _Tracer().trace(_TracedModule(network)), _ProgramBuilder()
    *nodes, output = graph.nodes
    for node in nodes:
        if node.op in ("call_function", "call_method"):
            assert not node.kwargs, f"'{node.name}' has keyword arguments, which the runtime does not take"
            builder.add_step(node.name, getattr(node.target, "__name__", node.target), node.args)
    sections = {
        "inputs": json.dumps([node.name for node in nodes if node.op == "placeholder"]),
        "output": json.dumps(output.args[0].name),
        "literals": json.dumps(builder.literals),
        "weights": json.dumps(shapes, separators=(",", ": ")).replace('],"', '],\n  "'),
        "steps": "[\n  " + ",\n  ".join(map(json.dumps, builder.steps)) + "]",
    }
    return "{\n" + ",\n".join(f' "{key}": {text}' for key, text in sections.items()) + "\n}\n"


if __name__ == "__main__":
    PROGRAM_PATH.write_text(format_program(), encoding="utf-8")
