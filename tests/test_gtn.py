"""3DGTN against slow, literal transcriptions of the paper's equations: outputs and gradients."""

import math

import numpy as np
import pytest
import torch

from lidarseg.geometry.pyramid import build_pyramid
from lidarseg.inference.device import Device
from lidarseg.nets import ops
from lidarseg.nets.gtn import CSA, LFA, PPSA, GLocal
from lidarseg.schema.architecture import ARCHITECTURES, EncoderStage

CPU = Device(torch.device("cpu"), bfloat16=False)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def build_graph(count=48, stages=((4, 6),), stem_k=4):
    xyz = np.random.default_rng(0).uniform(0, 4, (count, 3)).astype(np.float32)
    return CPU.stack_pyramids([build_pyramid(xyz, stem_k, stages)])


def assert_same(fast, literal, *sources):
    """`sources` are the tensors and modules by which the gradients are compared."""
    leaves = [p for s in sources for p in (s.parameters() if isinstance(s, torch.nn.Module) else [s])]
    torch.testing.assert_close(fast, literal, atol=1e-4, rtol=1e-4)
    direction = torch.randn_like(fast)
    gradients = (torch.autograd.grad((y * direction).sum(), leaves, retain_graph=True) for y in (fast, literal))
    for actual, expected in zip(*gradients):
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def transcribe_edges(scale, F, xyz, neighbors):
    """Equations 1 and 2 before the pooling: Conv(concat(F_j - F_i, F_i)), where the difference includes position."""
    W = torch.cat([scale.difference.weight, scale.position.T / scale.spacing, scale.centre.weight], 1)
    maps = []
    for row in neighbors:
        i = row[0]
        edges = [torch.cat([F[j] - F[i], xyz[j] - xyz[i], F[i]]) for j in row[: scale.k]]
        maps.append(scale.deeper(torch.stack([torch.relu(W @ edge + scale.centre.bias) for edge in edges])))
    return torch.stack(maps)


def transcribe_ppsa(ppsa, F_L, xyz, values):
    """Equations 4 to 7, one pair of points at a time."""
    (s, d), rows = F_L.shape, []
    Q, K = F_L @ ppsa.W_QP.weight.T, F_L @ ppsa.W_KP.weight.T
    for i in range(s):
        B = [torch.relu((xyz[i] - xyz[j]) / ppsa.spacing @ ppsa.B_in + ppsa.B_bias) @ ppsa.B_out for j in range(s)]
        m = torch.stack([Q[i] @ K[j] / d**0.5 + B[j] for j in range(s)]).softmax(0)
        rows.append(torch.cat([sum(m[j] * V[j] for j in range(s)).amax(0) for V in values]))
    return torch.stack(rows)


def transcribe_csa(csa, F_L):
    """Equations 8 to 11."""
    s, row_count = len(F_L), math.ceil(len(F_L) / 8)
    reduce = csa.reduce.weight if csa.reduce else torch.eye(s)[:row_count] / row_count**0.5
    Q, K, V = (F_L @ layer.weight.T for layer in (csa.W_QC, csa.W_KC, csa.W_VC))
    M = (reduce @ K).T @ (reduce @ Q)
    return V @ torch.stack([(row.max() - row).softmax(0) for row in M])


def transcribe_lbr(lbr, x):
    norm = lbr.norm
    normalized = (x @ lbr.linear.weight.T - norm.running_mean) / torch.sqrt(norm.running_var + norm.eps)
    return torch.relu(normalized * norm.weight + norm.bias)


@pytest.mark.parametrize(("depth", "keep"), [(1, False), (1, True), (3, True)])
def test_lfa_is_equations_1_to_3(depth, keep):
    first, level = build_graph()
    lfa, F = LFA(5, EncoderStage(4, (3, 6), (4, 7)), depth).eval(), torch.randn(1, 48, 5, requires_grad=True)
    F_L, N = lfa(F, first.xyz, level.neighbors, keep)
    maps = [transcribe_edges(scale, F[0], first.xyz[0], level.neighbors[0].tolist()) for scale in lfa.scales]
    assert_same(F_L[0], torch.cat([m.amax(1) for m in maps], -1), F, lfa)
    if keep:
        assert_same(torch.cat([n.flatten() for n in N]), torch.cat([m.flatten() for m in maps]), F, lfa)


