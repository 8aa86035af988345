"""A bf16 layer with the head sizes of released models, however it is run, against fp64."""

import itertools

import pytest
import torch
from torch._dynamo.utils import counters
from torch.export import Dim

from gdn_ops.nn import StatePool
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.cuda import capture, no_host_sync, no_new_kernels
from tests.nn.support import (
    NARROW,
    assert_views_are_served_in_place,
    expected_layer,
    integers,
    make_layer,
    requests,
    tokens_for,
)

pytestmark = pytest.mark.gpu

# Six roundings to bf16 lie between the input and the output, beside the delta rule's own error.
LIMIT = 1.2e-2
EDGES = [0, 1, 1, 131, 133, 200]


class Serve(torch.nn.Module):
    """Prefill, then one decode step."""

    def __init__(self, **options):
        super().__init__()
        self.layer = make_layer("cuda", torch.bfloat16, NARROW, **options)

    def forward(self, x, pool, slots, cu_seqlens, fresh, step):
        prefilled = self.layer.prefill(x, pool, slots, cu_seqlens, fresh)
        return prefilled, self.layer.decode(step, pool, slots)


def make_inputs(layer, edges, **pool_options):
    """The pool dwarfs every other tensor, so that a copy of it would show."""
    pool, sequences = layer.new_pool(2000, **pool_options), len(edges) - 1
    slots = 7 * torch.randperm(sequences, dtype=torch.int32, device="cuda") + 1
    x, step = tokens_for(layer, 1, edges[-1]), tokens_for(layer, sequences, 1)
    return x, pool, slots, integers(edges, "cuda"), slots % 2 == 0, step


def assert_serves(run, layer, inputs):
    x, pool, slots, cu_seqlens, _, step = inputs
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    prefilled, decoded = run(*inputs)
    assert torch.cuda.max_memory_allocated() - before < pool.recurrent.nbytes
    prompts = x[0].tensor_split(cu_seqlens.tolist()[1:-1])
    sequences = (torch.cat(pieces)[None] for pieces in zip(prompts, step, strict=True))
    outputs, windows, states = zip(*(expected_layer(layer, x) for x in sequences), strict=True)
    assert_within(prefilled, torch.cat([y[:, :-1] for y in outputs], 1), LIMIT, name="prefill")
    assert_within(decoded, torch.cat([y[:, -1:] for y in outputs]), LIMIT, name="decode")
    assert_within(pool.conv[slots], torch.cat(windows), 2**-8, per=0, name="conv state")
    assert_within(pool.recurrent[slots], torch.cat(states), LIMIT, per=0, name="state")
    assert pool.recurrent.flatten(1).any(1).sum() == len(slots)


@pytest.mark.parametrize(
    "backend, pool_options",
    [("auto", {}), ("triton", {"k_contiguous": True, "state_dtype": torch.bfloat16})],
)
def test_eager(backend, pool_options):
    serve = Serve(backend=backend)
    assert_serves(serve, serve.layer, make_inputs(serve.layer, EDGES, **pool_options))


def test_compiled_once_for_every_size():
    serve = Serve()
    # Inductor guards on the token count to decide whether to pad this layer's tiny projections.
    compiled = torch.compile(serve, fullgraph=True, dynamic=True, options={"shape_padding": False})
    assert_serves(compiled, serve.layer, make_inputs(serve.layer, EDGES))
    with torch.compiler.set_stance("fail_on_recompile"), no_new_kernels():
        assert_serves(compiled, serve.layer, make_inputs(serve.layer, [0, 64, 77]))
        for tokens, sequences, pool_size in [(17, 3, 4), (65537, 257, 300)]:
            inputs = requests(serve.layer, "prefill", tokens, sequences, pool_size)
            step = tokens_for(serve.layer, sequences, 1)
            with no_host_sync():
                results = compiled(*inputs, step)
            assert all(y.isfinite().all() for y in results)


def test_compiled_for_one_token_of_one_sequence():
    """Inductor makes every integer argument that is 1 a constant, so these are other kernels."""
    serve = Serve()
    x, pool, slots, cu_seqlens, fresh, step = inputs = make_inputs(serve.layer, [0, 1])
    want = serve(x, serve.layer.new_pool(2), slots, cu_seqlens, fresh, step)
    for got, eager in zip(torch.compile(serve, fullgraph=True)(*inputs), want, strict=True):
        assert_within(got, eager, 2**-8)
    assert pool.recurrent[slots].any()


def test_aot_inductor(tmp_path):
    serve = Serve()
    tokens, sequences, size = Dim("tokens"), Dim("sequences"), Dim("pool_size")
    each = {0: sequences}
    shapes = [{1: tokens}, [{0: size}] * 2, each, {0: sequences + 1}, each, each]
    example = make_inputs(serve.layer, [0, 64, 77])
    program = torch.export.export(serve, example, dynamic_shapes=shapes)
    options = {"aot_inductor.precompile_headers": False}  # they pay off only from the second use
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "layer.pt2"), inductor_configs=options
    )
    assert not example[1].recurrent.any(), "compiling wrote to the example's pool"
    packaged = torch._inductor.aoti_load_package(path)
    assert_serves(packaged, serve.layer, make_inputs(serve.layer, EDGES))


def test_a_cuda_graph_follows_its_inputs():
    serve = Serve()
    inputs = make_inputs(serve.layer, [0, 64, 100, 200])
    graph, results = capture(lambda: serve(*inputs))

    def replay(*_):
        graph.replay()
        return results

    _, pool, slots, cu_seqlens, _, _ = inputs
    pool.load_state_dict(serve.layer.new_pool(2000).state_dict())
    slots += 1
    cu_seqlens.copy_(integers([0, 150, 150, 200]))
    assert_serves(replay, serve.layer, inputs)


def test_reduce_overhead_mode_captures_decode():
    layer = Serve().layer
    compiled = torch.compile(layer.decode, fullgraph=True, mode="reduce-overhead")
    pool, eager_pool, slots = layer.new_pool(4), layer.new_pool(4), integers([3, -1, 0], "cuda")
    counters.clear()
    with torch.no_grad():
        for x in tokens_for(layer, 4, 3):
            assert_within(compiled(x, pool, slots), layer.decode(x, eager_pool, slots), 2**-8)
    assert not counters["inductor"]["cudagraph_skips"]
    assert_within(pool.recurrent, eager_pool.recurrent, 2**-8)


def test_inductor_serves_views_of_larger_buffers_in_place():
    assert_views_are_served_in_place(Serve().layer, limit=2**-8)


def test_eager_serving_compiles_nothing_after_its_first_call():
    layer = Serve().layer
    for method in ("prefill", "decode"):
        getattr(layer, method)(*requests(layer, method, 70, 2, 5))
        sizes = itertools.product((1, 17, 64, 1025, 65537), (1, 3, 257), (257, 320))
        for inputs in (requests(layer, method, *size) for size in sizes):
            with no_new_kernels(), no_host_sync():
                y = getattr(layer, method)(*inputs)
            assert y.isfinite().all()


def test_cute_that_cannot_run_raises_before_the_conv_state_is_written():
    layer = Serve(backend="cute").layer
    x, pool, slots = requests(layer, "decode", 2, 2, 2)
    strided = StatePool(pool.conv, pool.recurrent.repeat(1, 1, 1, 2)[..., ::2])
    with pytest.raises(ValueError, match="backend 'cute' cannot run"):
        layer.decode(x, strided, slots)
    assert_same_bits(pool.conv, torch.zeros_like(pool.conv))
