"""The graphs that a GPU would compile, traced from meta tensors on a fake process group."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from gdn_ops.distributed import ContextParallel
from tests.distributed.support import parallel_copy
from tests.harness.offline import compile_only
from tests.nn.support import make_layer, requests


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=2, world_size=4)
    yield DeviceMesh.from_group(dist.group.WORLD, "cpu")
    dist.destroy_process_group()


@pytest.mark.slow
def test_context_parallelism_traces_down_to_its_kernels(mesh):
    layer = parallel_copy(make_layer("meta", torch.bfloat16), (ContextParallel(), mesh))
    backend = AotEagerAndRecordGraphs()
    with compile_only(90):
        compiled = torch.compile(layer, backend=backend, fullgraph=True)
        compiled(*requests(layer, "forward", 70, 3, 0)).sum().backward()
    (forward,), (backward,) = backend.fw_graphs, backend.bw_graphs
    for graph, gathers, scatters in [(forward, 3, 0), (backward, 0, 2)]:
        calls = [str(node.target) for node in graph.graph.nodes]
        assert calls.count("_c10d_functional.all_gather_into_tensor.default") == gathers
        assert calls.count("_c10d_functional.reduce_scatter_tensor.default") == scatters
        assert any("triton_kernel_wrapper" in call for call in calls)
        assert not any(call.startswith("gdn.") for call in calls)
