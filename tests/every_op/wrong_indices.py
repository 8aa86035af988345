"""Calls with one wrong index each, and the start of the assertion that must name it.

`python -m tests.every_op.wrong_indices NAME BACKEND [compiled|packaged]` makes one on a GPU.
"""

import sys
import tempfile
from functools import partial

import torch

import gdn_ops
from tests.conv.cases import trees
from tests.core.step_support import make_step
from tests.delta_rule.prefill_support import as_routing, make_conv, make_delta_rule
from tests.delta_rule.recurrent_support import make_update
from tests.delta_rule.verify_support import WRONG_DRAFTS, make_verify
from tests.harness.packages import QUICK_BUILD

HOPPER = {"heads": (1, 1), "dims": (128, 128)}
OUTSIDE, TWICE = "slots or indices must lie in the pool", "slots or indices must not name one"
EDGES = "cu_seqlens must not decrease or leave"
WRONG_SLOTS = {
    "outside": ([0, 5, 1], OUTSIDE),
    "far outside": ([0, 1, 2**32 + 2], OUTSIDE),
    "twice": ([3, 1, 3], TWICE),
}
WRONG_EDGES = {"decreasing": [0, 3, 2, 6], "beyond": [0, 2, 3, 7], "negative": [-1, 2, 3, 6]}
AT_63 = {"sources": [0, 1, 4], "start_positions": [63, 0, 0]}
WRONG_ROUTING = {
    **{name: ({"indices": x}, message) for name, (x, message) in WRONG_SLOTS.items()},
    **{name: ({"cu_seqlens": x}, EDGES) for name, x in WRONG_EDGES.items()},
    "source outside": ({"sources": [0, 9, 2]}, "sources must lie in the pool"),
    "fork of a live slot": ({"sources": [0, 0, 2]}, "sources must not name a slot that another"),
    "no such sequence": (AT_63 | {"checkpoints": [[3, 64, 3]]}, "checkpoints must name existing"),
    "no such slot": (AT_63 | {"checkpoints": [[0, 64, 5]]}, "checkpoints must name existing"),
    "onto a target": (AT_63 | {"checkpoints": [[0, 64, 1]]}, "checkpoints must not name a slot"),
    "onto a source": (AT_63 | {"checkpoints": [[0, 64, 4]]}, "sources must not name a slot"),
    "onto a checkpoint": (
        AT_63 | {"checkpoints": [[0, 64, 3], [1, 1, 3]]},
        "checkpoints must not name a slot",
    ),
    "negative position": (
        {"start_positions": [0, -1, 0], "checkpoints": [[0, 1, 3]]},
        "start_positions must not be negative",
    ),
}
WRONG_CONV_DRAFTS = {
    "outside": ({"indices": [0, 5, 1]}, OUTSIDE),
    "twice": ({"indices": [3, 1, 3]}, TWICE),
    "decreasing": ({"cu_seqlens": [0, 3, 2, 5]}, EDGES),
    "too many": ({"cu_seqlens": [0, 4, 5, 6]}, "cu_seqlens must not give a sequence more drafts"),
    "source outside": ({"sources": [0, 0, 2**32]}, "sources must lie in the pool"),
    "late offset": ({"offsets": [0, 0, 1]}, "offsets must leave a whole window"),
    "negative offset": ({"offsets": [-1, 0, 0]}, "offsets must leave a whole window"),
    "own parent": ({"parents": [[-1, 0, 2]] * 3}, "parents must name earlier drafts"),
}
WRONG_KEYS = {
    "long": ({"key_lengths": [9]}, "key_lengths must fit"),
    "early": ({"key_starts": [-1]}, "key_starts must lie"),
    "packed": ({"cu_seqlens": [0, 8], "cu_seqlens_k": [5, 4]}, "cu_seqlens_k must not decrease"),
    "overflow": ({"key_lengths": [17], "page_table": [[0, 0]]}, "key_lengths must fit"),
    "no page": ({"key_lengths": [9], "page_table": [[0, -1]]}, "page_table must name pages"),
    "no such page": ({"key_lengths": [1], "page_table": [[1, 0]]}, "page_table must name pages"),
}


def _tokens(device, count, dim=16):
    return torch.zeros(1, count, 1, dim, dtype=torch.bfloat16, device=device)


def _update(indices, device):
    arguments = make_update(device, indices=indices, index_dtype=torch.int64)
    return partial(gdn_ops.gated_delta_rule_update, **arguments)


def _packed_update(edges, device):
    return partial(gdn_ops.gated_delta_rule_update, **make_update(device, (1, 6), edges=edges))


def _verify(options, device):
    arguments = make_verify(device, index_dtype=torch.int64, **options)
    return partial(gdn_ops.gated_delta_rule_verify, **arguments)


def _conv_update(rows, indices, device):
    arguments = make_conv(device, rows, {"indices": indices}, 5, torch.int64)
    return partial(gdn_ops.causal_conv1d_update, **arguments)


