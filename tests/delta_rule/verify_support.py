"""Inputs for the verification of drafts, and what it must make of them."""

import torch

import gdn_ops
from tests.delta_rule import oracle
from tests.delta_rule.recurrent_support import ROUNDING, gates, make_pool, make_update, whole_memory
from tests.harness.compare import assert_same_bits, assert_within

# As in vLLM, a sequence starts from one of its own slots. Padding may name any.
CHAINS = ((3, 1, 7), (1, 1, 9), (4, -1, 0))
# As in SGLang, the states go to scratch. A root may come late, and a leaf needs no slot.
TREE = {
    "rows": (1, 10),
    "edges": (1, 6, 6, 9),
    "sources": (2, 0, 2),
    "token_slots": ((0, 1, 2, -1, 4), (0, 0, 0, 0, 0), (7, 6, 5, 0, 99)),
    "parents": ((0, 0, 0, 1, 2), (9, 9, 9, 9, 9), (-1, -1, 0, 9, 9)),
    "scratch": {},
}


def _with_row(table, n, row):
    return (*table[:n], row, *table[n + 1 :])


def _slots(n, row):
    return {"token_slots": _with_row(CHAINS, n, row)}


def _parents(row):
    return TREE | {"parents": _with_row(TREE["parents"], 0, row)}


# The options of `make_verify`, and how the device's assertion and the host's error start.
# fmt: off
WRONG_DRAFTS = {
    "outside": (_slots(2, (4, 8, 0)), "token_slots must lie", r"token_slots\[2, 1\] must be one"),
    "far outside": ({"token_slots": ((0, 1, -1), (9, 9, 9), (2**32 + 2, -1, -1))},
        "token_slots must lie", r"token_slots\[2, 0\] must be one"),
    "twice": (_slots(2, (4, 3, 0)), "token_slots must not name", "token_slots.* both write slot 3"),
    "twice in a row": (_slots(2, (4, 0, 0)), "token_slots must not name", "token_slots.* differ"),
    "source outside": (TREE | {"sources": (2, 0, 5), "slots": 5}, "sources must lie",
        r"sources\[2\] must be one of the pool's 5"),
    "source written": ({"sources": (1, -1, 7)}, "sources must not name", r"sources\[2\] reads"),
    "decreasing": (TREE | {"edges": (1, 6, 5, 8), "sources": (2, 0, -1)}, "cu_seqlens must not",
        "cu_seqlens must not decrease"),
    "too long": (TREE | {"edges": (0, 6, 6, 9)}, "token_slots must have a column",
        "token_slots must have a column for each of the 6 tokens of sequence 0, got 5"),
    "later parent": (_parents((0, 0, 2, 1, 2)), "parents must name", r"parents\[0, 2\] must be"),
    "unstored parent": (_parents((0, 0, 0, 1, 3)), "parents must name", r"parents\[0, 4\] must"),
}
# fmt: on


def make_verify(
    device, rows=(3, 3), sources=(1, -1, 5), token_slots=CHAINS, parents=None, scratch=None,
    slots=8, **options,
):  # fmt: skip
    """`scratch` asks for a token pool, and gives `make_pool` what differs from the pool."""
    arguments = make_update(device, rows, sources, slots=slots, **{"layout": "K"} | options)
    arguments["sources"] = indices = arguments.pop("indices")
    for name, table in (("token_slots", token_slots), ("parents", parents)):
        if table is not None:
            arguments[name] = torch.tensor(table, dtype=indices.dtype).to(device)
    if scratch is not None:
        pool = arguments["pool"]
        how = {"layout": options.get("layout", "K"), "dtype": pool.dtype} | scratch
        arguments["token_pool"] = make_pool((max(8, slots), *pool.shape[1:]), device=device, **how)
    return arguments


def as_op_arguments(arguments):
    """The op always takes the pool that it writes as `token_pool`."""
    if "token_pool" in arguments:
        return arguments
    return {"token_pool" if name == "pool" else name: x for name, x in arguments.items()}


def expected_verify(
    q, k, v, a, b, A_log, dt_bias, pool, sources, token_slots, cu_seqlens=None, parents=None,
    token_pool=None, scale=None, l2norm_qk=True, beta_scale=1.0, lower_bound=None,
):  # fmt: skip
    """The output, and each written slot's state. Every token's path is run from the source."""
    shape = v.shape
    edges = (
        range(0, v.shape[:2].numel() + 1, shape[1]) if cu_seqlens is None else cu_seqlens.tolist()
    )
    if l2norm_qk:
        q, k = oracle.unit_rows(q), oracle.unit_rows(k)
    g, beta = gates(a, b, A_log, dt_bias, beta_scale, lower_bound)
    inputs = [x.cpu().flatten(0, 1) for x in (q, k, v, g, beta)]
    o, states = torch.zeros_like(inputs[2], dtype=torch.float64), {}
    for n, source in enumerate(sources.tolist()):
        paths = {-1: []}
        for t in range(edges[n + 1] - edges[n] if source >= 0 else 0):
            parent = t - 1 if parents is None or t == 0 else max(int(parents[n, t]), -1)
            paths[t] = [*paths[parent], edges[n] + t]
            path = (x[None, paths[t]] for x in inputs)
            rows, (state,) = oracle.delta_rule(*path, scale, pool[source][None].cpu())
            o[edges[n] + t], states[int(token_slots[n, t])] = rows[0, -1], state
    return o.view(shape), {slot: state for slot, state in states.items() if slot >= 0}


def assert_verify_is_right(arguments, backend):
    """Judge the output, each written slot, and all memory around them in both pools."""
    pools = [arguments[name] for name in ("pool", "token_pool") if name in arguments]
    want_o, want_states = expected_verify(**arguments)
    written, want_memory = pools[-1], [whole_memory(pool).clone() for pool in pools]
    want = want_memory[-1].as_strided(written.shape, written.stride(), written.storage_offset())

    o = gdn_ops.gated_delta_rule_verify(**arguments, backend=backend)

    # A branch starts from its parent's state as it was stored.
    inherited = ROUNDING[written.dtype] if "parents" in arguments else 0
    limit = ROUNDING[o.dtype] + inherited
    assert_within(o.flatten(0, 2), want_o.flatten(0, 2), limit, per=0, name="o")
    for slot, state in want_states.items():
        limit = ROUNDING[written.dtype] + inherited
        assert_within(written[slot], state, limit, per=0, name=f"slot {slot}")
        want[slot] = written[slot]
    assert_same_bits([whole_memory(pool) for pool in pools], want_memory)
    return o
