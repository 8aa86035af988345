import copy
import io

import pytest
import torch

from gdn_ops.nn import GatedDeltaNet, StatePool
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import REFERENCE, on
from tests.nn.support import expected_layer, integers, make_layer, tokens_for

# fp32 layers: the chunked kernels keep about 16 bits in their products.
LIMIT = 2e-4


def layer_on(target, **options):
    return make_layer(target.device, backend=target.backend, **options)


def test_forward_and_gradients_of_packed_sequences(target):
    layer, edges = layer_on(target), [0, 2, 2, 69]
    x = tokens_for(layer, 1, 72).requires_grad_()
    y = layer(x, integers(edges, target.device))
    leaves = {"x": x, **dict(layer.named_parameters())}
    exact = {name: leaf.detach().double().requires_grad_() for name, leaf in leaves.items()}
    want, _, _ = expected_layer(layer, exact["x"], edges, exact)
    assert_within(y, want, LIMIT)
    assert not y[0, 69:].any()

    dy = torch.randn_like(y)
    y.backward(dy)
    want.backward(dy.double())
    for name, leaf in leaves.items():
        assert_within(leaf.grad, exact[name].grad, 5 * LIMIT, name=name)


@on(REFERENCE)
@pytest.mark.parametrize(
    "options",
    [{"beta_scale": 2.0}, {"gate_activation": "sigmoid", "norm_eps": 1e-2}, {"conv_width": 2}],
    ids=str,
)
def test_options_take_effect_in_every_method(target, options):
    layer = layer_on(target, **options)
    x, pool, slots = tokens_for(layer, 2, 9), layer.new_pool(2), integers([1, 0])
    want, _, _ = expected_layer(layer, x)
    assert_within(layer(x), want, LIMIT)
    pieces = [layer.prefill(x[:, :8], pool, slots), layer.decode(x[:, 8:], pool, slots)]
    assert_within(torch.cat(pieces, 1), want, LIMIT)


@pytest.mark.parametrize("k_contiguous", [False, True])
def test_prefill_in_pieces_then_decode_equals_one_pass(target, k_contiguous):
    layer = layer_on(target)
    x, pool = tokens_for(layer, 2, 12), layer.new_pool(4, k_contiguous=k_contiguous)
    assert pool.recurrent.stride(2 if k_contiguous else 3) == 1
    slots = integers([3, 1], target.device)
    want, window, state = expected_layer(layer, x)

    for first, second in [(slice(0, 1), slice(0, 7)), (slice(1, 9), slice(7, 9))]:
        packed = torch.cat([x[0, first], x[1, second]])[None]
        edges = integers([0, first.stop - first.start, packed.shape[1]], target.device)
        y = layer.prefill(packed, pool, slots, edges, torch.zeros_like(slots, dtype=torch.bool))
        assert_within(y[0], torch.cat([want[0, first], want[1, second]]), LIMIT)
    for t, shape in zip((9, 10, 11), [(2, -1), (2, 1, -1), (1, 2, -1)], strict=True):
        y = layer.decode(x[:, t].view(shape), pool, slots)
        assert_within(y, want[:, t].view(shape), LIMIT)
        assert not y.requires_grad
    assert_within(pool.conv[slots], window, LIMIT)
    assert_within(pool.recurrent[slots], state, LIMIT)
    assert not pool.conv[::2].any() and not pool.recurrent[::2].any()


def test_fresh_and_padding_sequences_touch_only_their_own_slots(target):
    layer = layer_on(target)
    pool = layer.new_pool(4)
    for tensor in pool.state_dict().values():
        tensor.fill_(torch.nan)
    x, edges = tokens_for(layer, 1, 8), [0, 1, 3, 3, 6, 8]
    slots = integers([2, -1, 0, -4, -7], target.device)
    want, window, state = expected_layer(layer, x, edges)

    y = layer.prefill(x, pool, slots, integers(edges, target.device), (slots == 2) | (slots == 0))
    assert_within(y, want, LIMIT)
    assert_within(pool.conv[2], window[0], LIMIT)
    assert_within(pool.recurrent[2], state[0], LIMIT)
    assert not pool.conv[0].any() and not pool.recurrent[0].any()  # fresh, and still empty

    y = layer.decode(x[0, :5], pool, slots)
    assert y[[0, 2]].isfinite().all() and not y[[1, 3, 4]].any()
    assert pool.conv[1::2].isnan().all() and pool.recurrent[1::2].isnan().all()


