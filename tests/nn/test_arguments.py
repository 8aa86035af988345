import pytest
import torch

import gdn_ops
from gdn_ops.nn import GatedDeltaNet, RingPool, StatePool
from tests.nn.support import integers, make_layer

SIZES = {"hidden_size": 24, "num_key_heads": 2, "num_value_heads": 4}


@pytest.mark.parametrize(
    "name, value, error",
    [
        ("hidden_size", 0, ValueError),
        ("hidden_size", 24.0, TypeError),
        ("num_value_heads", 3, ValueError),
        ("key_head_dim", 24, ValueError),
        ("value_head_dim", 272, ValueError),
        ("conv_width", 5, ValueError),
        ("gate_activation", "gelu", ValueError),
        ("norm_eps", -1.0, ValueError),
        ("beta_scale", 2.5, ValueError),
        ("backend", "cuda", ValueError),
        ("batch_invariant", 1, TypeError),
    ],
)
def test_bad_configuration(name, value, error):
    with pytest.raises(error, match=rf"^{name} .*got"):
        GatedDeltaNet(**SIZES | {name: value})


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


# A valid call has 2 sequences of 1 token, and a pool of 3 slots.
SHARED_FAULTS = [
    ("x", None, TypeError),
    ("x", zeros(2, 1, 25), ValueError),
    ("x", zeros(2, 1, 1, 24), ValueError),
    ("x", zeros(2, 1, 24, dtype=torch.float64), TypeError),
    ("x", zeros(2, 1, 24, device="meta"), ValueError),
    ("slots", [0, 1], TypeError),
    ("slots", zeros(2), TypeError),
    ("slots", integers([[0, 1]]), ValueError),
    ("slots", integers([0, 1], "meta"), ValueError),
    ("pool", zeros(3, 2, 16, 32), TypeError),
    ("pool.conv", None, TypeError),
    ("pool.conv", zeros(3, 96, 2), ValueError),
    ("pool.conv", zeros(4, 96, 3), ValueError),
    ("pool.recurrent", zeros(3, 2, 32, 16), ValueError),
    ("pool.recurrent", zeros(3, 2, 16, 32, dtype=torch.float64), TypeError),
    ("pool.recurrent", zeros(3, 2, 16, 32, device="meta"), ValueError),
    ("pool.recurrent", zeros(2, 16, 32).expand(3, -1, -1, -1), ValueError),
]
FAULTS = [
    *((method, *fault) for method in ("prefill", "decode") for fault in SHARED_FAULTS),
    ("decode", "x", zeros(2, 2, 24), ValueError),
    ("decode", "x", zeros(3, 24), ValueError),
    ("prefill", "slots", integers([0]), ValueError),
    ("prefill", "cu_seqlens", integers([0, 1, 2]), ValueError),
    ("prefill", "cu_seqlens", [0, 1, 2], TypeError),
    ("prefill", "fresh", True, TypeError),
    ("prefill", "fresh", zeros(2), TypeError),
    ("prefill", "fresh", zeros(3, dtype=torch.bool), ValueError),
    ("prefill", "sources", [0, 1], TypeError),
    ("prefill", "sources", integers([0]), ValueError),
    ("prefill", "checkpoints", integers([[0, 64]]), ValueError),
    ("decode", "stochastic_rounding", 1, TypeError),
]


@pytest.mark.parametrize("method, name, value, error", FAULTS)
def test_bad_input_is_named_before_any_state_is_written(method, name, value, error):
    layer = make_layer()
    states = layer.new_pool(3).state_dict()
    arguments = {"x": torch.randn(2, 1, 24), "pool": StatePool(**states), "slots": integers([0, 1])}
    if name.startswith("pool."):
        arguments["pool"] = StatePool(**states | {name.removeprefix("pool."): value})
    else:
        arguments[name] = value
    with pytest.raises(error, match=rf"^{name} .*got"):
        getattr(layer, method)(**arguments)
    assert not any(state.any() for state in states.values())


@pytest.mark.parametrize(
    "method, name, value, error",
    [
        *((method, "pool", "plain", TypeError) for method in ("verify", "accept", "flush")),
        *((method, "slots", zeros(2), TypeError) for method in ("verify", "accept", "flush")),
        ("verify", "slots", None, TypeError),
        ("verify", "x", zeros(2, 24), ValueError),
        ("verify", "x", zeros(3, 2, 24), ValueError),
        ("verify", "x", zeros(2, 5, 24), ValueError),
        ("accept", "accepted", 1, TypeError),
        ("accept", "accepted", integers([1]), ValueError),
        ("prefill", "ring", zeros(3, 4, 8), ValueError),
    ],
)
def test_bad_input_with_a_ring(method, name, value, error):
    layer = make_layer()
    pool = layer.new_pool(3, ring_size=4)
    arguments = {"pool": pool, "slots": integers([0, 1])}
    arguments |= {"accept": {"accepted": integers([0, 0])}, "flush": {}}.get(
        method, {"x": torch.randn(2, 1, 24)}
    )
    others = {
        "pool": {"pool": StatePool(pool.conv, pool.recurrent)},
        "ring": {"pool": RingPool(pool.conv, pool.recurrent, value)},
    }
    with pytest.raises(error, match=rf"^{name} .*got"):
        getattr(layer, method)(**arguments | others.get(name, {name: value}))
    assert not any(tensor.any() for tensor in vars(pool).values())


@pytest.mark.parametrize("ring_size", [None, 2])
@pytest.mark.parametrize("method", ["prefill", "decode"])
def test_the_debug_switch_names_the_layers_own_arguments(method, ring_size):
    layer = make_layer()
    x, pool = torch.randn(2, 1, 24), layer.new_pool(3, ring_size=ring_size)
    with gdn_ops.debug_indices(), pytest.raises(ValueError, match=r"slots\[0\] and slots\[1\]"):
        getattr(layer, method)(x, pool, integers([1, 1]))
    assert not pool.conv.any()


@pytest.mark.parametrize("method", ["prefill", "decode"])
def test_pool_methods_refuse_input_that_needs_gradients(method):
    layer = make_layer()
    arguments = (torch.randn(1, 1, 24, requires_grad=True), layer.new_pool(1), integers([0]))
    with pytest.raises(ValueError, match="x requires grad.*use GatedDeltaNet.forward"):
        getattr(layer, method)(*arguments)
    with torch.no_grad():
        assert getattr(layer, method)(*arguments).any()


def test_a_forced_backend_that_cannot_run_says_why():
    layer = make_layer()
    layer.backend = "triton"
    assert layer.norm.backend == "triton"
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        layer(torch.randn(1, 2, 24))


@pytest.mark.parametrize(
    "name, value, error",
    [
        ("size", -1, ValueError),
        ("size", 2.0, TypeError),
        ("state_dtype", torch.int8, ValueError),
        ("ring_size", 0, ValueError),
        ("ring_size", 2.0, TypeError),
    ],
)
def test_bad_pool_configuration(name, value, error):
    with pytest.raises(error, match=rf"^{name} .*got"):
        make_layer().new_pool(**{"size": 2, name: value})


@pytest.mark.parametrize("change", [{"extra": zeros(1)}, {"recurrent": zeros(1, 2, 16, 32)}])
def test_a_state_dict_that_does_not_fit_loads_nothing(change):
    pool = make_layer().new_pool(3)
    with pytest.raises(ValueError, match="^state_dict"):
        pool.load_state_dict({name: x + 1 for name, x in pool.state_dict().items()} | change)
    assert not pool.conv.any()
