import functools

import torch

from gdn_ops.delta_rule.arguments import DIFFERENTIABLE
from tests.delta_rule.chunk_support import draw_cotangents, make_channel_chunk, make_chunk
from tests.every_op.case import Case, on_hopper, portable

_packed = functools.partial(make_chunk, rows=(1, 70), edges=(0, 3, 3, 68), fused=True)
_dense = functools.partial(make_chunk, rows=(2, 5), heads=(2, 2), dims=(16, 48), dtype=torch.half)


_by_channel = functools.partial(
    make_channel_chunk, gate="bounded", rows=(1, 20), edges=(0, 3, 18), heads=(1, 2), dims=(16, 16)
)
_wide_by_channel = functools.partial(_by_channel, dims=(128, 128))


def _backward(device, make=_packed):
    arguments = make(device)
    d_output, d_final = draw_cotangents(arguments)
    return {"d_output": d_output, "d_final": d_final} | arguments | portable(device)


CASES = [
    Case(
        "chunk_gated_delta_rule",
        "packed",
        lambda device: _packed(device) | portable(device),
        differentiable=DIFFERENTIABLE,
        launches=2,
    ),
    Case(
        "chunk_gated_delta_rule",
        "dense-stateless",
        lambda device: _dense(device) | {"initial_state": None, "output_final_state": False},
        differentiable=DIFFERENTIABLE[:5],
        launches=2,
    ),
    Case(
        "chunk_gated_delta_rule",
        "by-channel",
        _by_channel,
        differentiable=DIFFERENTIABLE,
        launches=3,
    ),
    on_hopper("chunk_gated_delta_rule", _packed),
    on_hopper("chunk_gated_delta_rule", _wide_by_channel, "hopper-by-channel"),
    Case("_chunk_gated_delta_rule_backward", "packed", _backward, launches=7),
    Case(
        "_chunk_gated_delta_rule_backward",
        "by-channel",
        functools.partial(_backward, make=_by_channel),
        launches=7,
    ),
    on_hopper("_chunk_gated_delta_rule_backward", _backward),
    on_hopper(
        "_chunk_gated_delta_rule_backward",
        functools.partial(_backward, make=_wide_by_channel),
        "hopper-by-channel",
    ),
]
