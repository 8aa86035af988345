"""What only a GPU shows of the norms: scale, reruns and CUDA graphs."""

import functools

import pytest
import torch

import gdn_ops
from tests.harness.compare import assert_same_bits, assert_within
from tests.norm import oracle

pytestmark = pytest.mark.gpu


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def skip_without_free_gib(gib):
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("gated_rms_norm", 128),
        ("rms_norm", 2048),
        ("rms_norm", 4096),
        ("layer_norm", 5120),
        ("rms_norm", 32768),
        ("gated_rms_norm", 40000),
    ],
)
def test_a_full_card_matches_fp64_and_repeats_its_bits(name, width):
    rows = 20_000_000 // width + 3
    tensors = {"x": randn(rows, width), "weight": randn(width)}
    exact = functools.partial(oracle.fused_norm, name)
    if name == "gated_rms_norm":
        tensors["gate"], exact = randn(rows, width), oracle.gated_rms_norm
    if name == "layer_norm":
        tensors["bias"] = randn(width)
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(oracle.paired_with_fp64(getattr(gdn_ops, name), exact, tensors))
    for label, (got, want) in runs[0].items():
        assert_within(
            got, want, oracle.LIMITS[got.dtype], per=0 if got.dim() > 1 else None, name=label
        )
        assert_same_bits(runs[1][label][0], got)


@pytest.mark.parametrize("width", [1, 4096, 262144])
def test_rows_past_two_to_the_31_elements(width):
    skip_without_free_gib(20)
    x, weight = randn(2**31 // width + 3, width).requires_grad_(), randn(width).requires_grad_()

    def last_rows(x):
        y = gdn_ops.rms_norm(x, weight, eps=0.5)
        dx, _ = torch.autograd.grad(y, (x, weight), y.detach())
        return y[-3:].detach().clone(), dx[-3:].clone()

    assert_same_bits(last_rows(x), last_rows(x[-3:].detach().clone().requires_grad_()))
    del x
    torch.cuda.empty_cache()


def test_a_slice_whose_tokens_lie_past_two_to_the_31_elements():
    skip_without_free_gib(6)
    heads = torch.empty(2**16 + 3, 2**15, device="cuda", dtype=torch.bfloat16)[:, :384].normal_()
    heads = heads.view(-1, 3, 128)
    assert_same_bits(gdn_ops.l2norm(heads), gdn_ops.l2norm(heads.contiguous()))
    del heads
    torch.cuda.empty_cache()


def summed(x):
    return gdn_ops.rms_norm(x, dropout_p=0.5, prenorm=True)[1]


def assert_masks_are_new_and_reach_backward(steps):
    for result, gradient in steps:
        assert_same_bits(gradient, result)
    assert len({tuple(result.flatten().tolist()) for result, _ in steps}) == len(steps)


def test_each_graph_replay_draws_a_new_mask():
    def step():
        x = torch.ones(3, 128, device="cuda", requires_grad=True)
        result = summed(x)
        return result.detach(), *torch.autograd.grad(result.sum(), x)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    steps = []
    for _ in range(3):
        graph.replay()
        steps.append([tensor.clone() for tensor in captured])
    assert_masks_are_new_and_reach_backward(steps)


def test_inductors_cuda_graphs_draw_a_new_mask():
    """The step that records the graph is left out, since torch 2.11 has a race there.

    Capturing zeroes the generator's offset on the capture's stream, which nothing orders before
    the first replay. On a busy GPU that replay can so repeat the first draw after seeding.
    """
    compiled = torch.compile(summed, mode="reduce-overhead", fullgraph=True)
    steps = []
    for _ in range(5):
        torch.cuda.synchronize()
        x = torch.ones(3, 128, device="cuda", requires_grad=True)
        result = compiled(x)
        (gradient,) = torch.autograd.grad(result.sum(), x)
        steps.append((result.detach().clone(), gradient.clone()))
    assert_masks_are_new_and_reach_backward(steps[:1] + steps[2:])
