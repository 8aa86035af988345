"""The ops on DTensors against the same ops on whole tensors."""

import contextlib
import functools
import re

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves

import gdn_ops
from gdn_ops.distributed.rules import RULES
from tests.core.step_support import make_round, run_round
from tests.distributed.ranks import grid, line, on_ranks
from tests.distributed.support import Traffic, whole
from tests.harness.compare import assert_same_bits, assert_within

# The tests spell each tensor's dimensions: batch, tokens, key heads, value heads, sequences, slots.
SIZES = {"B": 4, "T": 5, "H": 4, "G": 8, "N": 4, "P": 6, "K": 16, "V": 32, "W": 3, "C": 16}
SIZES["D"] = SIZES["W"] - 1
AXES = {"batch": "BN", "heads": "HG", "tokens": "T", None: ""}
DELTA_RULE = {"q": "BTHK", "k": "BTHK", "v": "BTGV", "g": "BTG", "beta": "BTG"}
GATES = {"A_log": "G", "dt_bias": "G"}
STATEFUL = DELTA_RULE | GATES | {"initial_state": "NGKV"}
CONV = {"x": "BTG", "weight": "GW", "bias": "G", "initial_state": "NGW"}
KEYED = {"k": "BTHK", "beta": "BTG", "g_cumsum": "BTG"}
FUSED_NORM = dict.fromkeys(("x", "x1", "residual"), "BTGV") | {"rowscale": "BTG"}
FUSED_NORM |= dict.fromkeys(("weight", "bias", "weight1", "bias1"), "V")
POOLED = {"q": "BTHK", "k": "BTHK", "v": "BTGV", "a": "BTG", "b": "BTG", "pool": "PGKV"} | GATES
POOLED_CONV = {"x": "BTG", "pool": "PGW", "weight": "GW", "bias": "G"}
ATTENTION = {"q": "BTGK", "k": "BTHK", "v": "BTHK", "gate": "BTGK"}
STEPS = {"decode_step", "deferred_decode_step", "verify_drafts", "accept_drafts", "flush_ring"}
FINAL = {"output_final_state": True}
SLOTS = {"indices": torch.tensor([5, -1, 0, 2])}
DRAFTS = {"sources": SLOTS["indices"], "token_slots": SLOTS["indices"][:, None].repeat(1, 5)}
DRAFTS["token_slots"][~torch.eye(4, 5, dtype=torch.bool)] = -1

CALLS = {
    "chunk_gated_delta_rule": (STATEFUL, FINAL),
    "chunk_gated_delta_rule/stateless": (DELTA_RULE, {}),
    "recurrent_gated_delta_rule": (STATEFUL, FINAL),
    "causal_conv1d": (CONV, FINAL),
    "causal_conv1d/stateless": ({"x": "BTG", "weight": "GW"}, {}),
    "chunk_gate_cumsum": ({"g": "BTG"}, {}),
    "wy_inverse": (KEYED, {"chunk_size": 16}),
    "recompute_w_u": (KEYED | {"v": "BTGV", "A": "BTGC"}, {}),
    "gqa_attention": (ATTENTION, {"causal": True}),
    "l2norm": ({"x": "BTHK"}, {}),
    "gated_rms_norm": ({"x": "BTGV", "gate": "BTGV", "weight": "V"}, {}),
    "rms_norm": ({"x": "BTGV"}, {}),
    "layer_norm": (FUSED_NORM, {}),
}
POOL_CALLS = {
    "gated_delta_rule_update": (POOLED, SLOTS),
    "gated_delta_rule_prefill": (POOLED, SLOTS),
    "gated_delta_rule_verify": (POOLED, DRAFTS),
    "gated_delta_rule_update_into": (POOLED | {"out": "BTGV"}, SLOTS),
    "gated_delta_rule_prefill_into": (POOLED | {"out": "BTGV"}, SLOTS),
    "gated_delta_rule_verify_into": (POOLED | {"out": "BTGV", "token_pool": "PGKV"}, DRAFTS),
    "causal_conv1d_update": (POOLED_CONV, SLOTS),
    "causal_conv1d_prefill": (POOLED_CONV, SLOTS),
    "causal_conv1d_verify": (
        POOLED_CONV | {"pool": "PTGD", "source_pool": "PGD"},
        SLOTS | {"sources": torch.tensor([0, 1, 1, 4])},
    ),
}


