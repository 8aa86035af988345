"""The layer as an engine uses it, and the inputs that broke other engines' GDN layers."""

import copy
import io

import pytest
import torch

import gdn_ops
from gdn_ops.nn import StatePool
from tests.harness.compare import assert_within
from tests.harness.targets import INTERPRETER, REFERENCE, TRITON, on
from tests.nn.batching import Engine, Load
from tests.nn.support import expected_layer, integers, make_layer, tokens_for

LIMIT = 2e-4  # fp32 layers: the chunked kernels keep about 16 bits in their products


@pytest.mark.parametrize("ring_size", [None, 6])
def test_continuous_batching(ring_size):
    seen = Engine(make_layer(), Load(), LIMIT, ring_size=ring_size).serve(120)
    assert len(seen) == (7 if ring_size else 5) and all(seen.values()), seen
    assert seen["finished"] > 2 * Load.batch


@on(INTERPRETER)
def test_continuous_batching_on_the_kernels(target):
    load = Load(3, tokens=24, block=8, cached=2, longest_prompt=20, longest_reply=3, drafts=2)
    seen = Engine(make_layer(backend=target.backend), load, LIMIT, ring_size=2).serve(7)
    assert all(seen[event] for event in ("prefix hits", "decoded", "drafts accepted", "finished"))


def test_a_new_request_inherits_nothing_from_its_slot_or_its_ring(target):
    layer, slots = make_layer(target.device, backend=target.backend), integers([1], target.device)
    pool, x = layer.new_pool(2, ring_size=4), tokens_for(layer, 1, 2)
    layer.decode(x[:, 0] * torch.nan, pool, slots)
    layer.verify(x * torch.nan, pool, slots)
    first = layer.prefill(x[:, :1], pool, slots, fresh=slots > 0)
    assert not layer.accept(pool, slots, slots).any()
    y = torch.cat([first, layer.decode(x[:, 1:], pool, slots)], 1)
    assert_within(y, expected_layer(layer, x)[0], LIMIT)


@on(REFERENCE)
@pytest.mark.parametrize("accepted", [0, 2, 4])
@pytest.mark.parametrize("resume", ["decode", "fork", "flush", "save"])
def test_every_way_to_resume_after_speculation(target, accepted, resume):
    layer = make_layer(beta_scale=2.0, gate_activation="sigmoid", norm_eps=1e-2)
    pool, slots, x = layer.new_pool(2, ring_size=8), integers([1]), tokens_for(layer, 1, 8)
    layer.prefill(x[:, :3], pool, slots)
    assert_within(layer.verify(x[:, 3:7], pool, slots), expected_layer(layer, x)[0][:, 3:7], LIMIT)
    assert layer.accept(pool, slots, integers([accepted])).tolist() == [accepted]
    if resume == "flush":
        pool = layer.flush(pool, slots)
        assert type(pool) is StatePool
    elif resume == "save":
        file = io.BytesIO()
        torch.save(pool.state_dict(), file)
        layer.decode(x[:, 0], pool, slots)  # loading must forget this
        pool.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    if resume == "fork":
        y = layer.prefill(x[:, 7:], pool, integers([0]), sources=slots)
    else:
        y = layer.decode(x[:, 7:], pool, slots)
    kept = torch.cat([x[:, : 3 + accepted], x[:, 7:]], 1)
    assert_within(y, expected_layer(layer, kept)[0][:, -1:], LIMIT)


def test_a_checkpoint_holds_both_states_of_its_position(target):
    layer, device = make_layer(target.device, backend=target.backend), target.device
    pool, x, slots = layer.new_pool(3), tokens_for(layer, 1, 70), integers([0], device)
    checkpoints = integers([[0, 64, 2], [0, 128, 1]], device)
    for start, end in [(0, 60), (60, 70)]:
        before = integers([start], device)
        layer.prefill(x[:, start:end], pool, slots, start_positions=before, checkpoints=checkpoints)
    _, window, state = expected_layer(layer, x[:, :64])
    assert_within(pool.conv[2:], window, LIMIT)
    assert_within(pool.recurrent[2:], state, LIMIT)
    assert not pool.conv[1].any() and not pool.recurrent[1].any()


@pytest.mark.parametrize("ring_size", [None, 2])
def test_a_bf16_state_decays_with_either_noise(ring_size):
    """Zero input writes nothing, and each step decays the state by 1e-3 of itself, at most."""
    layer, slots = make_layer(), integers([0])
    layer.A_log.data.fill_(-7.0)
    layer.dt_bias.data.zero_()
    means = []
    for rounding in (False, True):
        pool = layer.new_pool(1, state_dtype=torch.bfloat16, ring_size=ring_size)
        pool.recurrent.fill_(1.0)
        for x in torch.zeros(100, 1, layer.hidden_size):
            assert layer.decode(x, pool, slots, stochastic_rounding=rounding).shape == x.shape
        means.append(pool.recurrent.float().mean().item())
    rate = torch.tensor(-7.0).exp() * torch.tensor(2.0).log()
    assert means == [pytest.approx((-100 * rate).exp().item(), abs=5e-3)] * 2


@pytest.mark.parametrize("how", ["plain", "ring", "autocast", "compiled"])
def test_fp16_tokens_decode_from_a_state_beyond_their_range(target, how):
    exact = make_layer(target.device, torch.float16, backend=target.backend).float()
    exact.A_log.data.fill_(-5.0)
    x, slots = tokens_for(exact, 1).half(), integers([0], target.device)
    layer = exact if how == "autocast" else copy.deepcopy(exact).half()
    pools = [each.new_pool(1, ring_size=2 if how == "ring" else None) for each in (layer, exact)]
    pools[1].recurrent[:] = pools[0].recurrent.normal_(std=1e6)
    decode = layer.decode
    if how == "compiled":
        decode = torch.compile(decode, backend="eager", fullgraph=True)
    with torch.autocast(target.device, torch.float16, enabled=how == "autocast"):
        y = decode(x, pools[0], slots)
    assert y.dtype == torch.float16
    assert_within(y, exact.decode(x.float(), pools[1], slots), 4e-3)


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("ring_size", [None, 4])
def test_a_pool_from_inference_mode_is_served_outside_it(target, ring_size):
    layer, slots = make_layer(target.device, backend=target.backend), integers([1], target.device)
    x = tokens_for(layer, 1, 4)
    with torch.inference_mode():
        pool = layer.new_pool(2, ring_size=ring_size)
    outputs = [layer.prefill(x[:, :2], pool, slots - 1), layer.decode(x[:, 2:3], pool, slots - 1)]
    pool.copy(1, sources=0)
    pool.load_state_dict(pool.state_dict())
    outputs += [layer.decode(x[:, 3:], pool, slots)]
    assert_within(torch.cat(outputs, 1), expected_layer(layer, x)[0], LIMIT)
    qkv = torch.ones(1, layer.conv_channels, device=target.device)
    weight = layer.conv1d.weight.detach()[:, 0]
    assert not gdn_ops.causal_conv1d_update(qkv, pool.conv, slots, weight).is_inference()
