"""Pool views that change strides inside the graph. Left to itself, Inductor misplaces them."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import gdn_ops
from tests.harness.compare import assert_same_bits
from tests.harness.targets import REFERENCE, TRITON, on

C = 24
VIEWS = {
    "transposed": lambda layer: layer.mT,
    "reshaped": lambda layer: layer.view(-1, C, 3),
}


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("view", VIEWS)
def test_two_layers_of_an_offset_buffer_step_in_place(target, view):
    def step(layers, x, indices, weight):
        for layer in (1, 2):
            x = gdn_ops.causal_conv1d_update(x, VIEWS[view](layers[layer]), indices, weight)
        return x

    compiled = torch.compile(step, fullgraph=True)
    weight = torch.randn(C, 4, device=target.device)
    for slots, batch in ((5, 2), (7, 3)):  # the second call recompiles with dynamic shapes
        got = torch.randn(5, slots, 3, C, device=target.device)
        want, x = got.clone(), torch.randn(batch, C, device=target.device)
        indices = torch.randperm(slots, device=target.device)[:batch]
        y, (code,) = run_and_get_code(compiled, got[1:], x, indices, weight)
        torch.testing.assert_close(y, step(want[1:], x, indices, weight))
        torch.testing.assert_close(got, want)
        assert_same_bits(got[[0, 1, 4]], want[[0, 1, 4]])
        # A copy of the pool would be a kernel of Inductor's own making.
        assert "cpp_fused" not in code and "triton_poi_fused" not in code
