"""The scalar gate's hazards, with that gate repeated for each key channel."""

import pytest

import gdn_ops
from tests.delta_rule import test_chunk_hazards

globals().update({name: x for name, x in vars(test_chunk_hazards).items() if name[:5] == "test_"})
MORE_TARGETS = test_chunk_hazards.MORE_TARGETS
pytestmark = pytest.mark.usefixtures("gates_by_channel")


@pytest.fixture
def gates_by_channel(monkeypatch):
    rule = gdn_ops.chunk_gated_delta_rule

    def by_channel(g, k, dt_bias=None, **others):
        K = k.shape[-1]
        dt_bias = None if dt_bias is None else dt_bias.repeat_interleave(K)
        return rule(g=g[..., None].expand(*g.shape, K), k=k, dt_bias=dt_bias, **others)

    monkeypatch.setattr(gdn_ops, "chunk_gated_delta_rule", by_channel)
