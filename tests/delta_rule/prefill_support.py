"""Inputs for the two pooled prefill ops, and what they must make of them."""

import torch

import gdn_ops
from tests.conv.oracle import ONE_ROUNDING, convolve
from tests.delta_rule import oracle
from tests.delta_rule.recurrent_support import gates, make_update, whole_memory
from tests.harness.compare import assert_same_bits, assert_within

ROUTING = ("indices", "cu_seqlens", "sources", "fresh", "start_positions", "checkpoints")
# Chunks multiply in the inputs' dtype, and fp32 in pairs of bf16.
CHUNKED_ERROR = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3, torch.float32: 2e-4}

# fmt: off
MIXED = {
    "cu_seqlens":      [1, 2, 77, 77, 80, 81, 101, 102],
    "indices":         [0, 1, 2,  3,  4,  -1, 5],
    "sources":         [0, 9, 9,  9,  4,  9,  -1],
    "fresh":           [False, False, False, True, False, False, False],
    "start_positions": [7, 60, 0, 0, 127, 5, 0],
    "checkpoints": [[1, 128, 7], [4, 128, 8], [-1, -1, -1], [1, 64, 6], [1, 192, 10], [0, 7, 10]],
}
# fmt: on


def as_routing(device, index_dtype=torch.int32, **lists):
    dtypes = {name: torch.bool if name == "fresh" else index_dtype for name in lists}
    return {name: torch.tensor(x, dtype=dtypes[name]).to(device) for name, x in lists.items()}


def make_delta_rule(device, rows=(1, 104), routing=MIXED, slots=11, index_dtype=torch.int32, **how):
    arguments = make_update(device, rows, (), slots=slots, **how)
    return arguments | as_routing(device, index_dtype, **routing)


def make_conv(
    device, rows=(1, 104), routing=MIXED, slots=11, index_dtype=torch.int32, channels=40, width=4,
    columns=3, dtype=torch.bfloat16, pool_dtype=torch.bfloat16,
):  # fmt: skip
    return {
        "x": torch.randn(*rows, channels, dtype=dtype, device=device),
        "pool": torch.randn(slots, channels, columns, dtype=pool_dtype, device=device),
        "weight": torch.randn(channels, width, dtype=dtype, device=device),
        "bias": torch.randn(channels, device=device),
        **as_routing(device, index_dtype, **routing),
    }


MAKERS = {"delta-rule": make_delta_rule, "conv": make_conv}


def prefill(arguments, backend="auto"):
    op = gdn_ops.causal_conv1d_prefill if "x" in arguments else gdn_ops.gated_delta_rule_prefill
    return op(**arguments, backend=backend)


def _from_state(arguments, state, span):
    """The output and the last state of these tokens, in fp64."""

    def tokens(name):
        return arguments[name].flatten(0, 1)[None, span]

    if "x" in arguments:
        filter_ = (arguments["weight"], arguments.get("bias"))
        y, window = convolve(
            tokens("x"), *filter_, state, None, arguments.get("activation", "silu")
        )
        return y[0], window[0, :, -state.shape[2] :]
    q, k, v, a, b = map(tokens, "qkvab")
    if arguments.get("l2norm_qk", True):
        q, k = oracle.unit_rows(q), oracle.unit_rows(k)
    options = (arguments.get("beta_scale", 1.0), arguments.get("lower_bound"))
    g, beta = gates(a, b, arguments["A_log"], arguments["dt_bias"], *options)
    o, last = oracle.delta_rule(q, k, v, g, beta, arguments.get("scale"), state)
    return o[0], last[0]


def expected_prefill(arguments):
    """The output, and the new state of each slot that changes. Every state is run from scratch."""
    pool, like = arguments["pool"], arguments.get("x", arguments.get("v"))
    given = {name: x.tolist() for name in ROUTING if (x := arguments.get(name)) is not None}
    indices = given["indices"]
    edges = given.get("cu_seqlens", [n * like.shape[1] for n in range(len(like) + 1)])
    output, states = torch.zeros_like(like.flatten(0, 1), dtype=torch.float64), {}
    for n, (start, end) in enumerate(zip(edges, edges[1:], strict=False)):
        source = given.get("sources", indices)[n]
        continues = 0 <= source < len(pool) and not given.get("fresh", {n: False})[n]
        state = pool[source][None] if continues else pool.new_zeros(1, *pool.shape[1:])
        output[start:end], last = _from_state(arguments, state, slice(start, end))
        if start < end or not continues or source != indices[n]:
            states[indices[n]] = last
        for owner, position, slot in given.get("checkpoints", []):
            stop = start + position - given.get("start_positions", {n: 0})[n]
            if owner == n and start < stop <= end:
                states[slot] = _from_state(arguments, state, slice(start, stop))[1]
    return output, {slot: x.clone() for slot, x in states.items() if 0 <= slot < len(pool)}


def assert_prefill_is_right(arguments, backend):
    """Judge each sequence's output, each written slot, and all memory around them."""
    pool, is_conv = arguments["pool"], "x" in arguments
    want, want_states = expected_prefill(arguments)
    want_memory = whole_memory(pool).clone()
    want_pool = want_memory.as_strided(pool.shape, pool.stride(), pool.storage_offset())

    got = prefill(arguments, backend)

    limit = (ONE_ROUNDING if is_conv else CHUNKED_ERROR)[got.dtype]
    edges = arguments["cu_seqlens"].tolist() if "cu_seqlens" in arguments else []
    pieces = (x.tensor_split(edges) for x in (got.flatten(0, 1), want))
    for n, (piece, wanted) in enumerate(zip(*pieces, strict=True)):
        assert_within(piece, wanted, limit, per=None if is_conv else 1, name=f"piece {n}")
    for slot, state in want_states.items():
        if is_conv:
            assert_same_bits(pool[slot], state.to(pool.dtype))
        else:
            rounded = limit + ONE_ROUNDING[pool.dtype]
            assert_within(pool[slot], state, rounded, per=0, name=f"slot {slot}")
        want_pool[slot] = pool[slot]
    assert_same_bits(whole_memory(pool), want_memory)
    return got