def tensors_in(result):
    return [leaf for leaf in tree_leaves(result) if leaf is not None]


def placement(letters, axis):
    dims = [dim for dim, letter in enumerate(letters) if letter in AXES[axis]]
    return Shard(dims[0]) if dims else Replicate()


def assert_same_sharded(name, mesh, axes, sizes=None, moves=False, wrap=None, call=None, **more):
    """Unless something `moves`, the op and its backward must run with no collective."""
    tensors, options = call or (CALLS | POOL_CALLS)[name]
    function = getattr(gdn_ops, name.split("/")[0].removesuffix("_into"))
    sizes = SIZES | (sizes or {})
    plain, sharded, trains = options | more, {}, "pool" not in tensors
    for key, letters in tensors.items():
        x = 0.3 * torch.randn([sizes[letter] for letter in letters])
        plain[key] = {"g": -x.abs(), "beta": x.abs()}.get(key, x).requires_grad_(trains)
    for key, x in plain.items():
        if isinstance(x, torch.Tensor):
            placements = [placement(tensors.get(key, ""), axis) for axis in axes]
            x = distribute_tensor(x.detach().clone(), mesh, placements, src_data_rank=None)
            x.requires_grad_(plain[key].requires_grad)
        sharded[key] = x

    traffic = Traffic()
    if wrap:  # a dispatch mode would keep torch.compile from compiling
        want, got = (tensors_in(wrap(function)(**arguments)) for arguments in (plain, sharded))
    else:
        want = tensors_in(function(**plain))
        with traffic:
            got = tensors_in(function(**sharded))
    if trains:
        outputs, results = ([x for x in side if x.requires_grad] for side in (want, got))
        seeds = [torch.randn_like(x) for x in outputs]
        spread = [
            distribute_tensor(seed, mesh, x.placements, src_data_rank=None)
            for seed, x in zip(seeds, results, strict=True)
        ]
        want += torch.autograd.grad(outputs, [plain[key] for key in tensors], seeds)
        with contextlib.nullcontext() if wrap else traffic:
            got += torch.autograd.grad(results, [sharded[key] for key in tensors], spread)
    else:
        pool = "token_pool" if "token_pool" in tensors else "pool"
        want, got = [*want, plain[pool]], [*got, sharded[pool]]
    assert moves or not traffic.sent, (name, traffic.sent)
    for n, (result, expected) in enumerate(zip(got, want, strict=True)):
        assert_within(whole(result), expected, 1e-5, name=f"{name} by {axes}, result {n}")


def test_every_op_has_a_rule_and_every_rule_is_tested():
    tested = {name.split("/")[0] for name in CALLS | POOL_CALLS} | STEPS
    assert {name for name in RULES if not name.startswith("_")} == tested
    public = re.findall(r"gdn::([a-z]\w*)", " ".join(torch._C._dispatch_get_all_op_names()))
    assert set(public) == tested | {"gated_delta_core"}  # which is made of three others


@pytest.mark.parametrize("name", CALLS)
@on_ranks
def test_by_batch_and_by_head_nothing_moves(name):
    assert_same_sharded(name, grid(), ["batch", "heads"])


@pytest.mark.parametrize("name", CALLS)
@on_ranks
def test_on_one_dimension(name):
    for size, axis in [(2, "batch"), (4, "batch"), (2, "heads"), (4, "heads"), (4, None)]:
        assert_same_sharded(name, line(size), [axis])
    assert_same_sharded(name, grid(), ["heads", "heads"])
    assert_same_sharded(name, line(2), ["tokens"], moves="norm" not in name)


@pytest.mark.parametrize("name", POOL_CALLS)
@on_ranks
def test_a_pool_is_updated_in_place_by_head(name):
    assert_same_sharded(name, line(4), ["heads"])
    refusal = pytest.raises(Exception, match="out and .* along dimension 2 and 1 in whole groups")
    with refusal if name.endswith("_into") else contextlib.nullcontext():
        assert_same_sharded(name, line(2), ["batch"], moves=True)  # the pool is replicated


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "causal_conv1d"])
@on_ranks
def test_cuts_that_would_be_wrong_are_redistributed(name):
    check = functools.partial(assert_same_sharded, name)
    packed = {"sizes": {"B": 1}, "cu_seqlens": torch.tensor([0, 2, 2, 3, 5])}
    check(line(4), ["heads"], **packed)
    check(line(4), ["batch"], moves=True, **packed)
    check(line(2), ["tokens"], moves=True)
    check(line(2), ["heads"], {"H": 3, "G": 6}, moves=True)
    check(line(2), ["heads"], {"H": 3, "G": 3})
    check(line(4), ["heads"], {"H": 5, "G": 5}, moves=True)  # the last rank would have none
    check(line(2), ["batch"], {"B": 3, "N": 3})


