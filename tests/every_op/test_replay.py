"""An eager call replays the launches of an earlier one with the same metadata, and only then."""

import contextlib
import functools
import gc
import os
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gdn_ops
from gdn_ops._runtime import replay
from gdn_ops._runtime.ops import Op
from tests.attention.support import make_attention
from tests.core.step_support import make_step
from tests.delta_rule.recurrent_support import make_update
from tests.every_op.calls import arguments_of, for_cases, mutated_names, op_of, tensors_in
from tests.every_op.launches import logged_launches
from tests.harness.compare import assert_same_bits

# Their kernels make tensor descriptors, or take so long that the host's time is of no concern.
NEVER_REPLAYED = ("cumsum", "wy_inverse", "recompute_w_u")
NEVER_REPLAYED_IN_TRITON = (
    "chunk_gated_delta_rule",
    "_chunk_gated_delta_rule_backward",
    "gated_delta_rule_prefill",
    "gated_delta_core",
)
update = gdn_ops.gated_delta_rule_update


@pytest.fixture
def log():
    with logged_launches() as log:
        yield log


@functools.cache
def ops_by_name():
    return {x.name: x for x in gc.get_objects() if type(x) is Op}


def as_functions_call(case):
    """The op as the public functions call it, without the dispatcher if they can."""
    if (op := ops_by_name().get(case.op)) is None:
        return op_of(case)
    defaults = {field.name: field.default for field in op.schema.fields}
    return lambda **arguments: op(op.schema.bind(list((defaults | arguments).values())))


def on_kernels(case):
    arguments = arguments_of(case, "cpu")
    return arguments | {"backend": "cute" if case.launches == 0 else "triton"}


@pytest.mark.parametrize("route", [op_of, as_functions_call])
@for_cases("cuda")
def test_a_replay_does_what_the_op_would_do_with_its_tensors(log, case, route):
    call, arguments = route(case), on_kernels(case)
    call(**on_kernels(case))
    replays = [log.call(call, **arguments) for _ in range(2)]  # the second goes through a guard
    replay.forget()
    was_replay, _, want = log.call(call, **arguments)
    is_expected = not any(part in case.op for part in NEVER_REPLAYED) and not (
        case.op in NEVER_REPLAYED_IN_TRITON and case.launches
    )
    assert not was_replay and want[0]
    assert [was_replay for was_replay, _, _ in replays] == [is_expected] * 2
    if is_expected:
        assert [got for _, _, got in replays] == [want] * 2
        assert all(arguments[name]._version >= 3 for name in mutated_names(case))


def test_a_recording_keeps_no_tensor_alive(log):
    step = make_step("cpu")
    references = [weakref.ref(x) for x in (gdn_ops.decode_step(**step), *step.values())]
    assert log.call(gdn_ops.decode_step, **step)[0]
    del step
    log.allocations.clear()
    gc.collect()
    assert not any(reference() is not None for reference in references)


def recorded_update(log, **options):
    def draw():
        return make_update("cpu", (1, 4), edges=(0, 1, 2, 4), **options)

    assert [log.call(update, **draw())[0] for _ in range(3)] == [False, True, True]
    return draw()


@pytest.mark.parametrize("name", [*make_update("meta"), "cu_seqlens"])
def test_a_tensor_of_other_metadata_is_not_replayed(log, name):
    arguments = recorded_update(log)
    x = arguments[name]
    shifted = x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)
    strided = torch.stack([x, x], -1)[..., 0]
    for other in (
        x.double(),
        x[None],
        torch.cat([x, x]),
        strided,
        shifted,
        x.to("meta"),
        1.0,
        None,
    ):
        with contextlib.suppress(TypeError, ValueError):
            assert not log.call(update, **arguments | {name: other})[0]
        assert not log.entries or log.planned


@pytest.mark.parametrize("change", [{"scale": 2.0}, {"l2norm_qk": False}, {"backend": "triton"}])
def test_other_options_are_not_replayed(log, change):
    assert not log.call(update, **recorded_update(log), **change)[0]


@pytest.mark.parametrize("change", [{"l2norm_qk": "no"}, {"scale": [1.0]}])
def test_options_of_a_wrong_type_are_refused_after_replays(log, change):
    with pytest.raises(TypeError, match=f"{next(iter(change))} must be a"):
        update(**recorded_update(log), **change)


def test_an_int_may_stand_for_a_float(log):
    op, arguments = ops_by_name()["gated_delta_rule_update"], make_update("cpu")
    with mock.patch.object(op, "overload", side_effect=op.overload) as spy:
        for _ in range(3):
            update(**arguments, beta_scale=2)
    assert spy.call_count == 1


def test_a_call_that_copies_an_input_is_never_replayed(log):
    arguments = make_update("cpu")
    arguments["A_log"] = arguments["A_log"].repeat(2)[::2]
    assert not any(log.call(update, **arguments)[0] for _ in range(3))


def test_tensors_that_were_recorded_at_one_address_may_part(log):
    arguments = make_update("cpu")
    aliased = arguments | {"k": arguments["q"]}
    calls = [aliased, aliased, aliased, arguments, arguments, aliased]
    for given, is_expected in zip(calls, [False, True, True, False, True, True], strict=True):
        was_replay, _, ((launch,), _) = log.call(update, **given)
        assert was_replay == is_expected
        assert launch.arguments[:2] == [given["q"].data_ptr(), given["k"].data_ptr()]


