"""Serving on a GPU: pooled prefill at scale, warm-up, and a long run under CUDA graphs."""

import pytest
import torch

import gdn_ops
from tests.delta_rule.prefill_support import (
    as_routing,
    assert_prefill_is_right,
    make_conv,
    make_delta_rule,
    prefill,
)
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.cuda import capture, no_host_sync, no_new_kernels
from tests.harness.memory import needs_gpu_memory
from tests.nn.batching import Engine, Load
from tests.nn.support import (
    NARROW,
    SIZES,
    every_serving_call,
    every_training_call,
    export_routed_prefill,
    integers,
    make_layer,
    routed_prefill,
)

pytestmark = pytest.mark.gpu

HEADS = {"heads": (2, 4), "dims": (128, 128)}
for_both_ops = pytest.mark.parametrize(
    ("make", "how"),
    [(make_delta_rule, HEADS), (make_conv, {"channels": 1024})],
    ids=["rule", "conv"],
)


@pytest.mark.parametrize(
    ("dtype", "limit", "pool_options"),
    [
        (torch.bfloat16, 2e-2, {"ring_size": 8}),
        (torch.float32, 1e-3, {"ring_size": 5, "k_contiguous": True}),
        (torch.bfloat16, 2e-2, {}),
    ],
    ids=["bf16 ring", "fp32 ring", "bf16 plain"],
)
def test_2000_steps_of_continuous_batching_under_cuda_graphs(dtype, limit, pool_options):
    layer = make_layer("cuda", dtype, NARROW)
    engine = Engine(layer, Load(), limit, graphs=True, **pool_options)
    gdn_ops.warmup(layer, engine.pool, index_dtypes=[torch.int32], progress=False)
    with no_new_kernels():
        seen = engine.serve(2000)
    assert all(seen.values()) and seen["finished"] > 500, seen


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.bfloat16, "ring_size": 8}], ids=str)
def test_serving_compiles_nothing_after_warmup(options):
    layer = make_layer("cuda", torch.bfloat16, NARROW)
    gdn_ops.warmup(layer, layer.new_pool(2, **options), progress=False)
    for call in every_serving_call(layer, options, [*SIZES, (65537, 257, 320)]):
        with no_new_kernels(), no_host_sync():
            call()


def test_training_compiles_nothing_after_warmup():
    layer = make_layer("cuda", torch.bfloat16, NARROW)
    gdn_ops.warmup(layer, progress=False)
    for call in every_training_call(layer, [*SIZES, (65537, 257, 0)]):
        with no_new_kernels():
            call()


@pytest.mark.parametrize(
    "how",
    [
        HEADS,
        HEADS | {"layout": "K", "pool_dtype": torch.bfloat16},
        HEADS | {"dtype": torch.float32},
        {"dims": (64, 64), "dtype": torch.float16},
        {"dims": (256, 256), "layout": "K"},
    ],
    ids=str,
)
def test_each_configuration_is_right_and_gives_the_same_bits_twice(how):
    first = make_delta_rule("cuda", **how)
    second = {name: x.clone() for name, x in first.items()}
    assert_same_bits(assert_prefill_is_right(first, "triton"), prefill(second, "triton"))
    assert_same_bits(first["pool"], second["pool"])


@for_both_ops
@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_a_prompt_with_a_checkpoint_every_chunk_among_single_tokens(make, how, backend):
    routing = {
        "cu_seqlens": [*range(65), *range(64 + 600, 129 + 600)],
        "indices": list(range(129)),
        "start_positions": [30] * 129,
        "checkpoints": [[64, 64 * m, 128 + m] for m in range(10, 0, -1)],
    }
    assert_prefill_is_right(make("cuda", (1, 728), routing, 140, **how), backend)


@for_both_ops
def test_thousands_of_sequences_each_get_the_bits_that_they_get_alone(make, how):
    """They outnumber the scan's lanes, and their programs a grid's second axis."""
    sizes = torch.tensor([2, 70, 1, 9, 0]).repeat(410)
    edges = [0, *sizes.cumsum(0).tolist()]
    routing = {"cu_seqlens": edges, "indices": list(range(2050)), "sources": [2050] * 2050}
    batch = make("cuda", (1, edges[-1]), routing, 2052, **how)
    together = prefill(batch)
    for n in (1, 2, 1023, 2045, 2046, 2049):
        span = slice(edges[n], edges[n + 1])
        alone = {name: batch[name][:, span] for name in batch.keys() & set("xqkvab")}
        own = {"indices": [2051], "sources": [2050], "cu_seqlens": [0, span.stop - span.start]}
        assert_same_bits(prefill(batch | alone | as_routing("cuda", **own)), together[:, span])
        assert_same_bits(batch["pool"][2051], batch["pool"][n])


@needs_gpu_memory(24)
@pytest.mark.parametrize("tokens", [1, 70])
@for_both_ops
def test_slots_beyond_an_int32_offset(make, how, tokens):
    near = make("cuda", (1, tokens), {"indices": [1]}, 2, **how)
    shape, strides = near["pool"].shape, near["pool"].stride()
    far = near["pool"].new_empty_strided(shape, (2**31, *strides[1:])).copy_(near["pool"])
    assert_same_bits(prefill(near | {"pool": far}), prefill(near))
    assert_same_bits(far, near["pool"])


def test_the_debug_switch_sees_a_repeated_decode_and_lets_a_graph_be_captured():
    layer = make_layer("cuda", torch.bfloat16, NARROW)
    x, pool = layer.A_log.new_ones(2, NARROW[0]), layer.new_pool(2)
    slots = integers([0, 1], "cuda")
    with gdn_ops.debug_indices(), pytest.warns(UserWarning, match="CUDA graph"):
        capture(lambda: layer.decode(x, pool, slots))
    with gdn_ops.debug_indices(), pytest.raises(ValueError, match="both write slot 0"):
        layer.decode(x, pool, slots.zero_())


@pytest.mark.parametrize("how", ["compiled", "packaged"])
@pytest.mark.parametrize("sizes", [(200, 5, 11), (1, 1, 3)], ids=str)
def test_inductor_builds_a_routed_prefill(how, sizes, tmp_path):
    layer = make_layer("cuda", torch.bfloat16, NARROW)
    if how == "compiled":
        built = torch.compile(layer.prefill, fullgraph=True, dynamic=True)
    else:
        path = torch._inductor.aoti_compile_and_package(
            export_routed_prefill(layer),
            package_path=str(tmp_path / "prefill.pt2"),
            inductor_configs={"aot_inductor.precompile_headers": False},
        )
        built, sizes = torch._inductor.aoti_load_package(path), [2 * size for size in sizes]
    given = routed_prefill(layer, *sizes)
    pool = layer.new_pool(sizes[2], ring_size=4)
    assert_within(built(**given), layer.prefill(**given | {"pool": pool}), 2**-7)
    assert_within(given["pool"].recurrent, pool.recurrent, 2**-7)
