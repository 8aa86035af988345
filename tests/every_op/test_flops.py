"""`FlopCounterMode` counts for an op what it counts for the same products in plain PyTorch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import gdn_ops
from tests.every_op.calls import arguments_of, for_cases, op_of
from tests.nn.support import integers, make_layer, tokens_for

DEVICES = ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)]
B, T, H, HV, K, V = 2, 3, 1, 2, 16, 32


def flops(function, *inputs, backward=False, **options):
    leaves = [x.detach().requires_grad_(backward) for x in inputs]
    with FlopCounterMode(display=False) as counter:
        result = function(*leaves, **options)
        if backward:
            (result[0] if isinstance(result, tuple) else result).sum().backward()
    return counter.get_total_flops()


def draw(device, *shapes):
    return [torch.rand(shape, device=device, dtype=torch.bfloat16) for shape in shapes]


def plain_rule(q, k, v, state):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None, :] for x in (q, k))
    rows = []
    for t in range(v.shape[1]):
        state = state + k[:, t].mT @ (v[:, t, :, None] - k[:, t] @ state)
        rows.append(q[:, t] @ state)
    return torch.stack(rows)


def plain_conv(x, weight):
    return F.conv1d(F.pad(x.mT, (weight.shape[1] - 1, 0)), weight[:, None], groups=len(weight))


def plain_attention(q, k, v):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (k, v))
    return (q.transpose(1, 2) @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rule", ["chunk_gated_delta_rule", "recurrent_gated_delta_rule"])
@pytest.mark.parametrize("backward", [False, True])
def test_the_delta_rule(device, rule, backward):
    *qkv, g, state = draw(device, *[(B, T, H, K)] * 2, (B, T, HV, V), (B, T, HV), (B, HV, K, V))
    want = flops(plain_rule, *qkv, state, backward=backward)
    assert flops(getattr(gdn_ops, rule), *qkv, -g, g, backward=backward) == want > 0


@pytest.mark.parametrize("device", DEVICES)
def test_the_conv(device):
    inputs = draw(device, (B, T, 8), (8, 4))
    want = flops(plain_conv, *inputs)
    assert flops(gdn_ops.causal_conv1d, *inputs) == want > 0
    # torch's count for the weight of a grouped conv overlooks the groups.
    assert flops(gdn_ops.causal_conv1d, *inputs, backward=True) == 3 * want


@pytest.mark.parametrize("device", DEVICES)
def test_attention(device):
    inputs = draw(device, (B, T, HV, K), *[(B, 7, H, K)] * 2)
    want = flops(plain_attention, *inputs)
    assert flops(gdn_ops.gqa_attention, *inputs, causal=True) == want > 0
    scores_again = want // 2  # as torch counts for flash attention
    want = flops(plain_attention, *inputs, backward=True) + scores_again
    assert flops(gdn_ops.gqa_attention, *inputs, backward=True) == want


@pytest.mark.parametrize(
    ("rows", "indices"),
    [
        (1, {"cu_seqlens_k": [1, 3, 8]}),
        (2, {"key_starts": [1, 0], "key_lengths": [3, 5]}),
        (4, {"page_table": [[3, 1], [0, 2]], "key_lengths": [2, 5]}),
    ],
)
def test_attention_counts_the_keys_of_each_sequence(rows, indices):
    q, k = draw("cpu", (1, 6, HV, K), (rows, 8, H, K))
    options = {name: integers(x) for name, x in (indices | {"cu_seqlens": [0, 1, 5]}).items()}
    pieces = [(q[:, :queries], *[k[:1, :keys]] * 2) for queries, keys in ((1, 2), (4, 5))]
    want = sum(flops(plain_attention, *piece) for piece in pieces)
    assert flops(gdn_ops.gqa_attention, q, k, k, **options) == want


@pytest.mark.parametrize("backward", [False, True])
def test_the_wy_stages(backward):
    k, v, g, A = draw("cpu", (1, 16, H, K), (1, 16, HV, V), (1, 16, HV), (1, 16, HV, 16))
    want = flops(lambda k: k @ k.mT, k.transpose(1, 2), backward=backward)
    assert flops(gdn_ops.wy_inverse, k, g, -g, chunk_size=16, backward=backward) == want
    both = torch.cat([k.expand(-1, -1, HV, -1), v], -1).transpose(1, 2)
    want = flops(torch.matmul, A.transpose(1, 2), both, backward=backward)
    assert flops(gdn_ops.recompute_w_u, k, v, g, -g, A, backward=backward) == want


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_method_of_the_layer_counts_a_token_once(device):
    layer = make_layer(device)
    x, slots = tokens_for(layer, B, T), integers([1, 0], device)
    linears = [each for each in layer.modules() if isinstance(each, torch.nn.Linear)]
    conv = flops(plain_conv, *draw("cpu", (B, T, layer.conv_channels), (layer.conv_channels, 4)))
    rule = flops(plain_rule, *draw("cpu", *[(B, T, H, K)] * 2, (B, T, HV, V), (B, HV, K, V)))
    want = sum(2 * B * T * each.weight.numel() for each in linears) + conv + rule

    assert flops(layer, x) == want
    assert flops(layer, x, backward=True) == 3 * want + conv  # which the backward runs again
    with torch.inference_mode():
        assert flops(layer, x) == want
    pools = layer.new_pool(2), layer.new_pool(2, ring_size=4)
    for pool, method in itertools.product(pools, ("prefill", "decode")):
        tokens = x if method == "prefill" else x[:, :1]
        got = flops(getattr(layer, method), tokens, pool=pool, slots=slots)
        assert got * T == want * tokens.shape[1]
    assert flops(layer.verify, x, pool=pools[1], slots=slots) == want


@for_cases("cpu", lambda case: case.op == "decode_step")
def test_a_fused_step(case):
    step = arguments_of(case, "cpu")
    (rows, _), (_, *state) = step["qkv"].shape, step["pool"].shape
    q, v, states = draw("cpu", (rows, 1, 1, state[1]), (rows, 1, *state[::2]), (rows, *state))
    conv = flops(plain_conv, step["qkv"][:, None].float(), step["conv_weight"].float())
    assert flops(op_of(case), **step) == conv + flops(plain_rule, q, q, v, states)
