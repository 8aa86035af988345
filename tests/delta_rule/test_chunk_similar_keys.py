"""Input like a trained model's: it is as accurate as random input, and takes no slower path."""

import pytest
import torch

from benchmarks.inputs import KINDS, Shape, draw_tokens
from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._runtime.device import gpu_of
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.chunked.layout import kernel_layout
from gdn_ops.delta_rule.chunked.plan import make_plan
from gdn_ops.delta_rule.chunked.prepare_triton import launch_prepare, new_factors
from gdn_ops.delta_rule.chunked.repeated_key_gradients_triton import launch_repeated_key_gradients
from tests.delta_rule.chunk_support import (
    draw_cotangents,
    everything,
    everything_in_fp64,
    head_axis,
    in_fp64,
    run,
)
from tests.harness.compare import assert_within
from tests.harness.targets import CUTE, EMULATED, INTERPRETER, SLOWLY_EMULATED, TRITON, on

BETA_TO_1 = ["", *(kind for kind in KINDS if kind != "beta to 2")]


def model_like(device, kind, tokens, heads=(1, 2)):
    tensors = draw_tokens(Shape(*heads, (tokens,), kind), device)
    arguments = dict(zip(("q", "k", "v", "g", "beta"), tensors, strict=True))
    state = torch.randn(1, heads[1], 128, 128, device=device)
    return arguments | {"initial_state": state, "cu_seqlens": None, "output_final_state": True}


def repeat_token(arguments, tokens, names=("q", "k", "v", "g", "beta")):
    for name in names:
        arguments[name][:, tokens] = arguments[name][:, tokens][:, :1].clone()


def slow_paths(arguments):
    """Which chunks the backward splits, and which heads it takes token by token."""
    options = {"l2norm_qk": False, "sigmoid_beta": False, "beta_scale": 1.0}
    call = DeltaRule(**arguments, **options, scale=None, A_log=None, dt_bias=None)
    plan, sequences = make_plan(call, gpu_of(call.v.device)), Sequences.of(call.v, None)
    call, factors = kernel_layout(call), new_factors(call.v, sequences, plan)
    with torch._library.triton.set_wrap_triton_enabled(False):
        prepared = launch_prepare(call, sequences, plan, torch.empty_like(call.v), factors)
        repeated = launch_repeated_key_gradients(call, sequences, plan, factors, call.v, None)
    return prepared.is_split.tolist(), repeated.repeats.tolist()


@on(INTERPRETER, SLOWLY_EMULATED, TRITON, CUTE)
@pytest.mark.parametrize("kind", BETA_TO_1)
def test_output_and_gradients(target, kind):
    """The limits are 1.25 times FlashInfer's worst head on such input, and 1.2e-2."""
    size = (2048, (2, 4)) if target.device == "cuda" else (512, (1, 1))
    arguments = model_like(target.device, kind, *size)
    cotangents = draw_cotangents(arguments)
    got, want = everything(target, arguments, cotangents), everything_in_fp64(arguments, cotangents)
    for name in want:
        assert_within(
            got[name], want[name], 5.5e-3 if name == "o" else 1.2e-2, head_axis(name), name
        )


@on(INTERPRETER, EMULATED, TRITON, CUTE)
def test_rounding_errors_do_not_add_up_along_padding(target):
    """Rounded to nearest, every row of the inverse would be off by 3 * 2^-11, and the state 9%."""
    arguments = model_like(target.device, "random", 64, (1, 1)) | {"initial_state": None}
    repeat_token(arguments, slice(None))
    arguments["beta"] = (1 - 3 * 2**-11) / arguments["k"].float().square().sum(-1)
    for got, want in zip(run(target, arguments), in_fp64(**arguments), strict=True):
        assert_within(got, want, 1e-2)


@on(INTERPRETER, TRITON)
@pytest.mark.parametrize("kind", BETA_TO_1)
def test_no_slow_path_is_taken_up_to_a_beta_of_1(target, kind):
    arguments = model_like(target.device, kind, 256)
    arguments["beta"][..., 0] = 1
    repeat_token(arguments, slice(1, 128))
    assert slow_paths(arguments) == ([[0] * 4] * 2, [[0, 0]])


@on(INTERPRETER, TRITON)
def test_only_chunks_of_one_key_near_a_beta_of_2_are_split(target):
    arguments = model_like(target.device, "cosine 0.6", 192)
    arguments["beta"][..., 0], arguments["beta"][..., 1] = 2, 1.5
    repeat_token(arguments, slice(64, 128), ["k"])
    assert slow_paths(arguments) == ([[0, 1, 0], [0, 0, 0]], [[0, 0]])


@on(INTERPRETER, TRITON)
def test_only_a_sequence_of_one_remembered_key_goes_token_by_token(target):
    arguments = model_like(target.device, "random", 40)
    repeat_token(arguments, slice(None), ["k"])
    arguments["k"][:, ::3] *= -0.5
    arguments["g"][..., 1] = -3
    assert slow_paths(arguments)[1] == [[1, 0]]
    arguments["k"][:, -1] = arguments["q"][:, -1]
    assert slow_paths(arguments)[1] == [[0, 0]]
