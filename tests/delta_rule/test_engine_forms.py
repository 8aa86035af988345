"""What engines ask of the ops over a pool: their own output, finished gates and relative stops."""

from functools import partial

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import gdn_ops
from tests.delta_rule.prefill_support import MAKERS, assert_prefill_is_right, make_delta_rule
from tests.delta_rule.recurrent_support import assert_update_is_right, finished, make_update
from tests.delta_rule.verify_support import make_verify
from tests.every_op.calls import inductor_copies
from tests.every_op.launches import logged_launches
from tests.harness.compare import assert_same_bits
from tests.harness.targets import (
    CUTE,
    INTERPRETER,
    REFERENCE,
    SLOWLY_EMULATED,
    TRITON,
    on,
)

everywhere = on(REFERENCE, INTERPRETER, SLOWLY_EMULATED, TRITON, CUTE)
HOPPER = {"heads": (1, 1), "dims": (128, 128)}
ROUTING = {"cu_seqlens": [1, 3, 15], "indices": [0, 1], "checkpoints": [[1, 5, 2], [0, 3, 3]]}
CALLS = {
    "update": lambda device: make_update(device, (1, 3), (2, -1, 3)),
    "prefill": lambda device: make_delta_rule(device, (1, 16), ROUTING, 4, **HOPPER),
    "verify": make_verify,
}
for_calls = pytest.mark.parametrize("name", CALLS)
# Of a buffer with twice the columns of v.
VIEWS = {
    "first rows": lambda buffer, v: buffer.flatten()[: v.numel()].view(v.shape),
    "later rows": lambda buffer, v: buffer.flatten()[128 : 128 + v.numel()].view(v.shape),
    "unaligned": lambda buffer, v: buffer.flatten()[1 : 1 + v.numel()].view(v.shape),
    "wide rows": lambda buffer, v: buffer[..., : v.shape[-1]],
}


def prepared(name, device, **options):
    """The function with its arguments, the same each time, and a buffer of ones for its output."""
    torch.manual_seed(0)
    arguments = CALLS[name](device)
    buffer = torch.ones_like(arguments["v"]).repeat(1, 1, 1, 2)
    return partial(getattr(gdn_ops, f"gated_delta_rule_{name}"), **arguments, **options), buffer


def assert_fills_only(view, name, device, run, **options):
    (plain, want), (call, got) = (prepared(name, device, **options) for _ in range(2))
    v = call.keywords["v"]
    VIEWS[view](want, v).copy_(plain())
    run(lambda buffer: call(out=VIEWS[view](buffer, v)), got)
    assert_same_bits((got, call.keywords["pool"]), (want, plain.keywords["pool"]))


@everywhere
@pytest.mark.parametrize(
    ("name", "view"),
    [("update", "wide rows"), ("update", "unaligned")]
    + [(name, "later rows") for name in CALLS][::-1],
)
def test_out_gets_the_output_and_nothing_else_changes(target, name, view):
    assert_fills_only(view, name, target.device, lambda f, x: f(x), backend=target.backend)


@pytest.mark.slow
@on(REFERENCE, TRITON)
@pytest.mark.parametrize("view", ["first rows", "later rows"])
@for_calls
def test_out_may_be_a_view_taken_in_a_compiled_graph(target, name, view):
    def run(function, buffer):
        _, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), buffer)
        assert view != "first rows" or ("cpp_fused" not in code and "poi_fused" not in code)

    assert_fills_only(view, name, target.device, run, backend=target.backend)


@pytest.mark.slow
@for_calls
def test_compiled_kernels_write_the_first_rows_of_a_buffer_in_place(name):
    call, _ = prepared(name, "cpu", backend="triton")

    def step(buffer, **tensors):
        out = buffer[: tensors["v"].shape[0], : tensors["v"].shape[1]]
        call.func(**tensors, out=out, backend="triton")

    tensors = {key: x for key, x in call.keywords.items() if key != "backend"}
    buffer = torch.cat([tensors["v"]] * 2, 0 if name == "verify" else 1)
    assert [x for x in inductor_copies(step, buffer, **tensors) if x.is_floating_point()] == []


@pytest.mark.parametrize(("view", "is_replayed"), [("later rows", True), ("wide rows", False)])
def test_only_a_call_without_a_copy_is_replayed(view, is_replayed):
    call, buffer = prepared("update", "cpu", backend="triton")
    out = VIEWS[view](buffer, call.keywords["v"])
    with logged_launches() as log:
        for _ in range(3):
            was_replay, result, _ = log.call(call, out=out)
        assert result is out and was_replay == is_replayed
        assert (out.data_ptr() in log.entries[0].arguments) == is_replayed


@for_calls
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda v: v[0].clone(), ValueError, r"out must have shape \[B, T, HV, V\]"),
        (lambda v: v.float(), TypeError, "out must have the dtype of v"),
        (lambda v: v.to("meta"), ValueError, "out must be on the device of q"),
        (lambda v: v.new_zeros(1).expand_as(v), ValueError, "out must not be an expanded"),
        (lambda v: v, ValueError, "out must not overlap an input, got the memory of v"),
        (lambda v: [], TypeError, "out must be a tensor, got list"),
    ],
)
def test_a_bad_out_is_refused_before_any_write(name, spoil, error, message):
    call, _ = prepared(name, "cpu")
    before = call.keywords["pool"].clone()
    with pytest.raises(error, match=message):
        call(out=spoil(call.keywords["v"]))
    assert_same_bits(call.keywords["pool"], before)


@everywhere
def test_an_update_from_finished_gates(target):
    arguments = finished(make_update(target.device, (3, 2))) | {"beta_scale": 2.0}
    arguments["a"][0, 1] = -torch.inf
    update = partial(gdn_ops.gated_delta_rule_update, backend=target.backend)
    assert_update_is_right(update, arguments)


@everywhere
def test_a_prefill_from_finished_gates(target):
    assert_prefill_is_right(finished(CALLS["prefill"](target.device)), target.backend)


def test_finished_gates_take_no_softplus():
    with pytest.raises(ValueError, match="softplus_beta needs a softplus"):
        gdn_ops.gated_delta_rule_update(**finished(make_update("cpu")), softplus_beta=2.0)


def test_the_convs_checkpoints_count_from_the_call_without_start_positions(target):
    assert_prefill_is_right(MAKERS["conv"](target.device, (1, 16), ROUTING, 4), target.backend)
