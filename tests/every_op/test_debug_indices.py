"""The debug switch names wrong indices, before any state is written."""

import pytest
import torch

import gdn_ops
from gdn_ops._runtime import debug
from tests.delta_rule.prefill_support import MAKERS, as_routing, make_conv, prefill
from tests.delta_rule.recurrent_support import make_update

for_prefills = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
WRONG_SLOTS = [
    ([0, 5, 1], r"indices\[1\] must be one of the pool's 5 slots, or -1 for none, got 5"),
    ([0, 1, -2], r"indices\[2\] must be one of .* got -2"),
    ([3, 1, 3], r"indices\[0\] and indices\[2\] must differ, but both write slot 3"),
]
WRONG_EDGES = [
    ([0, 3, 2, 6], r"cu_seqlens must not decrease, got cu_seqlens\[2\] = 2 after 3"),
    ([0, 2, 3, 7], r"cu_seqlens\[3\] must be from 0 to the 6 tokens, got 7"),
    ([-1, 2, 3, 6], r"cu_seqlens\[0\] must be from 0 to the 6 tokens, got -1"),
]


def assert_is_named(message, function, arguments):
    before = arguments["pool"].clone()
    with gdn_ops.debug_indices(), pytest.raises(ValueError, match=message):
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
        ([3, 64, 3], r"checkpoints\[0, 0\] must be one of the 3 sequences, or -1 for none, got 3"),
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
    checked = make("cpu") | as_routing("cpu", sources=[0, 9, 9, 99, 4, 9, -1])
    unchecked = {name: x.clone() for name, x in checked.items()}
    with gdn_ops.debug_indices():
        assert torch.equal(prefill(checked), prefill(unchecked))


def test_an_empty_sequence_may_name_any_slot():
    arguments = make_update("cpu", (1, 2), (1, 1, -1), edges=(0, 0, 1, 2))
    with gdn_ops.debug_indices():
        assert gdn_ops.gated_delta_rule_update(**arguments)[:, 0].any()
        assert gdn_ops.gated_delta_rule_prefill(**arguments)[:, 0].any()


def test_the_switch_is_set_by_a_call_and_restored_by_a_with_statement():
    with gdn_ops.debug_indices(False):
        gdn_ops.debug_indices()
        assert debug.enabled
    assert not debug.enabled
    with pytest.raises(TypeError, match="on must be a bool, got str"):
        gdn_ops.debug_indices("off")


def test_compiled_code_warns_that_it_is_unchecked_unless_forced_to_run_eagerly():
    arguments = make_conv("cpu", (3,), {"indices": [0, 1, 2]}, 5)
    compiled = torch.compile(gdn_ops.causal_conv1d_update, backend="aot_eager", fullgraph=True)
    with gdn_ops.debug_indices(), pytest.warns(UserWarning, match="cannot check compiled code"):
        compiled(**arguments)
    arguments["indices"][2] = 9
    with torch.compiler.set_stance("force_eager"):
        assert_is_named("got 9", compiled, arguments)