def test_nan_stays_in_its_own_packed_sequence(target):
    layer = layer_on(target)
    x = tokens_for(layer, 1, 100)
    x[:, 40:] = torch.nan
    y = layer(x.requires_grad_(), integers([0, 40, 100], target.device))
    assert_within(y[:, :40], expected_layer(layer, x[:, :40])[0], LIMIT)
    assert torch.autograd.grad(y[:, :40].sum(), x)[0][:, :40].isfinite().all()


def test_empty_batches(target):
    layer = layer_on(target)
    pool, nobody = layer.new_pool(0), integers([], target.device)
    assert layer(tokens_for(layer, 2, 0)).shape == (2, 0, 24)
    assert layer.prefill(tokens_for(layer, 0, 5), pool, nobody).shape == (0, 5, 24)
    assert layer.decode(tokens_for(layer, 0), pool, nobody).shape == (0, 24)


@on(REFERENCE)
def test_autocast_with_a_bf16_pool_of_full_windows_inside_larger_buffers(target):
    layer = layer_on(target)
    conv = torch.zeros(3, 2, 4, layer.conv_channels)
    recurrent = torch.zeros(3, 2, 2, 16, 32, dtype=torch.bfloat16)
    pool, slots = StatePool(conv[:, 1].mT, recurrent[:, 1]), integers([2])
    x = tokens_for(layer, 1, 9)
    with torch.autocast("cpu", torch.bfloat16):
        y = [layer.prefill(x[:, :8], pool, slots), layer.decode(x[:, 8:], pool, slots)]
    assert y[0].dtype == y[1].dtype == torch.bfloat16
    assert_within(torch.cat(y, 1), expected_layer(layer, x)[0], 2e-2)
    assert not conv[:, 0].any() and not recurrent[:, 0].any()


def test_parameters_have_the_names_and_shapes_of_qwen3_5():
    layer = GatedDeltaNet(2048, 16, 32, 128, 128, device="meta")
    assert {name: tuple(x.shape) for name, x in layer.state_dict().items()} == {
        "A_log": (32,),
        "dt_bias": (32,),
        "conv1d.weight": (8192, 1, 4),
        "in_proj_qkv.weight": (8192, 2048),
        "in_proj_z.weight": (4096, 2048),
        "in_proj_b.weight": (32, 2048),
        "in_proj_a.weight": (32, 2048),
        "norm.weight": (128,),
        "out_proj.weight": (2048, 4096),
    }


def test_a_layer_made_on_meta_initialises_with_short_and_long_memories():
    layer = GatedDeltaNet(8, 64, 64, 16, 16, device="meta").to_empty(device="cpu")
    for module in layer.modules():
        module.reset_parameters()
    memory = 1 / (layer.A_log.exp() * torch.nn.functional.softplus(layer.dt_bias))
    assert 0.6 < memory.min() < 3 and 100 < memory.max() < 1001
    assert layer(tokens_for(layer, 1, 3)).isfinite().all()


def test_projections_are_called_as_modules():
    layer = make_layer()
    doubled = copy.deepcopy(layer)
    for name, module in doubled.named_children():
        if "proj" in name:
            module.weight.data *= 2
            getattr(layer, name).register_forward_hook(lambda _, inputs, y: 2 * y)
    x, slots = tokens_for(layer, 1, 1), integers([0])
    assert_same_bits(layer(x), doubled(x))
    assert_same_bits(*(m.decode(x, m.new_pool(1), slots) for m in (layer, doubled)))


def test_a_saved_pool_resumes_in_another_layout():
    layer, slots, file = make_layer(), integers([1]), io.BytesIO()
    x, pool = tokens_for(layer, 1, 6), layer.new_pool(2)
    layer.prefill(x[:, :5], pool, slots)
    torch.save(pool.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert {name: (tuple(x.shape), x.dtype) for name, x in saved.items()} == {
        "conv": ((2, 96, 3), torch.float32),
        "recurrent": ((2, 2, 16, 32), torch.float32),
    }
    resumed = layer.new_pool(2, k_contiguous=True)
    resumed.load_state_dict(saved)
    assert resumed.recurrent.stride(2) == 1
    assert_within(layer.decode(x[:, 5:], resumed, slots), expected_layer(layer, x)[0][:, 5:], LIMIT)
