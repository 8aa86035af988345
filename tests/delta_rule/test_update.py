"""The pooled update against the fp64 recurrence, on every backend."""

import functools
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gdn_ops
from tests.delta_rule.recurrent_support import (
    POOL_LAYOUTS,
    STRIDED_LAYOUTS,
    assert_update_is_right,
    make_pool,
    make_update,
)
from tests.harness.compare import assert_same_bits
from tests.harness.targets import CUTE, INTERPRETER, REFERENCE, TRITON, on

everywhere = on(REFERENCE, INTERPRETER, TRITON, CUTE)
both_layouts = pytest.mark.parametrize("layout", ["K", "V"])
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def update_on(target):
    return functools.partial(gdn_ops.gated_delta_rule_update, backend=target.backend)


def probe(target, **options):
    """q = k = e0, v = 1, beta = 0.5, no decay, a zero pool: outputs read 0.5, 0.75, 0.875, ..."""
    arguments = make_update(target.device, **options)
    for name in ("q", "k", "a", "b", "dt_bias", "pool"):
        arguments[name].zero_()
    arguments["q"][..., 0] = arguments["k"][..., 0] = 1
    arguments["v"].fill_(1)
    arguments["A_log"].fill_(-math.inf)
    return arguments | {"scale": 1.0, "l2norm_qk": False}


def per_token(o):
    """The value that each token has in all its heads and channels."""
    rows = o.flatten(0, 1).flatten(1)
    assert (rows == rows[:, :1]).all()
    return rows[:, 0].tolist()


@everywhere
@pytest.mark.parametrize("layout", POOL_LAYOUTS)
@pytest.mark.parametrize("pool_dtype", [FP32, BF16])
@pytest.mark.parametrize("rows", [(3, 1), (1, 3)])
def test_one_token(target, layout, pool_dtype, rows):
    arguments = make_update(target.device, rows, layout=layout, pool_dtype=pool_dtype)
    assert_update_is_right(update_on(target), arguments)


@everywhere
@both_layouts
@pytest.mark.parametrize(
    ("heads", "dims", "dtype", "pool_dtype"),
    [
        ((2, 4), (128, 128), BF16, FP32),
        ((1, 1), (128, 128), BF16, BF16),
        ((1, 3), (96, 192), FP16, FP32),
        ((1, 8), (16, 16), FP32, FP16),
        ((1, 1), (256, 256), FP32, FP32),
        ((1, 1), (240, 80), BF16, BF16),
    ],
    ids=str,
)
def test_head_sizes_and_dtypes(target, layout, heads, dims, dtype, pool_dtype):
    arguments = make_update(
        target.device, (2, 1), (1, 0), heads, dims, 2, layout, dtype, pool_dtype, torch.int64
    )
    assert_update_is_right(update_on(target), arguments)


@everywhere
@both_layouts
@pytest.mark.parametrize(
    "sequences",
    [
        {"rows": (3, 4)},
        {"rows": (1, 5), "indices": (4,)},
        {"rows": (1, 3), "edges": (0, 1, 2, 3)},
        {"rows": (1, 3), "edges": (0, 2, 2, 3)},
        {"rows": (1, 19), "edges": (4, 9, 10, 12)},
        {"rows": (1, 4), "edges": (0, 0, 0, 0)},
    ],
    ids=str,
)
def test_several_tokens(target, layout, sequences):
    arguments = make_update(target.device, dims=(32, 32), layout=layout, **sequences)
    assert_update_is_right(update_on(target), arguments)


@pytest.mark.parametrize("layout", STRIDED_LAYOUTS)
def test_any_other_pool_is_updated_where_it_lies(target, layout):
    assert_update_is_right(update_on(target), make_update(target.device, layout=layout))


@everywhere
@pytest.mark.parametrize(
    "setting",
    [
        {"scale": 0.3},
        {"l2norm_qk": False},
        {"beta_scale": 2.0},
        {"softplus_beta": 0.25},
        {"softplus_threshold": -0.5},
        {"softplus_beta": 3, "softplus_threshold": 1},
    ],
    ids=str,
)
def test_every_setting_takes_effect(target, setting):
    arguments = make_update(target.device)
    arguments["A_log"].fill_(-1.0)
    default = update_on(target)(**arguments | {"pool": arguments["pool"].clone()})
    o = assert_update_is_right(update_on(target), arguments | setting)
    assert not torch.allclose(o, default, rtol=0.02, atol=0)


@everywhere
@pytest.mark.parametrize("rows", [(3, 1), (1, 3), (3, 2)])
@pytest.mark.parametrize("margin", [8, 3], ids=["aligned", "misaligned"])
def test_inputs_may_be_slices_of_one_projection(target, rows, margin):
    arguments = make_update(target.device, rows)
    widths = [margin, 32, 32, 96, 4, 4]
    projection = torch.randn(*rows, sum(widths), dtype=BF16, device=target.device)
    before, q, k, v, gates, after = projection.split(widths, -1)
    before[:], after[:] = math.nan, math.nan
    arguments |= {
        "q": q.unflatten(-1, (1, 32)),
        "k": k.unflatten(-1, (1, 32)),
        "v": v.unflatten(-1, (2, 48)),
        "a": gates[..., 0::2],
        "b": gates[..., 1::2].flatten(0, 1),
    }
    for _ in range(2):  # the second call may reuse the launch of the first
        assert_update_is_right(update_on(target), arguments)


