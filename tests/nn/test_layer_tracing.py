"""The whole layer under torch.compile and torch.export, on the CPU and on meta tensors."""

import copy
import io
import re

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend

from gdn_ops.nn import StatePool
from tests.every_op.calls import inductor_copies, launches_in
from tests.harness.compare import assert_same_bits
from tests.harness.offline import compile_only
from tests.nn.support import (
    NARROW,
    assert_views_are_served_in_place,
    export_method,
    make_layer,
    requests,
    tokens_for,
)


def assert_same_as_eager(traced, eager, inputs):
    copies = copy.deepcopy(inputs)
    assert_same_bits(traced(*inputs), eager(*copies))
    if len(inputs) > 2:
        assert_same_bits(inputs[1].state_dict(), copies[1].state_dict())


@pytest.mark.parametrize("method", ["forward", "prefill", "decode"])
def test_one_graph_serves_every_size_on_the_kernel_path(method):
    layer = make_layer("meta", torch.bfloat16, NARROW)
    graphs = AotEagerAndRecordGraphs()
    compiled = torch.compile(getattr(layer, method), backend=graphs, fullgraph=True, dynamic=True)
    with compile_only(90), torch.no_grad():
        for sizes in [(17, 5, 7), (64, 2, 2), (1025, 257, 300), (65537, 3, 4097)]:
            compiled(*requests(layer, method, *sizes))
    (module,) = graphs.fw_graphs
    assert launches_in(module.graph)


def test_inductor_copies_neither_a_pool_nor_an_activation_on_the_kernel_path():
    layer = make_layer("cpu", torch.bfloat16, NARROW)
    x, pool, slots, cu_seqlens, fresh = requests(layer, "prefill", 70, 5, 11)
    conv, recurrent = (torch.stack([states] * 3) for states in pool.state_dict().values())

    def serve(x, step):
        pool = StatePool(conv[1], recurrent[1])
        return layer.prefill(x, pool, slots, cu_seqlens, fresh), layer.decode(step, pool, slots)

    assert inductor_copies(serve, x, tokens_for(layer, 5)) == []


@pytest.mark.parametrize("method", ["prefill", "decode"])
def test_pool_methods_compile_while_parameters_need_gradients(method):
    layer = make_layer()
    counter, eager = CompileCounterWithBackend("aot_eager"), getattr(layer, method)
    compiled = torch.compile(eager, backend=counter, fullgraph=True)
    for _ in range(2):
        assert_same_as_eager(compiled, eager, requests(layer, method, 9, 3, 4))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True], ids=["traced", "strict"])
@pytest.mark.parametrize("method", ["forward", "prefill", "decode"])
def test_an_exported_program_is_saved_loaded_and_run_at_other_sizes(method, strict):
    layer, file = make_layer(), io.BytesIO()
    torch.export.save(export_method(layer, method, strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    for sizes in [(130, 6, 9), (2, 2, 2)]:
        assert_same_as_eager(program, getattr(layer, method), requests(layer, method, *sizes))


@pytest.mark.parametrize("method", ["prefill", "decode"])
def test_a_decomposed_program_still_updates_the_pool(method):
    layer = make_layer()
    program = export_method(layer, method).run_decompositions().module()
    assert_same_as_eager(program, getattr(layer, method), requests(layer, method, 9, 3, 4))


def test_inductor_serves_views_of_larger_buffers_in_place():
    assert_views_are_served_in_place(make_layer())


def test_errors_say_the_same_when_compiled():
    layer = make_layer()
    x, pool, slots, cu_seqlens, _ = requests(layer, "prefill", 9, 3, 4)
    for method, inputs in [
        (layer.prefill, (x, pool, slots[1:], cu_seqlens)),
        (layer.decode, (x, pool, slots)),
        (layer.decode, (x[:, :3].clone().requires_grad_(), pool, slots)),
    ]:
        with pytest.raises(ValueError) as eager:
            method(*inputs)
        with pytest.raises(Exception, match=re.escape(str(eager.value))):
            torch.compile(method, backend="eager", fullgraph=True, dynamic=True)(*inputs)
