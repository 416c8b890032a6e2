"""`explain`"""

from pathlib import Path

import laspy
import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_cli_error, generate_scene, run_cli, select_points, write_scene

from lidarseg.nets.saliency import compute_grad_cam


def test_saliency_lies_on_the_chosen_class_and_nothing_else_changes(base):
    before = laspy.read(base)
    for target, code in (("building", 6), ("2", 2)):
        assert run_cli("explain", base, "-o", f"{code}.laz", "--class", target, "--json").json["code"] == code
        after = laspy.read(f"{code}.laz")
        assert all(np.array_equal(before[name], after[name]) for name in before.point_format.dimension_names)
        in_class = before.classification == code
        assert after.saliency.max() == 100 and after.saliency[in_class].mean() > 1.5 * after.saliency[~in_class].mean()
    assert not np.array_equal(Image.open("6.png"), Image.open("2.png"))


def test_saliency_is_grad_cam_of_the_backbone_output():
    """With a linear head, the gradient is the head's weights, less their mean over the classes."""
    torch.manual_seed(0)
    A, head = torch.rand(2, 30, 8), torch.nn.Linear(8, 3)

    class Network:
        backbone = staticmethod(lambda features, levels: features.clone())
        from_voxel = head
        classify_points = staticmethod(lambda voxels, owner, features: voxels)

    saliency, _ = compute_grad_cam(Network(), A, [], None, None, 1)
    expected = (A @ (head.weight[1] - head.weight.mean(0))).relu()
    assert expected.any() and torch.allclose(saliency, expected, atol=1e-6)


def test_agnet_can_be_explained(base):
    Path("short.toml").write_text("steps = 1\nbatch = 2\n[network]\npoints = 512\n")
    run_cli("train", "--data", base, "--arch", "agnet", "--epochs", 1, "--config", "short.toml")
    write_scene("small.las", generate_scene(20))
    max_saliencies = []
    for code in (2, 5, 6):  # an untrained network may find no evidence for one class, but not for all three
        run_cli("explain", "small.las", "-o", "out.las", "--class", code, "--overwrite")
        max_saliencies.append(laspy.read("out.las").saliency.max())
    assert max(max_saliencies) == 100


def test_an_existing_saliency_field_is_kept():
    write_scene("in.las", generate_scene(20), saliency=np.float32(0.5))
    run_cli("explain", "in.las", "-o", "out.las", "--picture", "view.png")
    las = laspy.read("out.las")
    assert np.all(las.saliency == 0.5) and las.lidarseg_saliency.dtype == np.uint8
    assert Path("view.png").exists() and not Path("out.png").exists()


@pytest.mark.parametrize(
    ("options", "expected", "status"),
    [
        (("in.las", "--class", "bilding"), "did you mean 'building'", 2),
        (("in.las", "--picture", "mine.png"), "mine.png: exists", 1),
        (("in.las", "--picture", "view.jpg"), ".png", 2),
        (("empty.las",), "has no points", 1),
        ((".",), "takes one file", 2),
    ],
)
def test_refusals_leave_nothing(options, expected, status):
    write_scene("in.las", generate_scene(10))
    write_scene("empty.las", select_points(generate_scene(10), slice(0)))
    Path("mine.png").touch()
    assert expected in assert_cli_error("explain", *options, "-o", "out.las", status=status)
    assert not list(Path().glob("out.*"))
