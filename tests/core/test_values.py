from functools import partial

import pytest
import torch

from gdn_ops import gated_delta_core
from tests.core.support import core_in_fp64, floats_of, make_core
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import CUTE, REFERENCE, TRITON, on

# fp32 inputs: the chunked kernels keep about 16 bits in their products.
LIMIT = 2e-4
RESULTS = ("y", "final conv state", "final state")
MODEL = {"heads": (2, 4), "dims": (128, 128), "dtype": torch.bfloat16}


def assert_matches_fp64(target, arguments, limit, gradient_limit):
    leaves = {name: x.detach().requires_grad_() for name, x in floats_of(arguments).items()}
    exact = {name: x.detach().double().requires_grad_() for name, x in leaves.items()}
    got = gated_delta_core(**arguments | leaves, backend=target.backend)
    want = core_in_fp64(**arguments | exact)
    for name, result, expected in zip(RESULTS, got, want, strict=True):
        assert_within(result, expected, limit, name=name)
    cotangents = [torch.randn_like(result) for result in got]
    torch.autograd.backward(got, cotangents)
    torch.autograd.backward(want, [x.double() for x in cotangents])
    for name, leaf in leaves.items():
        want = exact[name].grad
        # These are sums of terms like those of `a`, and may cancel to any small size by chance.
        size = max(want.norm(), exact["a"].grad.norm() if name in ("A_log", "dt_bias") else 0)
        error = (leaf.grad - want).norm()
        assert error <= gradient_limit * size, f"gradient of {name}: {error:.3g} in {size:.3g}"


@on(REFERENCE, TRITON)
def test_results_and_gradients_with_every_option(target):
    """The layer's tests run the same stages in the interpreter."""
    options = {"scale": 0.1, "beta_scale": 2.0, "norm_eps": 1e-2, "gate_activation": "sigmoid"}
    arguments = make_core(target.device, (1, 12), (0, 2, 2, 11)) | options
    assert_matches_fp64(target, arguments, LIMIT, 5 * LIMIT)


@on(REFERENCE)
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_a_decay_for_each_key_channel(target, lower_bound):
    arguments = make_core(target.device, (1, 20), (0, 2, 2, 19)) | {"lower_bound": lower_bound}
    arguments |= {"a": torch.randn(1, 20, 2, 16), "dt_bias": torch.randn(32)}
    assert_matches_fp64(target, arguments, LIMIT, 5 * LIMIT)


@on(REFERENCE)
def test_defaults_and_absent_states(target):
    arguments = make_core(target.device, (2, 5), heads=(2, 4))
    required = dict(list(arguments.items())[:9])
    y, *states = gated_delta_core(**required)
    assert states == [None, None]
    assert_within(y, core_in_fp64(**required)[0], LIMIT)
    assert_same_bits(torch.ops.gdn.gated_delta_core(*required.values())[0], y)
    assert_matches_fp64(target, required | {"output_final_state": True}, LIMIT, 5 * LIMIT)


@on(REFERENCE)
def test_a_conv_state_of_full_windows_keeps_its_width_and_dtype(target):
    arguments = make_core(target.device, dtype=torch.bfloat16)
    want = gated_delta_core(**arguments)[0]
    wide = torch.nn.functional.pad(arguments["initial_conv_state"].float(), (1, 0), value=7.0)
    y, conv_state, _ = gated_delta_core(**arguments | {"initial_conv_state": wide})
    assert_same_bits(y, want)
    assert_same_bits(conv_state, arguments["qkv"][:, -4:].mT.float())


@on(TRITON, CUTE)
def test_bf16_at_the_head_sizes_of_released_models(target):
    arguments = make_core(target.device, (1, 300), (0, 1, 1, 131, 290), **MODEL)
    assert_matches_fp64(target, arguments, 1.2e-2, 2e-2)


@on(TRITON, CUTE)
@pytest.mark.parametrize("length", [70, 9000])
def test_a_sequence_has_the_same_bits_alone_and_in_a_batch(target, length):
    run = partial(gated_delta_core, backend=target.backend, batch_invariant=True)
    rows = slice(37, 37 + length)
    batch = make_core(target.device, (1, length + 200), (0, 37, rows.stop, length + 200), **MODEL)
    alone = {name: batch[name][:, rows] for name in ("qkv", "z", "a", "b")}
    alone |= {name: batch[name][1:2] for name in ("initial_conv_state", "initial_state")}
    alone["cu_seqlens"] = batch["cu_seqlens"][1:3] - rows.start
    y, conv_state, state = run(**batch)
    assert_same_bits(run(**batch | alone), (y[:, rows], conv_state[1:2], state[1:2]))