def test_ppsa_is_equations_4_to_7():
    s, d = 9, 8
    ppsa, xyz, F_L = PPSA(d, 2.0), torch.randn(1, s, 3), torch.randn(1, s, d, requires_grad=True)
    with torch.no_grad():
        for parameter in (ppsa.B_in, ppsa.B_bias, ppsa.B_out):
            parameter.normal_()
    values = [torch.randn(1, s, k, width, requires_grad=True) for k, width in ((3, 5), (6, 3))]
    assert_same(
        ppsa(F_L, xyz, values)[0], transcribe_ppsa(ppsa, F_L[0], xyz[0], [V[0] for V in values]), F_L, ppsa, *values
    )


def test_ppsa_mixes_neighborhoods_across_points():
    V = torch.randn(1, 9, 4, 8, requires_grad=True)
    PPSA(8, 2.0)(torch.randn(1, 9, 8), torch.randn(1, 9, 3), [V])[0, 0].sum().backward()
    assert (V.grad.abs().sum((0, 2, 3)) > 0).all()


@pytest.mark.parametrize("learned", [True, False])
def test_csa_is_equations_8_to_11(learned):
    s, d = 32, 6
    csa, F_L = CSA(d, s if learned else None), torch.randn(1, s, d, requires_grad=True)
    assert_same(csa(F_L)[0], transcribe_csa(csa, F_L[0]), F_L, csa)


def test_the_gfl_block_is_equations_12_and_13():
    first, level = build_graph()
    module, F = GLocal(5, EncoderStage(4, (3, 6), (4, 4)), ARCHITECTURES["3dgtn"]).eval(), torch.randn(1, 48, 5)
    maps = [transcribe_edges(scale, F[0], first.xyz[0], level.neighbors[0].tolist()) for scale in module.lfa.scales]
    F_L = transcribe_lbr(module.mix, torch.cat([edges.amax(1) for edges in maps], -1))
    F_G = transcribe_ppsa(module.ppsa, F_L, level.xyz[0], maps) + transcribe_csa(module.csa, F_L)
    assert_same(module(F, first, level)[0], F_L + transcribe_lbr(module.lbr, F_G), module)


def test_interpolation_and_gathering_match_indexing():
    _, level = build_graph()
    source = torch.randn(1, 12, 5, requires_grad=True)
    rows = source[0][level.parents[0].long()]
    assert_same(ops.gather_rows(source, level.parents)[0], rows, source)
    blended = (rows * level.weights[0, ..., None]).sum(1)
    assert_same(ops.interpolate_features(source, level.parents, level.weights)[0], blended, source)


@pytest.mark.parametrize("negative_slope", [0, 0.2])
def test_folding_the_normalization_changes_nothing(negative_slope):
    lbr, x, added = ops.LBR(5, 7, negative_slope), torch.randn(2, 30, 5), torch.randn(2, 30, 7, requires_grad=True)
    lbr(3 * x + 1)  # moves the running statistics away from 0 and 1
    normalized = lbr.eval().norm((lbr.linear(x) + added).flatten(0, 1)).view(added.shape)
    assert_same(lbr(x, lbr.scale_term(added)), torch.nn.functional.leaky_relu(normalized, negative_slope), lbr, added)


def test_attention_gradients_hold_across_several_vectors():
    weights, patches = torch.rand(2, 37, 37, requires_grad=True), torch.randn(2, 37, 3, 20, requires_grad=True)
    literal = torch.einsum("bij,bjkc->bikc", weights, patches).amax(2)
    assert_same(ops.attend_to_patches(weights, patches), literal, weights, patches)