@on_ranks
def test_attention_on_packed_cached_and_paged_keys():
    check = functools.partial(assert_same_sharded, "gqa_attention")
    check(line(2), ["heads"], {"B": 1}, cu_seqlens=torch.tensor([0, 2, 2, 5]))
    check(line(4), ["heads"], {"H": 2}, moves=True)  # fewer KV heads than ranks
    lengths = torch.tensor([5, 1, 3, 4])
    check(grid(), ["batch", "heads"], causal=False, key_lengths=lengths, key_starts=lengths // 2)
    paged = (ATTENTION | {"k": "PTHK", "v": "PTHK"}, {"key_lengths": 2 * lengths})
    check(grid(), ["batch", "heads"], call=paged, page_table=torch.arange(8).view(4, 2) % 6)


@on_ranks
def test_the_steps_take_replicated_pools_only():
    def spread(x, placement):
        return distribute_tensor(x.clone(), line(2), [placement], src_data_rank=None)

    plain = make_round("cpu", batch=2, slots=4)
    sharded = {name: spread(x, Replicate()) for name, x in plain.items()}
    sharded["qkv"] = spread(plain["qkv"], Shard(0))
    pools = ("conv_pool", "pool", "ring")
    got, want = ([*run_round(**x), *(x[name] for name in pools)] for x in (sharded, plain))
    for result, expected in zip(got, want, strict=True):
        assert_same_bits(whole(result), expected)
    with pytest.raises(Exception, match="pool must be replicated.*verify_drafts cannot be sharded"):
        run_round(**sharded | {"pool": spread(plain["pool"], Shard(1))})


@on_ranks
def test_the_core_by_batch():
    tensors = {"qkv": "BTQ", "z": "BTZ", "a": "BTG", "b": "BTG", "conv_weight": "QW"}
    call = (tensors | GATES | {"norm_weight": "V"}, {"num_key_heads": 4})
    sizes = {"Q": 2 * 4 * 16 + 8 * 32, "Z": 8 * 32}
    assert_same_sharded("gated_delta_core", line(4), ["batch"], sizes, call=call)

    def only_states(core):  # the norm's arguments need some gradient too
        return lambda **x: (*core(**x, output_final_state=True)[1:], -x["z"], -x["norm_weight"])

    assert_same_sharded("gated_delta_core", line(4), ["batch"], sizes, call=call, wrap=only_states)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "recompute_w_u", "causal_conv1d"])
@pytest.mark.parametrize("used", [0, 1])
@on_ranks
def test_an_unused_result_needs_no_gradient(name, used):
    def one_result(function):
        return lambda **arguments: function(**arguments)[used]

    assert_same_sharded(name, line(2), ["heads"], wrap=one_result)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "causal_conv1d", "gated_rms_norm"])
@on_ranks
def test_compiled(name):
    wrap = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    assert_same_sharded(name, grid(), ["batch", "heads"], wrap=wrap)


@on_ranks
def test_what_cannot_be_right_is_refused():
    def spread(*shape, dim=None):
        placements = [Replicate() if dim is None else Shard(dim)]
        return distribute_tensor(torch.ones(shape), line(2), placements, src_data_rank=None)

    pool, indices = spread(2, 8, 3, dim=0), spread(1).long()
    with pytest.raises(Exception, match="pool must be replicated, or sharded along dimension 1"):
        gdn_ops.causal_conv1d_update(spread(1, 8) + 1, pool, indices, spread(8, 4))
    assert pool.to_local().eq(1).all()
    with pytest.raises(Exception, match="dropout_p must be 0 for DTensors, got 0.5"):
        gdn_ops.rms_norm(spread(2, 8, dim=0), dropout_p=0.5)
    with pytest.raises(Exception, match="weight must have shape"):
        gdn_ops.causal_conv1d(spread(2, 3, 8, dim=0), spread(7, 4))