def test_packed_keys_end_one_entry_after_they_start(log):
    for _ in range(3):
        arguments = make_attention("cpu", "packed", (23, 9), (23, 9))
        _, _, ((launch, *_), _) = log.call(gdn_ops.gqa_attention, **arguments)
        packed = arguments.get("cu_seqlens_k", arguments["cu_seqlens"])
        assert launch.arguments[5:7] == [packed.data_ptr(), packed[1:].data_ptr()]


def test_gradients_are_refused_after_replays_without_them(log):
    arguments = recorded_update(log)
    arguments["A_log"].requires_grad_()
    with torch.no_grad():
        assert all(log.call(update, **arguments)[0] for _ in range(2))
    with pytest.raises(ValueError, match="A_log requires grad"):
        update(**arguments)


def test_the_debug_switch_checks_a_call_that_could_be_replayed(log):
    arguments = recorded_update(log, indices=(1, 1, 1))
    with gdn_ops.debug_indices(), pytest.raises(ValueError, match="both write slot 1"):
        update(**arguments)


@pytest.mark.parametrize(
    "observer",
    [torch.profiler.profile, lambda: FlopCounterMode(display=False), lambda: torch.device("cpu")],
)
def test_an_observer_sees_the_op(log, observer):
    arguments, op = recorded_update(log), ops_by_name()["gated_delta_rule_update"]
    with mock.patch.object(op, "overload", side_effect=op.overload) as spy:
        update(**arguments)
        assert spy.call_count == 0
        with observer():
            update(**arguments)
        assert spy.call_count == 1


def test_forward_mode_ad_is_refused_after_replays(log):
    arguments = recorded_update(log)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        update(**arguments)


def test_vmap_sees_the_op(log):
    x, weight = torch.ones(2, 8), torch.ones(8)
    assert [log.call(gdn_ops.rms_norm, x, weight)[0] for _ in range(3)] == [False, True, True]
    op = ops_by_name()["rms_norm"]
    with mock.patch.object(op, "overload", side_effect=op.overload) as spy:
        torch.vmap(lambda y: y + gdn_ops.rms_norm(x, weight))(x[None])
    assert spy.call_count == 1


def test_replays_need_no_tensor_guard(log, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    recorded_update(log)


def test_the_number_of_recordings_is_bounded(log, monkeypatch):
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 3)
    for rows in range(1, 9):
        for _ in range(2):
            gdn_ops.l2norm(torch.ones(rows, 8))
        assert 1 <= len(replay._guards) <= len(replay._recordings) <= 3


def test_an_environment_variable_turns_it_off():
    code = "from gdn_ops._runtime import replay; assert not replay.DEVICE_TYPES"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"GDN_OPS_REPLAY": "0"}, check=True
    )


def train_norm(x, weight, dy, trained=(0, 1), norm=gdn_ops.rms_norm, **options):
    leaves = [(x, weight)[n].requires_grad_() for n in trained]
    y = norm(x, weight)
    return y, *torch.autograd.grad(y, leaves, dy, **options)


def draw_norm():
    return torch.randn(2, 2, 2, 64)[:, :, 0], torch.randn(64), torch.randn(2, 2, 64)


@pytest.mark.parametrize("trained", [(0, 1), (0,), (1,)])
def test_a_training_step_is_replayed_with_its_backward(log, trained):
    train_norm(*draw_norm(), trained)
    was_replay, _, got = log.call(train_norm, *(tensors := draw_norm()), trained)
    replay.forget()
    assert was_replay and got == log.call(train_norm, *tensors, trained)[2]


def test_a_checkpoint_may_be_recomputed_by_a_replay(log):
    norm = functools.partial(checkpoint, gdn_ops.rms_norm, use_reentrant=False)
    steps = [log.call(train_norm, *draw_norm(), norm=norm) for _ in range(2)]
    assert [(was_replay, len(launches)) for was_replay, _, (launches, _) in steps] == [
        (False, 4),
        (True, 4),
    ]


def test_a_second_derivative_is_refused_after_replays(log):
    for _ in range(3):
        _, dx, _ = train_norm(*draw_norm(), create_graph=True)
        with pytest.raises(RuntimeError, match="no autograd formula"):
            dx.sum().backward()


def results_pools_and_gradients(case, call, factor):
    arguments = arguments_of(case, "cuda")
    for x in arguments.values():
        if torch.is_tensor(x) and x.is_floating_point():
            x *= factor
    leaves = [arguments[name].requires_grad_() for name in case.differentiable]
    results = [x for x in tensors_in(call(**arguments)) if x.numel()]
    outputs = [x for x in results if x.requires_grad]
    if outputs:
        results += torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs])
    return results + [arguments[name] for name in mutated_names(case)]


@pytest.mark.gpu
@for_cases("cuda")
def test_replays_give_the_same_bits(case):
    with mock.patch.object(replay, "DEVICE_TYPES", ()):
        want = results_pools_and_gradients(case, op_of(case), 0.75)
    first = results_pools_and_gradients(case, op_of(case), 1.0)  # kept, so that addresses differ
    for call in (op_of(case), as_functions_call(case), as_functions_call(case)):
        assert_same_bits(results_pools_and_gradients(case, call, 0.75), want)
    assert len(first) == len(want)