@everywhere
def test_small_tensors_may_be_strided_offset_or_of_any_float_type(target):
    arguments = make_update(target.device, (1, 6), edges=(0, 1, 3, 6))
    arguments |= {"a": arguments["a"].float(), "A_log": arguments["A_log"].bfloat16()}
    arguments |= {"dt_bias": arguments["dt_bias"].float(), "indices": arguments["indices"].long()}
    for name in ("A_log", "indices", "cu_seqlens"):
        arguments[name] = arguments[name].repeat_interleave(2)[1::2]
    arguments["dt_bias"] = arguments["dt_bias"].repeat(2)[1:3]
    arguments["k"] = arguments["k"].repeat_interleave(2, -1)[..., ::2]
    for _ in range(2):
        assert_update_is_right(update_on(target), arguments)


@everywhere
@both_layouts
@pytest.mark.parametrize("rows", [(6, 1), (6, 2)])
def test_padding_rows_give_zeros_and_touch_no_slot(target, layout, rows):
    indices = (0, -1, 3, -(2**31), -5, -2)
    arguments = make_update(target.device, rows, indices, dims=(32, 32), layout=layout)
    padding = [1, 3, 4, 5]
    for name in ("q", "k", "v", "a", "b"):
        arguments[name][padding] = math.nan
    assert (assert_update_is_right(update_on(target), arguments)[padding] == 0).all()


@on(INTERPRETER, TRITON, CUTE)
def test_a_64_bit_index_is_not_truncated(target):
    arguments = make_update(
        target.device, indices=(1 - 2**32, 0, -(2**32)), index_dtype=torch.int64
    )
    assert_update_is_right(update_on(target), arguments)


@everywhere
def test_empty_sequences_may_name_a_live_slot(target):
    arguments = probe(target, rows=(1, 4), indices=(1, 1, 2, 2, 1), edges=(0, 0, 2, 2, 4, 4))
    assert per_token(update_on(target)(**arguments)) == [0.5, 0.75, 0.5, 0.75]
    assert arguments["pool"][:, 0, 0, 0].tolist() == [0, 0.75, 0.75, 0, 0]


@on(INTERPRETER)
@pytest.mark.usefixtures("past_assertions")
def test_boundaries_outside_the_tensor_are_clamped(target):
    arguments = probe(target, rows=(1, 4), edges=(-7, 1, 900, 1000))
    assert per_token(update_on(target)(**arguments)) == [0.5, 0.5, 0.75, 0.875]


@everywhere
def test_boundaries_are_read_at_every_call(target):
    arguments = probe(target, rows=(1, 4), indices=(0, 1), edges=(0, 1, 4))
    assert per_token(update_on(target)(**arguments)) == [0.5, 0.5, 0.75, 0.875]
    arguments["pool"].zero_()
    arguments["cu_seqlens"][1] = 3
    assert per_token(update_on(target)(**arguments)) == [0.5, 0.75, 0.875, 0.5]


@everywhere
def test_nan_stays_in_its_sequence(target):
    arguments = probe(target, rows=(1, 5), edges=(0, 2, 3, 5))
    for name in ("q", "k", "v", "a", "b"):
        arguments[name][:, 2] = math.nan
    o = update_on(target)(**arguments)
    assert per_token(o[:, [0, 1, 3, 4]]) == [0.5, 0.75, 0.5, 0.75]
    assert o[:, 2].isnan().all()


@everywhere
@pytest.mark.parametrize(
    "sizes",
    [
        {"rows": (0, 1), "indices": ()},
        {"rows": (1, 0), "indices": ()},
        {"rows": (3, 0)},
        {"rows": (1, 0), "edges": (0, 0, 0, 0)},
        {"rows": (1, 2), "indices": (), "edges": (0,)},
        {"slots": 0, "indices": (-1, -1, -1)},
    ],
    ids=str,
)
def test_nothing_to_do(target, sizes):
    arguments = make_update(target.device, **sizes)
    before = arguments["pool"].clone()
    assert_same_bits(update_on(target)(**arguments), torch.zeros_like(arguments["v"]))
    assert_same_bits(arguments["pool"], before)


@everywhere
@both_layouts
def test_the_state_is_not_transposed(target, layout):
    arguments = probe(target, dims=(32, 32), layout=layout)
    arguments["pool"][:, :, 0, 1] = 1
    arguments["b"].fill_(-math.inf)
    o = update_on(target)(**arguments)
    assert (o[..., 1] == 1).all() and o.sum() == o[..., 1].numel()


