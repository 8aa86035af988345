"""Bad arguments of the pooled prefill ops are named before any state is written."""

import pytest
import torch

from tests.delta_rule.prefill_support import MAKERS, prefill

FAULTS = [
    ("indices", lambda x: x[1:], ValueError, r"indices must have shape \[N\] = \[7\], got \[6\]"),
    ("indices", lambda x: None, TypeError, "indices must be a tensor, got NoneType"),
    ("sources", lambda x: x[None], ValueError, r"sources must have shape \[N\] = \[7\]"),
    ("sources", lambda x: x.float(), TypeError, "sources must have dtype torch.int32 or"),
    ("sources", lambda x: x.tolist(), TypeError, "sources must be a tensor or None, got list"),
    ("sources", lambda x: x.to("meta"), ValueError, "sources must be on the device of"),
    ("fresh", lambda x: x.int(), TypeError, "fresh must have dtype torch.bool, got torch.int32"),
    ("cu_seqlens", lambda x: x[None], ValueError, r"cu_seqlens must have shape \[N \+ 1\]"),
    ("start_positions", lambda x: x[1:], ValueError, "start_positions must have shape"),
    ("checkpoints", lambda x: None, ValueError, "got None for checkpoints"),
    ("checkpoints", lambda x: x[0], ValueError, r"checkpoints must have shape \[M, 3\], got \[3\]"),
    ("checkpoints", lambda x: x[:, 1:], ValueError, r"\[M, 3\] = \[6, 3\], got \[6, 2\]"),
    ("checkpoints", lambda x: x.float(), TypeError, "checkpoints must have dtype"),
    ("pool", lambda x: x[:, 1:], ValueError, "pool must have shape"),
    ("pool", lambda x: x[:1].expand_as(x), ValueError, "pool must not be an expanded tensor"),
    ("pool", lambda x: x.detach().requires_grad_(), ValueError, "pool requires grad"),
]


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize(("name", "spoil", "error", "message"), FAULTS)
def test_bad_tensors(make, name, spoil, error, message):
    arguments = make("cpu")
    before = arguments["pool"].clone()
    with pytest.raises(error, match=message):
        prefill(arguments | {name: spoil(arguments[name])})
    assert torch.equal(arguments["pool"], before)


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("delta-rule", "scale", torch.inf),
        ("delta-rule", "beta_scale", torch.nan),
        ("conv", "activation", "relu"),
    ],
)
def test_bad_settings(op, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*{value}"):
        prefill(MAKERS[op]("cpu") | {name: value})
