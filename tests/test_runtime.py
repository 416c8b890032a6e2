"""The exported program against the torch definition, and its kernels against NumPy."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from support import compute_agreement, run_cli

from lidarseg.geometry.matrices import compute_softmax, multiply_matrices
from lidarseg.geometry.pyramid import build_pyramid
from lidarseg.inference.device import Device
from lidarseg.io.model_file import Model
from lidarseg.nets import export, ops, runtime
from lidarseg.nets.segmenter import create_segmenter
from lidarseg.nets.weights import export_weights
from lidarseg.schema.architecture import ARCHITECTURES
from lidarseg.schema.class_map import ClassDefinition

CPU = Device(torch.device("cpu"), bfloat16=False)


@pytest.mark.parametrize("seed", range(8))
def test_matrix_products_match_numpy(seed):
    rng = np.random.default_rng(seed)
    row_count, depth, column_count = rng.integers(1, [200, 60, 50])
    shapes = (row_count, depth), (depth, column_count), column_count, (row_count, column_count)
    left, right, bias, added = (rng.standard_normal(shape, np.float32) for shape in shapes)
    expected = np.maximum(left @ right + bias + added, 0)
    np.testing.assert_allclose(multiply_matrices(left, right, bias, added, 0.0), expected, atol=1e-4)
    np.testing.assert_allclose(multiply_matrices(left, right, bias[:0], added[:0], -np.inf), left @ right, atol=1e-4)


@pytest.mark.parametrize("column_count", [1, 10, 16, 37])
def test_softmax_matches_scipy_for_any_offset(column_count):
    rng = np.random.default_rng(column_count)
    logits = (rng.normal(0, 20, (50, column_count)) + rng.normal(0, 300, (50, 1))).astype(np.float32)
    np.testing.assert_allclose(compute_softmax(logits, 0.5)[:, :column_count], softmax(logits / 2, 1), atol=1e-5)


def assert_program_matches_torch(voxel_count, class_count):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    classes = tuple(ClassDefinition(code) for code in range(class_count))
    metadata = replace(Model.from_source("bundled").metadata, classes=classes)
    network, sizes = create_segmenter(metadata).eval(), metadata.get_network_sizes()
    for name, value in network.state_dict().items():
        if "norm." in name and value.is_floating_point():
            value.uniform_(0.5, 1.5)
    stages = [(stage.stride, max(stage.k)) for stage in metadata.architecture.stages]
    levels = build_pyramid(rng.uniform(-20, 20, (voxel_count, 3)).astype(np.float32), 8, stages)
    features = rng.standard_normal((voxel_count, sizes.voxel_input_count), np.float32)
    voxel_indices = rng.integers(voxel_count, size=77, dtype=np.int32)
    point_features = rng.standard_normal((77, sizes.point_input_count), np.float32)

    segmenter = runtime.ExportedSegmenter(metadata, export_weights(network))
    actual = segmenter.compute_logits(features, levels, voxel_indices, point_features)
    tensors = [CPU.stack_arrays([array]) for array in (features, voxel_indices, point_features)]
    with torch.no_grad():
        expected = network(tensors[0], CPU.stack_pyramids([levels]), *tensors[1:])[0]
    np.testing.assert_allclose(actual, expected, atol=1e-3, err_msg="the program is outdated; run `make export`")


@pytest.mark.parametrize(("voxel_count", "class_count"), [(1, 2), (70, 21), (4096, 10)])
def test_the_shipped_program_matches_torch(voxel_count, class_count):
    assert_program_matches_torch(voxel_count, class_count)


def test_a_new_export_matches_torch(tmp_path, monkeypatch):
    (tmp_path / "program.json").write_text(export.format_program())
    monkeypatch.setattr(runtime, "PROGRAM_PATH", tmp_path / "program.json")
    assert_program_matches_torch(500, 5)
    assert json.loads(export.format_program())["weights"]["classify.bias"] == ["class_count"]


def test_only_the_default_network_uses_the_program():
    default = ARCHITECTURES["3dgtn"]
    assert runtime.is_exported(replace(default, voxel=0.05, points=1024))
    assert not any(map(runtime.is_exported, [replace(default, ppsa="point"), ARCHITECTURES["3dgtn-paper"]]))


def test_predict_on_a_cpu_does_not_import_torch(base):
    source = f"import lidarseg, sys; lidarseg.predict({str(base)!r}, 'out.las', device='cpu'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", source], check=True, capture_output=True, text=True).stdout.split()
    assert "numba" in modules and "torch" not in modules


def test_bfloat16_runs_in_torch_and_nearly_agrees(base, base_labels):
    run_cli("predict", base, "-o", "out.las", "--precision", "bfloat16", "--device", "cpu")
    assert compute_agreement("out.las", base_labels) > 0.99


@pytest.mark.parametrize("operation", [ops.compute_edges, ops.compute_edge_max])
def test_edge_kernels_read_and_write_bfloat16(operation):
    torch.manual_seed(0)
    source, center = torch.randn(1, 30, 21).bfloat16(), torch.randn(1, 9, 21).bfloat16()
    others = torch.randn(3, 21), torch.randn(1, 30, 3), torch.randint(30, (1, 9, 5), dtype=torch.int32), 4
    expected = operation(source.float(), center.float(), *others).bfloat16()
    torch.testing.assert_close(operation(source, center, *others), expected)
