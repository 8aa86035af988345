"""Wrong indices are named before any state is written: on the CPU, or under the debug switch."""

from functools import partial

import pytest
import torch

import gdn_ops
from gdn_ops._runtime import debug
from tests.delta_rule.prefill_support import (
    MAKERS,
    as_routing,
    assert_prefill_is_right,
    make_conv,
    prefill,
)
from tests.delta_rule.recurrent_support import make_update
from tests.harness.targets import REFERENCE, TRITON, on

for_prefills = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
WRONG_SLOTS = [
    ([0, 5, 1], r"indices\[1\] must be one of the pool's 5 slots, or negative for none, got 5"),
    ([3, 1, 3], r"indices\[0\] and indices\[2\] must differ, but both write slot 3"),
]
WRONG_EDGES = [
    ([0, 3, 2, 6], r"cu_seqlens must not decrease, got cu_seqlens\[2\] = 2 after 3"),
    ([0, 2, 3, 7], r"cu_seqlens\[3\] must be from 0 to the 6 tokens, got 7"),
    ([-1, 2, 3, 6], r"cu_seqlens\[0\] must be from 0 to the 6 tokens, got -1"),
]


def assert_is_named(message, function, arguments):
    before = arguments["pool"].clone()
    on_kernels = arguments.get("backend", "reference") != "reference"
    with gdn_ops.debug_indices(on_kernels), pytest.raises(ValueError, match=message):
        function(**arguments)
    assert torch.equal(arguments["pool"], before)


def assert_prefill_names(message, make, **routing):
    arguments = make("cpu", (1, 6), {"indices": [0, 1, 2], "cu_seqlens": [0, 2, 4, 6]} | routing, 5)
    assert_is_named(message, lambda **given: prefill(given), arguments)


@pytest.mark.parametrize(("indices", "message"), WRONG_SLOTS)
def test_wrong_slots_of_an_update(target, indices, message):
    update = make_update(target.device, indices=indices) | {"backend": target.backend}
    assert_is_named(message, gdn_ops.gated_delta_rule_update, update)
    conv = make_conv(target.device, (3,), {"indices": indices}, 5) | {"backend": target.backend}
    assert_is_named(message, gdn_ops.causal_conv1d_update, conv)


@pytest.mark.parametrize(("edges", "message"), WRONG_EDGES)
def test_wrong_cu_seqlens(edges, message):
    update = make_update("cpu", (1, 6), edges=edges)
    assert_is_named(message, gdn_ops.gated_delta_rule_update, update)
    for make in MAKERS.values():
        assert_prefill_names(message, make, cu_seqlens=edges)


@for_prefills
@pytest.mark.parametrize(
    ("routing", "message"),
    [
        *(({"indices": indices}, message) for indices, message in WRONG_SLOTS),
        ({"sources": [0, 9, 2]}, r"sources\[1\] must be one of the pool's 5 slots"),
        ({"sources": [0, 2, 4]}, r"sources\[1\] reads slot 2, which .* through indices\[2\]"),
    ],
)
def test_wrong_slots_of_a_prefill(make, routing, message):
    assert_prefill_names(message, make, **routing)


@for_prefills
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            [3, 64, 3],
            r"checkpoints\[0, 0\] must be one of the 3 sequences, or negative for none, got 3",
        ),
        ([0, 64, 5], r"checkpoints\[0, 2\] must be one of the pool's 5 slots"),
        ([0, 64, 1], r"checkpoints\[0, 2\] and indices\[1\] must differ"),
        ([0, 64, 4], r"sources\[2\] reads slot 4, which .* through checkpoints\[0, 2\]"),
    ],
)
def test_wrong_checkpoints(make, row, message):
    routing = {"sources": [0, 1, 4], "start_positions": [63, 0, 0], "checkpoints": [row]}
    assert_prefill_names(message, make, **routing)


@for_prefills
def test_shared_sources_padding_and_unread_sources_are_no_faults(make):
    arguments = make("cpu") | as_routing("cpu", sources=[0, 9, 9, 99, 4, 9, -5])
    assert_prefill_is_right(arguments, "auto")


