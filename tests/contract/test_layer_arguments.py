import pytest
import torch

from gdn_ops.nn import GatedDeltaNet, StatePool
from tests.support.layer import integers, make_layer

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
    [("size", -1, ValueError), ("size", 2.0, TypeError), ("state_dtype", torch.int8, ValueError)],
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
