"""The plans on the real kernels: in Triton's interpreter, and with four ranks on one GPU."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import gdn_ops
from gdn_ops.distributed import ContextParallel, HeadParallel
from tests.distributed.ranks import Ranks, grid, line, on_ranks
from tests.distributed.support import assert_step_matches, long_memory_layer, parallel_copy
from tests.harness.compare import assert_within
from tests.harness.interpreter import interpreted
from tests.nn.support import TINY


def through_the_host(name):
    """NCCL refuses ranks that share a GPU, and gloo takes CUDA tensors in only some collectives."""
    ops = torch.ops._c10d_functional

    def run(x, *arguments):
        return ops.wait_tensor(getattr(ops, name)(x.detach().cpu(), *arguments)).to(x.device)

    return run


def check_heads_and_context(device, backend):
    """Both at once in bf16, so that the ranks compile one set of kernels."""
    staged = torch.library.Library("_c10d_functional", "IMPL")
    for name in (
        "all_gather_into_tensor",
        "reduce_scatter_tensor",
        "all_reduce",
        "all_to_all_single",
    ):
        staged.impl(name, through_the_host(name), "CUDA")
    context, heads = (DeviceMesh.from_group(group, device) for group in grid().get_all_groups())

    layer = long_memory_layer(device, torch.bfloat16, (64, 4, 8, 128, 128), backend=backend)
    parallel = parallel_copy(layer, (HeadParallel(), heads), (ContextParallel(), context))
    assert_step_matches(layer, parallel, [70, 80], [0, 3, 140, 150], context, limit=2e-2)

    x, gate = torch.randn(2, 1, 70, 8, 128, device=device, dtype=torch.bfloat16)
    inputs, placements = (x, gate, layer.norm.weight.detach()), (Shard(2), Shard(2), Replicate())
    sharded = [
        distribute_tensor(tensor, heads, [placement], src_data_rank=None)
        for tensor, placement in zip(inputs, placements, strict=True)
    ]
    y = gdn_ops.gated_rms_norm(*sharded).full_tensor()
    assert_within(y, gdn_ops.gated_rms_norm(*inputs, backend="reference"), 2**-8)


@pytest.mark.gpu
def test_ranks_that_share_a_gpu():
    ranks = Ranks(4, gpu=True)
    try:
        ranks.run(check_heads_and_context, device="cuda", backend="triton")
    finally:
        ranks.stop()


def test_the_same_on_the_cpu(ranks):
    ranks.run(check_heads_and_context, device="cpu", backend="reference")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "limit", "lengths", "edges"),
    [
        (torch.bfloat16, 2e-2, [70, 66, 1, 9], [0, 3, 140, 146]),
        (torch.float32, 1e-4, [5, 0, 4, 3], [1, 2, 9, 11]),
        (torch.float32, 1e-4, [5, 0, 4, 3], None),
    ],
)
@on_ranks
def test_context_in_the_interpreter(dtype, limit, lengths, edges):
    with interpreted():
        layer = long_memory_layer(dtype=dtype, sizes=TINY, backend="triton")
        parallel = parallel_copy(layer, (ContextParallel(), line(4)))
        assert_step_matches(layer, parallel, lengths, edges, line(4), limit=limit)
