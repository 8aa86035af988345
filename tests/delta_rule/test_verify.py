"""The verification of drafts against an fp64 recurrence along each token's path."""

import pytest
import torch

import gdn_ops
from tests.delta_rule.recurrent_support import finished, with_channel_gates
from tests.delta_rule.verify_support import (
    TREE,
    WRONG_DRAFTS,
    assert_verify_is_right,
    make_verify,
)
from tests.harness.compare import assert_same_bits
from tests.harness.targets import CUTE, INTERPRETER, REFERENCE, SLOWLY_EMULATED, TRITON, on

everywhere = on(REFERENCE, INTERPRETER, SLOWLY_EMULATED, TRITON, CUTE)
POOLS = [
    {"layout": "K padded"},
    {"layout": "V"},
    {"layout": "K", "dims": (128, 128), "index_dtype": torch.int64},
    {"layout": "K padded", "pool_dtype": torch.bfloat16},
]


@everywhere
@pytest.mark.parametrize("pool", POOLS, ids=str)
def test_chains_in_the_pool(target, pool):
    assert_verify_is_right(make_verify(target.device, **pool), target.backend)


@everywhere
@pytest.mark.parametrize("pool", POOLS, ids=str)
def test_ragged_trees_in_scratch(target, pool):
    assert_verify_is_right(make_verify(target.device, **TREE, **pool), target.backend)


@everywhere
def test_a_late_root_starts_from_a_source_that_is_overwritten(target):
    arguments = make_verify(target.device, sources=(3, -1, 4), parents=[(-1, -1, 0)] * 3)
    assert_verify_is_right(arguments, target.backend)


@everywhere
def test_more_drafts_than_a_block_stages_at_once(target):
    parents = [[t - 1 if t % 3 else t // 2 for t in range(19)]]
    tree = {"edges": (0, 19), "sources": (1,), "token_slots": [range(19)], "parents": parents}
    arguments = make_verify(target.device, **TREE | tree | {"rows": (1, 19)}, slots=19)
    assert_verify_is_right(arguments, target.backend)


def test_cute_says_why_it_cannot_take_two_pools():
    arguments = make_verify("meta", **TREE | {"scratch": {"layout": "V"}})
    with pytest.raises(ValueError, match="it needs pool and token_pool of one dtype, and contig"):
        gdn_ops.gated_delta_rule_verify(**arguments, backend="cute")


@on(REFERENCE, INTERPRETER, TRITON)
def test_pools_of_any_strides_and_two_dtypes(target):
    scratch = {"scratch": {"layout": "slots last", "dtype": torch.float32}}
    arguments = make_verify(target.device, **TREE | scratch, pool_dtype=torch.float16)
    assert_verify_is_right(arguments, target.backend)


@everywhere
def test_finished_gates_options_and_strided_tables(target):
    arguments = finished(make_verify(target.device, **TREE))
    arguments["token_slots"] = arguments["token_slots"].mT.contiguous().mT
    arguments["parents"] = arguments["parents"].long().repeat(1, 2)[:, :5]
    arguments["k"] *= 0.1
    options = {"scale": 0.5, "l2norm_qk": False, "beta_scale": 2.0}
    assert_verify_is_right(arguments | options, target.backend)


@everywhere
def test_a_nan_stays_in_its_branch_and_out_of_padding(target):
    arguments = make_verify(target.device, parents=[(-1, 0, 0)] * 3)
    arguments["v"][1] = arguments["v"][0, 1] = torch.nan
    o = gdn_ops.gated_delta_rule_verify(**arguments, backend=target.backend)
    assert o.isnan().flatten(2).any(2).nonzero().tolist() == [[0, 1]] and not o[1].any()
    assert arguments["pool"].isnan().flatten(1).any(1).nonzero().tolist() == [[1]]


@everywhere
@pytest.mark.parametrize("rows", [(0, 3), (3, 0)])
def test_nothing_to_verify(target, rows):
    arguments = make_verify(target.device, rows, (0,) * rows[0])
    arguments["token_slots"] = arguments["sources"].new_zeros(rows)
    before = arguments["pool"].clone()
    o = gdn_ops.gated_delta_rule_verify(**arguments, backend=target.backend)
    assert o.shape == arguments["v"].shape
    assert_same_bits(arguments["pool"], before)


@pytest.mark.parametrize("fault", WRONG_DRAFTS)
def test_the_host_names_wrong_indices(fault):
    options, _, message = WRONG_DRAFTS[fault]
    arguments = make_verify("cpu", index_dtype=torch.int64, **options)
    written = arguments.get("token_pool", arguments["pool"])
    before = written.clone()
    with pytest.raises(ValueError, match=message):
        gdn_ops.gated_delta_rule_verify(**arguments)
    assert_same_bits(written, before)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("sources", lambda x: x[1:], ValueError, r"sources must have shape \[N\] = \[3\]"),
        ("sources", lambda x: x.float(), TypeError, "sources must have dtype"),
        ("token_slots", lambda x: x[0], ValueError, r"token_slots must have shape \[N, T\]"),
        ("token_slots", lambda x: x.to("meta"), ValueError, "token_slots must be on the device"),
        ("parents", lambda x: x[:, 1:], ValueError, r"parents must have shape .* = \[3, 5\]"),
        ("parents", lambda x: x.bool(), TypeError, "parents must have dtype"),
        ("pool", lambda x: x.mT, ValueError, "^pool must have shape"),
        ("token_pool", lambda x: x[None], ValueError, "token_pool must have shape"),
        ("token_pool", lambda x: x[:1].expand_as(x), ValueError, "token_pool must not be an exp"),
        ("dt_bias", lambda x: None, ValueError, "both None for finished gates, got None for dt_b"),
    ],
)
def test_bad_argument(name, spoil, error, message):
    arguments = make_verify("cpu", **TREE)
    with pytest.raises(error, match=message):
        gdn_ops.gated_delta_rule_verify(**arguments | {name: spoil(arguments[name])})


@on(SLOWLY_EMULATED)
@pytest.mark.parametrize(
    ("dims", "layout", "pool_dtype"),
    [
        ((16, 16), "K", torch.float16),
        ((80, 32), "V", torch.bfloat16),
        ((96, 16), "K", torch.bfloat16),
        ((176, 16), "V", torch.float32),
        ((256, 16), "K", torch.bfloat16),
    ],
    ids=str,
)
def test_cute_stages_the_operands_of_any_tiling(target, dims, layout, pool_dtype):
    options = {"heads": (1, 1), "dims": dims, "layout": layout, "pool_dtype": pool_dtype}
    arguments = with_channel_gates(make_verify("cpu", **TREE, **options), "softplus")
    assert_verify_is_right(arguments, target.backend)
