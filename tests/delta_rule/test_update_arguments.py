"""Bad arguments to the pooled update are named, and refused before the pool changes."""

import pytest
import torch

import gdn_ops
from tests.delta_rule.recurrent_support import STRIDED_LAYOUTS, make_recurrent, make_update
from tests.harness.compare import assert_same_bits

BAD_ARGUMENTS = [
    ("q", lambda x: x[0], ValueError, r"q must have shape \[B, T, H, K\], got \[1, 1, 32\]"),
    ("q", lambda x: x[..., :24], ValueError, "q must have a head size that is a multiple of 16"),
    ("q", lambda x: x.double(), TypeError, "q must have dtype"),
    ("q", lambda x: None, TypeError, "q must be a tensor, got NoneType"),
    ("k", lambda x: x[:2], ValueError, r"k must have shape .* = \[3, 1, 1, 32\], got \[2, 1"),
    ("k", lambda x: x.half(), TypeError, "k must have the dtype of q"),
    ("v", lambda x: x[:2], ValueError, "v must have shape"),
    ("v", lambda x: x[..., :40], ValueError, "v must have a head size"),
    ("v", lambda x: x[:, :, :0], ValueError, "v must have a positive multiple"),
    ("v", lambda x: x.float(), TypeError, "v must have the dtype of q"),
    ("a", lambda x: x[..., :1], ValueError, r"a must have shape \[B, T, HV\]"),
    ("b", lambda x: x[:2, 0], ValueError, r"b must have shape \[B \* T, HV\]"),
    ("b", lambda x: x.int(), TypeError, "b must have dtype"),
    ("A_log", lambda x: x[:1], ValueError, r"A_log must have shape \[HV\] = \[2\]"),
    ("dt_bias", lambda x: x[None], ValueError, "dt_bias must have shape"),
    ("pool", lambda x: x.flatten(), ValueError, r"pool must have shape \[P, HV, K, V\]"),
    ("pool", lambda x: x.mT, ValueError, r"pool must have shape .* got \[5, 2, 48, 32\]"),
    ("pool", lambda x: x[:1].expand(x.shape), ValueError, "must not be an expanded tensor"),
    ("pool", lambda x: x.double(), TypeError, "pool must have dtype"),
    ("indices", lambda x: x[:2], ValueError, r"indices must have shape \[N\] for q"),
    ("indices", lambda x: x[None], ValueError, r"indices must have shape \[N\], got"),
    ("indices", lambda x: x.float(), TypeError, "indices must have dtype"),
    ("indices", lambda x: [0, 1, 2], TypeError, "indices must be a tensor, got list"),
    ("cu_seqlens", lambda x: [0, 3], TypeError, "cu_seqlens must be a tensor or None"),
    ("scale", lambda x: float("nan"), ValueError, "scale must be finite"),
    ("beta_scale", lambda x: float("inf"), ValueError, "beta_scale must be finite"),
    ("softplus_beta", lambda x: 0.0, ValueError, "softplus_beta must be positive"),
    ("softplus_threshold", lambda x: float("nan"), ValueError, "softplus_threshold must be"),
    ("backend", lambda x: "cuda", ValueError, "backend must be one of"),
]
DEVICES = ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_ARGUMENTS)
def test_bad_argument(device, name, spoil, error, message):
    arguments = make_update(device)
    gdn_ops.gated_delta_rule_update(**arguments)  # a remembered good call must not excuse a bad one
    before = arguments["pool"].clone()
    with pytest.raises(error, match=message):
        gdn_ops.gated_delta_rule_update(**arguments | {name: spoil(arguments.get(name))})
    if device != "meta":
        assert_same_bits(arguments["pool"], before)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"rows": (3, 1), "edges": (0, 1, 2, 3)}, "cu_seqlens needs packed input"),
        ({"rows": (1, 3), "edges": (0, 3)}, r"indices must have shape .* = \[1\], got \[3\]"),
        ({"rows": (1, 6)}, "pass cu_seqlens for packed sequences"),
    ],
)
def test_sequences_and_indices_must_agree(sizes, message):
    with pytest.raises(ValueError, match=message):
        gdn_ops.gated_delta_rule_update(**make_update("cpu", **sizes))


def test_all_tensors_share_a_device():
    arguments = make_update("meta") | {"indices": torch.arange(3)}
    with pytest.raises(ValueError, match="indices must be on the device of q"):
        gdn_ops.gated_delta_rule_update(**arguments)


@pytest.mark.parametrize("name", ["q", "k", "v", "a", "b", "A_log", "dt_bias", "pool"])
def test_gradients_are_refused_with_a_way_out(name):
    arguments = make_update("cpu")
    arguments[name].requires_grad_()
    with pytest.raises(ValueError, match=f"^{name} requires grad.*use chunk_gated_delta_rule"):
        gdn_ops.gated_delta_rule_update(**arguments)
    with torch.no_grad():
        assert not gdn_ops.gated_delta_rule_update(**arguments).requires_grad


@pytest.mark.parametrize("layout", STRIDED_LAYOUTS)
def test_cute_says_why_it_cannot_take_a_pool(layout):
    with pytest.raises(ValueError, match="backend 'cute' cannot run: it needs a pool whose"):
        gdn_ops.gated_delta_rule_update(**make_update("meta", layout=layout), backend="cute")


@pytest.mark.parametrize("backend", ["triton", "cute"])
def test_kernels_refuse_cpu_tensors(backend):
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        gdn_ops.gated_delta_rule_update(**make_update("cpu"), backend=backend)


def test_the_recurrent_op_has_the_schema_and_checks_of_the_chunked_one():
    recurrent, chunk = (
        torch.ops.gdn.recurrent_gated_delta_rule,
        torch.ops.gdn.chunk_gated_delta_rule,
    )
    # Going token by token, it has no use for the flag.
    chunk_schema = str(chunk.default._schema).replace(", bool batch_invariant=False", "")
    assert str(recurrent.default._schema).replace("recurrent", "chunk") == chunk_schema
    arguments = make_recurrent("cpu")
    with pytest.raises(ValueError, match="initial_state must have shape"):
        gdn_ops.recurrent_gated_delta_rule(**arguments | {"initial_state": torch.zeros(1)})
    with pytest.raises(TypeError, match="g must be a tensor"):
        gdn_ops.recurrent_gated_delta_rule(**arguments | {"g": None})
