"""AGNet against its paper's equations, written out edge by edge, and as a network for surveys."""

import copy
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch
from support import assert_cli_error, compute_agreement, generate_scene, run_cli, write_scene

from lidarseg.geometry.pyramid import build_pyramid
from lidarseg.inference.device import Device, prepare_for_inference
from lidarseg.nets import graph
from lidarseg.nets.agnet import AGM, AGNet
from lidarseg.schema.architecture import ARCHITECTURES

CPU = Device.from_name("cpu", "float32")


def find_reference_neighbors(p, k):
    return torch.cdist(p.double(), p.double()).argsort(stable=True)[:, :k]


def transcribe_agm(module, p, neighbors):
    """Equations 3 to 7 for one cloud."""
    alpha, gamma, pooled = module.alpha, module.gamma.weight, []
    for i, near in enumerate(neighbors.tolist()):
        k_i = torch.stack(
            [torch.relu(alpha(p[i]) + module.beta * (p[i] - p[j]).norm() + gamma @ (p[j] - p[i])) for j in near]
        )
        scores = torch.exp(k_i @ module.psi.weight.T)
        pooled.append((k_i * scores / scores.sum(0)).sum(0))
    return module.lbr(torch.stack(pooled))


def randomize_statistics(network):
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.3, 2)
    return network.eval()


@pytest.mark.parametrize(("count", "k"), [(7, 20), (50, 1), (100, 20), (700, 40)])
def test_graph_is_the_nearest_in_feature_space(count, k):
    torch.manual_seed(0)
    p = torch.randn(2, count, 16) + 100
    with torch.autocast("cpu", torch.bfloat16):
        batch_neighbors = graph.find_feature_neighbors(p, k)
    for points, neighbors in zip(p, batch_neighbors.long()):
        distances = torch.cdist(points.double(), points.double())
        assert neighbors[:, 0].tolist() == list(range(count))
        assert torch.allclose(distances.gather(1, neighbors), distances.sort().values[:, :k], atol=1e-4)


def test_graph_of_equal_or_broken_features_stays_in_range():
    neighbors = graph.find_feature_neighbors(torch.stack([torch.ones(90, 4), torch.full((90, 4), torch.nan)]), 20)
    assert all(len(set(row)) == 20 for row in neighbors[0].tolist())
    assert neighbors.min() >= 0 and neighbors.max() < 90


def test_module_and_its_gradients_follow_the_equations():
    torch.manual_seed(0)
    module, p = randomize_statistics(AGM(5, 8)), torch.randn(2, 30, 5, requires_grad=True)
    ours = module(p, graph.find_feature_neighbors(p, 20))
    literal = torch.stack([transcribe_agm(module, cloud, find_reference_neighbors(cloud, 20)) for cloud in p])
    torch.testing.assert_close(ours, literal, atol=1e-5, rtol=1e-4)
    weights, inputs = torch.randn_like(ours), [p, *module.parameters()]
    for pair in zip(*(torch.autograd.grad((result * weights).sum(), inputs) for result in (ours, literal))):
        torch.testing.assert_close(*pair, atol=1e-4, rtol=1e-3)


def test_network_follows_figure_2_and_survives_folding():
    torch.manual_seed(0)
    network, xyz = randomize_statistics(AGNet(3, ARCHITECTURES["agnet-paper"], category_count=16)), torch.randn(40, 3)
    levels, category = CPU.stack_pyramids([build_pyramid(xyz.numpy(), 20, [])]), torch.tensor([5])
    with torch.no_grad():
        outputs = [xyz]
        for module in network.agm:  # each on a new graph
            outputs.append(transcribe_agm(module, outputs[-1], find_reference_neighbors(outputs[-1], 20)))
        local = torch.cat(outputs[1:], 1)
        repeated = torch.cat([network.summary(local).amax(0), network.label.weight[5]]).expand(40, -1)
        joined = torch.cat([local, repeated], 1)
        assert joined.shape == (40, 1280)
        first = joined @ torch.cat([network.joined.linear.weight, network.whole.weight], 1).T
        literal = network.decoder(torch.nn.functional.leaky_relu(network.joined.norm(first), 0.2))
        for ours in (network, prepare_for_inference(copy.deepcopy(network), CPU)):
            torch.testing.assert_close(ours(xyz[None], levels, category)[0], literal, atol=1e-4, rtol=1e-3)


def test_survey_network_ignores_order_and_origin():
    torch.manual_seed(0)
    network = randomize_statistics(AGNet(4, replace(ARCHITECTURES["agnet"], stem_k=6)))
    xyz, features, order = 9 * torch.randn(60, 3), torch.randn(60, 4), torch.randperm(60)
    first = network(features[None], CPU.stack_pyramids([build_pyramid(xyz.numpy(), 6, [])]))
    second = network(features[None, order], CPU.stack_pyramids([build_pyramid(xyz[order].numpy() + 50, 6, [])]))
    torch.testing.assert_close(first[:, order], second, atol=1e-4, rtol=1e-3)


def test_trains_and_labels_a_survey(base):
    Path("small.toml").write_text("steps = 30\nbatch = 2\n[network]\npoints = 256\n")
    write_scene("a.las", generate_scene(seed=1))
    write_scene("b.las", generate_scene(seed=2))
    data = ("--data", "a.las", "--val", "b.las", "--config", "small.toml")
    run_cli("train", *data, "--arch", "agnet", "--epochs", 2)
    run_cli("predict", base, "-o", "out.las")
    assert compute_agreement("out.las", base) > 0.93  # all ground would be 0.9
    assert "agnet" in run_cli("info", "lidarseg-model.safetensors").stdout
    run_cli("explain", base, "-o", "saliency.las", "--class", 6)
    assert np.ptp(laspy.read("saliency.las").saliency) > 0
    write_scene("few.las", {"xyz": np.random.default_rng(0).uniform(0, 5, (6, 3))})
    run_cli("predict", "few.las", "-o", "few_out.las")


def test_paper_size_can_be_fine_tuned_with_other_inputs(base):
    Path("tiny.toml").write_text("steps = 1\nbatch = 2\n[network]\npoints = 256\nagm = [8, 8]\nsummary = [16]\n")
    data = (
        "--data",
        write_scene("a.las", generate_scene(seed=1)),
        "--val",
        base,
        "--config",
        "tiny.toml",
        "--epochs",
        1,
    )
    run_cli("train", *data, "--arch", "agnet-paper", "--features", "returns", "-o", "first.safetensors")
    run_cli("train", *data, "--from", "first.safetensors", "--features", "returns,intensity")
    assert "intensity" in run_cli("info", "lidarseg-model.safetensors").stdout


def test_settings_of_the_other_network_are_refused(base):
    Path("wrong.toml").write_text('arch = "agnet"\n[network]\nppsa = "none"\n')
    assert "3DGTN only" in assert_cli_error("train", "--data", base, "--config", "wrong.toml")
