"""The options of `predict`, on the command line and in Python."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch
from support import assert_cli_error, compute_agreement, generate_scene, read_classification, run_cli, write_scene

import lidarseg
from lidarseg.core.errors import UsageError
from lidarseg.inference.torch_runner import TorchRunner
from lidarseg.io.model_file import BUNDLED_MODEL_PATH

POINTS = generate_scene()


def write_random_classes(path, codes, **options):
    """Write the scene with classes drawn from `codes`, and return them."""
    input_codes = np.random.default_rng(0).choice(codes, len(POINTS["xyz"])).astype(np.uint8)
    write_scene(path, POINTS, classification=input_codes, **options)
    return input_codes


def test_keep_and_only_preserve_the_other_classes(base_labels):
    input_codes = write_random_classes("in.las", [9, 17, 1])
    run_cli("predict", "in.las", "-o", "keep.las", "--keep", "9,17")
    run_cli("predict", "in.las", "-o", "only.las", "--only", 1)
    for name in ("keep.las", "only.las"):
        assert np.array_equal(read_classification(name), np.where(input_codes == 1, base_labels, input_codes))
    assert "both" in assert_cli_error("predict", "in.las", "-o", "x.las", "--keep", 1, "--only", 1, status=2)


@pytest.mark.parametrize("reserved_code", [7, 12, 18])
def test_only_reclassifies_a_reserved_class_that_it_names(base_labels, reserved_code):
    input_codes = write_random_classes("in.las", [1, reserved_code], version="1.2", point_format=1)
    run_cli("predict", "in.las", "-o", "default.las")
    assert np.all(read_classification("default.las")[input_codes == reserved_code] == reserved_code)
    run_cli("predict", "in.las", "-o", "explicit.las", "--only", f"1,{reserved_code}")
    assert compute_agreement("explicit.las", base_labels) > 0.999


def test_one_notice_counts_the_replaced_classes_that_the_model_cannot_write():
    Path("tiles").mkdir()
    input_codes = write_random_classes("tiles/a.las", [0, 1, 2, 8, 10, 64])
    shutil.copy("tiles/a.las", "tiles/b.las")
    stderr = run_cli("predict", "tiles", "-o", "out", "--keep", 10).stderr
    (notice,) = (line for line in stderr.splitlines() if "cannot write" in line)
    counts = 2 * np.bincount(input_codes)
    assert f": 8 ({counts[8]:,} points), 64 ({counts[64]:,} points)." in notice and "--keep 8,64" in notice
    assert "cannot write" not in run_cli("predict", "tiles/a.las", "-o", "kept.las", "--keep", "8,10,64").stderr


def test_points_below_the_minimum_confidence_become_class_1(titan):
    source = titan / "raw" / "area01_c3.laz"
    run_cli("predict", source, "-o", "default.las")
    run_cli("predict", source, "-o", "filtered.las", "--min-confidence", 90)
    default = laspy.read("default.las")
    is_uncertain = default.confidence < 90
    assert 0 < is_uncertain.mean() < 1
    assert np.array_equal(read_classification("filtered.las"), np.where(is_uncertain, 1, default.classification))


def test_probabilities_sum_to_one_and_agree_with_confidence_and_entropy(titan):
    run_cli("predict", titan / "raw" / "area01_c3.laz", "-o", "out.las", "--probabilities", "--entropy")
    output = laspy.read("out.las")
    output = output[~np.isin(output.classification, [7, 18])]  # outliers bypass the network
    field_names = [name for name in output.point_format.extra_dimension_names if name.startswith("probability_")]
    percentages = np.array([output[name] for name in field_names], int)
    assert np.abs(percentages.sum(axis=0) - 100).max() <= len(field_names) / 2  # each is rounded
    assert (percentages == output.confidence).any(axis=0).mean() > 0.99  # postprocessing may choose another class
    highest = percentages.max(axis=0)
    assert output.entropy[highest < 70].min() > output.entropy[highest == 100].max()


def test_votes_change_few_labels_and_some_confidences(base, base_labels):
    run_cli("predict", base, "-o", "one.las")
    run_cli("predict", base, "-o", "three.las", "--votes", 3)
    assert compute_agreement("three.las", base_labels) > 0.99
    assert not np.array_equal(laspy.read("three.las").confidence, laspy.read("one.las").confidence)


def test_both_precisions_agree(base):
    for precision in ("float32", "bfloat16"):
        run_cli("predict", base, "-o", f"{precision}.las", "--precision", precision)
    assert compute_agreement("float32.las", "bfloat16.las") > 0.995


@pytest.mark.parametrize(
    ("keywords", "option"),
    [
        ({"precision": "float16"}, "--precision"),
        ({"device": "gpu"}, "--device"),
        ({"votes": 1.5}, "--votes"),
        ({"votes": 0}, "--votes"),
        ({"min_confidence": float("nan")}, "--min-confidence"),
        ({"min_confidence": "high"}, "--min-confidence"),
        ({"keep": "2,9"}, "--keep"),
        ({"only": [2.5]}, "--only"),
        ({"only": [256]}, "--only"),
        ({"gain": -1}, "--gain"),
    ],
    ids=str,
)
def test_python_refuses_what_the_command_line_refuses(base, keywords, option):
    with pytest.raises(UsageError, match=option):
        lidarseg.predict(base, "out.las", **keywords)
    assert not Path("out.las").exists()


def test_the_output_records_file_names_and_no_paths(base, tmp_path):
    model = shutil.copy(BUNDLED_MODEL_PATH, tmp_path / "private.safetensors")
    (tmp_path / "client.toml").write_text("[rules]\nlas_1_4 = true\n")
    run_cli("predict", base, "-o", tmp_path / "out.las", "--model", model, "--profile", tmp_path / "client.toml")
    (record,) = (vlr for vlr in laspy.read("out.las").vlrs if vlr.user_id == "lidarseg")
    provenance = json.loads(record.record_data)
    assert (provenance["model"], provenance["profile"]) == ("private.safetensors", "client")
    assert str(tmp_path.parent).encode() not in Path("out.las").read_bytes()


def test_the_library_leaves_the_process_settings_unchanged(base):
    script = f"""