@everywhere
def test_beta_is_not_rounded(target):
    arguments = probe(target)
    arguments["b"].fill_(0.5)
    update_on(target)(**arguments)
    assert arguments["pool"][0, 0, 0, 0].item() == pytest.approx(0.622459, abs=1e-6)


@everywhere
def test_beta_of_two_alternates_exactly(target):
    arguments = probe(target, rows=(1, 20), indices=(0,))
    assert per_token(update_on(target)(**arguments, beta_scale=4.0)) == [2, 0] * 10


@everywhere
@pytest.mark.parametrize(
    ("a", "A_log", "decay"),
    [
        (-24.0, 24.0, math.exp(-1)),  # log(1 + exp(a)) would round to 0
        (96.0, -math.log(96), math.exp(-1)),  # exp(a) would overflow
        (1e4, 0.0, 0.0),
        (math.inf, 0.0, 0.0),
        (-math.inf, 0.0, 1.0),
    ],
)
def test_extreme_gates(target, a, A_log, decay):
    arguments = probe(target)
    for name, value in {"a": a, "A_log": A_log, "b": -math.inf, "pool": 1.0}.items():
        arguments[name].fill_(value)
    update_on(target)(**arguments)
    assert arguments["pool"][0].unique().tolist() == [pytest.approx(decay, rel=1e-5)]


@everywhere
def test_zero_queries_and_keys_stay_finite(target):
    arguments = make_update(target.device)
    arguments["q"][0], arguments["k"][:2] = 0, 0
    assert_update_is_right(update_on(target), arguments)


@everywhere
def test_a_bf16_pool_is_rounded_to_a_neighbour_once_a_call(target):
    def state_after(tokens):
        arguments = probe(target, rows=(1, tokens), indices=(0,), pool_dtype=BF16)
        for name, value in {
            "A_log": math.log(1e-3 / math.log(2)),
            "b": -math.inf,
            "pool": 1,
        }.items():
            arguments[name].fill_(value)
        update_on(target)(**arguments)
        return arguments["pool"][0].unique().tolist()

    assert state_after(1) == [255 / 256, 1.0]
    assert state_after(16) == [251 / 256, 252 / 256]  # exp(-0.016) is 251.94 / 256


@everywhere
@given(
    lengths=st.lists(st.integers(0, 3), min_size=1, max_size=4),
    margins=st.tuples(st.integers(0, 2), st.integers(0, 5)),
    slots=st.permutations(range(-2, 5)),
    heads=st.sampled_from([(1, 1), (2, 6)]),
    layout=st.sampled_from(POOL_LAYOUTS),
    row_padding=st.sampled_from([0, 8, 5]),
)
def test_random_batches(target, lengths, margins, slots, heads, layout, row_padding):
    edges = list(itertools.accumulate(lengths, initial=margins[0]))
    rows = (1, edges[-1] + margins[1] + 1)
    arguments = make_update(
        target.device, rows, slots[: len(lengths)], heads, (48, 16), layout=layout, edges=edges
    )
    for name in ("q", "k", "v", "a", "b"):
        padded = torch.nn.functional.pad(arguments[name], (0, row_padding), value=math.nan)
        arguments[name] = padded[..., : arguments[name].shape[-1]]
    assert_update_is_right(update_on(target), arguments)


@on(TRITON, CUTE)
@both_layouts
@pytest.mark.parametrize("pool_dtype", [FP32, BF16])
@pytest.mark.parametrize("packed", [False, True])
def test_model_size_twice_with_equal_bits(target, layout, pool_dtype, packed):
    sequences = (
        {"rows": (1, 50), "edges": [n * n // 33 for n in range(41)]}
        if packed
        else {"rows": (40, 1)}
    )
    arguments = make_update(
        "cuda", indices=range(40, 0, -1), heads=(16, 32), dims=(128, 128), slots=41,
        layout=layout, pool_dtype=pool_dtype, **sequences,
    )  # fmt: skip
    twin = arguments | {"pool": arguments["pool"].clone()}
    assert_same_bits(
        assert_update_is_right(update_on(target), arguments), update_on(target)(**twin)
    )
    assert_same_bits(arguments["pool"], twin["pool"])


@on(TRITON, CUTE)
def test_slots_beyond_32_bit_offsets(target):
    sizes = {"rows": (1, 1), "indices": (4096,), "heads": (16, 32), "dims": (128, 128)}
    pool = torch.zeros(4097, 32, 128, 128, dtype=BF16, device="cuda")
    o = update_on(target)(**probe(target, slots=1, **sizes) | {"pool": pool})
    assert per_token(o) == [0.5]
    assert (pool[4096, :, 0] == 0.5).all()
    assert pool.flatten(1).amax(1).nonzero().flatten().tolist() == [4096]


@on(TRITON, CUTE)
def test_more_blocks_than_a_second_grid_axis_holds(target):
    arguments = probe(target, rows=(33000, 2), indices=range(33000), dims=(32, 32), slots=1)
    arguments["pool"] = make_pool((33000, 2, 32, 32), device="cuda").zero_()
    assert per_token(update_on(target)(**arguments)) == [0.5, 0.75] * 33000