def test_an_empty_sequence_may_name_any_slot():
    arguments = make_update("cpu", (1, 2), (1, 1, -1), edges=(0, 0, 1, 2))
    assert gdn_ops.gated_delta_rule_update(**arguments)[:, 0].any()
    assert gdn_ops.gated_delta_rule_prefill(**arguments)[:, 0].any()


def packed_calls(x, cu_seqlens):
    """Every function without a pool that takes `cu_seqlens`, on `[1, T, 1, 16]`."""
    gate, packed = x[..., 0], {"cu_seqlens": cu_seqlens}
    yield partial(gdn_ops.chunk_gated_delta_rule, x, x, x, gate, gate, **packed)
    yield partial(gdn_ops.recurrent_gated_delta_rule, x, x, x, gate, gate, **packed)
    yield partial(gdn_ops.causal_conv1d, x[:, :, 0], x.new_ones(16, 2), **packed)
    yield partial(gdn_ops.chunk_gate_cumsum, gate, **packed)
    yield partial(gdn_ops.wy_inverse, x, gate, gate, **packed)
    yield partial(gdn_ops.recompute_w_u, x, x, gate, gate, x, **packed)
    yield partial(gdn_ops.gqa_attention, x, x, x, **packed)
    layer = gdn_ops.nn.GatedDeltaNet(16, 1, 1, 16, 16, device=x.device, dtype=x.dtype)
    yield partial(layer, x[:, :, 0], cu_seqlens)


@on(REFERENCE, TRITON)
@pytest.mark.parametrize(("edges", "message"), WRONG_EDGES)
def test_wrong_cu_seqlens_without_a_pool(target, edges, message):
    x = torch.zeros(1, 6, 1, 16, dtype=torch.bfloat16, device=target.device)
    for call in packed_calls(x, torch.tensor(edges, device=target.device)):
        with gdn_ops.debug_indices(x.is_cuda), pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ({"key_lengths": [9]}, r"key_lengths\[0\] must be from 0 to 8, got 9"),
        ({"key_starts": [-1]}, r"key_starts\[0\] must be from 0 to 8, got -1"),
        ({"cu_seqlens": [0, 8], "cu_seqlens_k": [5, 4]}, "cu_seqlens_k must not decrease"),
        ({"key_lengths": [17], "page_table": [[0, 0]]}, "must be from 0 to 16, got 17"),
        ({"key_lengths": [9], "page_table": [[0, -1]]}, r"page_table\[0, 1\] holds keys"),
        ({"key_lengths": [1], "page_table": [[1, 0]]}, "one of the 1 pages of k, got 1"),
    ],
)
def test_keys_that_a_sequence_does_not_have(indices, message):
    x = torch.zeros(1, 8, 1, 16)
    with pytest.raises(ValueError, match=message):
        gdn_ops.gqa_attention(x, x, x, **as_routing("cpu", **indices))


@pytest.mark.parametrize("strides", [(1, 3, 1), (60, 3, 1), (120, 2, 1)], ids=str)
def test_a_pool_whose_elements_overlap_is_refused(strides):
    arguments = make_conv("cpu", (3,), {"indices": [0, 1, 2]}, 5)
    arguments["pool"] = arguments["pool"].as_strided((5, 40, 3), strides)
    assert_is_named("pool must not .* overlap itself", gdn_ops.causal_conv1d_update, arguments)


def test_the_switch_is_set_by_a_call_and_restored_by_a_with_statement():
    with gdn_ops.debug_indices(False):
        gdn_ops.debug_indices()
        assert debug.enabled
    assert not debug.enabled
    with pytest.raises(TypeError, match="on must be a bool, got str"):
        gdn_ops.debug_indices("off")


def test_compiled_code_checks_on_the_cpu_and_warns_that_kernels_go_unchecked():
    arguments = make_conv("cpu", (3,), {"indices": [0, 1, 9]}, 5)
    compiled = torch.compile(gdn_ops.causal_conv1d_update, backend="aot_eager", fullgraph=True)
    assert_is_named("got 9", compiled, arguments)
    with gdn_ops.debug_indices(), pytest.warns(UserWarning, match="cannot check compiled code"):
        compiled(**{name: x.to("meta") for name, x in arguments.items()})