import gc, os, torch, lidarseg
def get_settings(): return dict(os.environ), gc.get_threshold(), torch.get_num_threads()
torch.set_num_threads(2)
expected = get_settings()
lidarseg.predict({str(base)!r}, "out.las")
assert get_settings() == expected
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_model_option_overrides_the_environment(base, titan_model, monkeypatch):
    monkeypatch.setenv("LIDARSEG_MODEL", str(titan_model))
    assert "lidarseg fuse" in assert_cli_error("predict", base, "-o", "out.las")
    assert "Model: bundled (--model)" in run_cli("predict", base, "-o", "out.las", "--model", "bundled").stderr


def test_an_unavailable_device_is_refused(base):
    assert "--device cpu" in assert_cli_error("predict", base, "-o", "out.las", "--device", "cuda:99", status=2)


def test_batches_shrink_when_the_device_runs_out_of_memory(base, base_labels, monkeypatch):
    """With a mock of a GPU that holds one block."""
    original_run, batch_sizes = TorchRunner._run_network, []

    def run_one_block(self, blocks):
        batch_sizes.append(len(blocks))
        if len(blocks) > 1:
            raise torch.OutOfMemoryError
        return original_run(self, blocks)

    monkeypatch.setattr(TorchRunner, "_run_network", run_one_block)
    monkeypatch.setattr("lidarseg.inference.classifier.is_exported", lambda architecture: False)
    run_cli("predict", base, "-o", "out.las", "--precision", "float32")
    assert max(batch_sizes) > 1 and compute_agreement("out.las", base_labels) > 0.999


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_agrees_with_the_cpu(base):
    for device in ("cpu", "cuda"):
        run_cli("predict", base, "-o", f"{device}.las", "--device", device)
    assert compute_agreement("cpu.las", "cuda.las") > 0.995