def _conv_verify(lists, device):
    arguments = trees(device) | as_routing(
        device, torch.int64, **{"cu_seqlens": [0, 3, 6, 9]} | lists
    )
    arguments["x"] = arguments["x"].flatten(0, 1)[None]
    return partial(gdn_ops.causal_conv1d_verify, **arguments)


def _step(name, indices, device):
    rows, ring = (3, 2) if name == "verify_drafts" else (3,), None if name == "decode_step" else {}
    arguments = make_step(device, rows, indices, ring, torch.int64, **HOPPER)
    if name in ("accept_drafts", "flush_ring"):
        arguments = {x: arguments[x] for x in ("conv_pool", "pool", "ring", "indices")}
    if name == "accept_drafts":
        arguments["accepted"] = torch.zeros_like(arguments["indices"])
    return partial(getattr(gdn_ops, name), **arguments)


def routed_prefill(name, routing, device, rows=(1, 6)):
    routing = {"indices": [0, 1, 2], "cu_seqlens": [0, 2, 4, 6]} | routing
    routing = {key: x for key, x in routing.items() if x is not None}
    make = make_conv if name == "causal_conv1d_prefill" else partial(make_delta_rule, **HOPPER)
    return partial(getattr(gdn_ops, name), **make(device, rows, routing, 5, torch.int64))


def _packed(name, edges, device):
    x = _tokens(device, 6, 128 if name == "chunk_gated_delta_rule" else 16)
    gate = x[..., 0]
    inputs = {
        "causal_conv1d": (x[:, :, 0], x.new_ones(16, 2)),
        "chunk_gate_cumsum": (gate,),
        "wy_inverse": (x, gate, gate),
        "recompute_w_u": (x, x, gate, gate, x),
        "gqa_attention": (x, x, x),
    }.get(name, (x, x, x, gate, gate))
    return partial(getattr(gdn_ops, name), *inputs, **as_routing(device, cu_seqlens=edges))


def _attention(indices, device):
    return partial(
        gdn_ops.gqa_attention, *[_tokens(device, 8)] * 3, **as_routing(device, **indices)
    )


def _cases():
    steps = ("decode_step", "deferred_decode_step", "verify_drafts", "accept_drafts", "flush_ring")
    for fault, (indices, message) in WRONG_SLOTS.items():
        yield f"gated_delta_rule_update: {fault}", partial(_update, indices), message
        yield f"causal_conv1d_update: {fault}", partial(_conv_update, (3,), indices), message
        yield f"causal_conv1d_update: 2 {fault}", partial(_conv_update, (3, 2), indices), message
        for name in steps[:-1] if message == TWICE else steps:
            yield f"{name}: {fault}", partial(_step, name, indices), message
    for fault, edges in WRONG_EDGES.items():
        yield f"gated_delta_rule_update: {fault}", partial(_packed_update, edges), EDGES
        for name in (
            *("chunk_gated_delta_rule", "recurrent_gated_delta_rule", "causal_conv1d"),
            *("chunk_gate_cumsum", "wy_inverse", "recompute_w_u", "gqa_attention"),
        ):
            yield f"{name}: {fault}", partial(_packed, name, edges), EDGES
    for name in ("gated_delta_rule_prefill", "causal_conv1d_prefill"):
        for fault, (routing, message) in WRONG_ROUTING.items():
            yield f"{name}: {fault}", partial(routed_prefill, name, routing), message
        dense = {"indices": [3, 1, 3], "cu_seqlens": None}
        yield f"{name}: dense", partial(routed_prefill, name, dense, rows=(3, 2)), TWICE
    for fault, (lists, message) in WRONG_CONV_DRAFTS.items():
        yield f"causal_conv1d_verify: {fault}", partial(_conv_verify, lists), message
    for fault, (options, message, _) in WRONG_DRAFTS.items():
        yield f"gated_delta_rule_verify: {fault}", partial(_verify, options), message
    for fault, (indices, message) in WRONG_KEYS.items():
        yield f"gqa_attention: {fault}", partial(_attention, indices), message


CASES = {name: (make, message) for name, make, message in _cases()}


def packaged(call, tensors):
    class Call(torch.nn.Module):
        def forward(self, tensors):
            return call(**tensors)

    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(
            torch.export.export(Call(), (tensors,)),
            package_path=f"{folder}/call.pt2",
            inductor_configs=dict(QUICK_BUILD),
        )
        return torch._inductor.aoti_load_package(path)


def main(name, backend, how="eager"):
    call = partial(CASES[name][0]("cuda"), backend=backend)
    if how == "packaged":
        tensors = {name: x for name, x in call.keywords.items() if torch.is_tensor(x)}
        call = partial(packaged(call, tensors), tensors)
    elif how == "compiled":
        call = partial(torch.compile(call.func, fullgraph=True), *call.args, **call.keywords)
    torch.cuda.synchronize()
    print("calling", flush=True)
    call()
    torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
