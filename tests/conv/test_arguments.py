"""Bad input to the convolution is named before anything is written."""

import pytest
import torch

import gdn_ops
from tests.conv.cases import CHANNELS as C
from tests.conv.cases import packed, update

FILTER_FAULTS = [
    ({"x": [1.0]}, TypeError, "x must be a tensor, got list"),
    ({"x": torch.zeros(1, 3, C).double()}, TypeError, "x must have dtype .* got torch.float64"),
    ({"weight": None}, TypeError, "weight must be a tensor, got NoneType"),
    (
        {"weight": torch.zeros(C, 1, 4)},
        ValueError,
        r"weight must have shape \[C, W\].*\[48, 1, 4\]",
    ),
    ({"weight": torch.zeros(C, 1)}, ValueError, r"weight .* W from 2 to 4, got \[48, 1\]"),
    ({"weight": torch.zeros(C, 5)}, ValueError, r"weight .* W from 2 to 4, got \[48, 5\]"),
    ({"weight": torch.zeros(8, 4)}, ValueError, r"weight .* C = 48 .* got \[8, 4\]"),
    ({"weight": torch.zeros(C, 4).int()}, TypeError, "weight must have dtype"),
    ({"weight": torch.zeros(C, 4, device="meta")}, ValueError, "weight must be on the device of x"),
    ({"bias": 0.5}, TypeError, "bias must be a tensor or None, got float"),
    ({"bias": torch.zeros(1)}, ValueError, r"bias must have shape \[C\] = \[48\], got \[1\]"),
    ({"bias": torch.zeros(C).long()}, TypeError, "bias must have dtype"),
    ({"activation": None}, ValueError, r"activation must be one of \['silu', 'none'\], got None"),
    ({"activation": "relu"}, ValueError, "activation must be one of"),
    ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ({"backend": "triton"}, ValueError, "needs CUDA tensors"),
]
CONV_FAULTS = [
    ({"x": torch.zeros(70, C)}, ValueError, r"x must have shape \[B, T, C\], got \[70, 48\]"),
    ({"x": torch.zeros(2, 70, C)}, ValueError, "cu_seqlens needs .* batch size of 1, got 2"),
    ({"cu_seqlens": [0, 70]}, TypeError, "cu_seqlens must be a tensor or None, got list"),
    ({"cu_seqlens": torch.zeros(4)}, TypeError, "cu_seqlens must have dtype"),
    ({"cu_seqlens": None}, ValueError, r"initial_state .* = \[1, 48, 3\], got \[3, 48, 3\]"),
    ({"initial_state": torch.zeros(3, C, 2)}, ValueError, r"initial_state .* \[N, 48, 3 or 4\]"),
    ({"initial_state": torch.zeros(3, 3, C)}, ValueError, r"initial_state .* got \[3, 3, 48\]"),
    ({"initial_state": torch.zeros(3, C, 3).int()}, TypeError, "initial_state must have dtype"),
    ({"state_width": 2}, ValueError, r"state_width must be one of \[3, 4\], got 2"),
    ({"state_width": 3.0}, TypeError, "state_width must be an int or None, got float"),
]
UPDATE_FAULTS = [
    ({"x": torch.zeros(2, 1, C)}, ValueError, r"x must have .* N = 3 of indices, got \[2, 1, 48\]"),
    ({"x": torch.zeros(1, 6, C)}, ValueError, r"x must have .* got \[1, 6, 48\]"),
    ({"x": torch.zeros(3)}, ValueError, r"x must have .* got \[3\]"),
    ({"indices": [4, 1, 0]}, TypeError, "indices must be a tensor, got list"),
    ({"indices": torch.zeros(3)}, TypeError, "indices must have dtype"),
    ({"indices": torch.zeros(3, 1).int()}, ValueError, r"indices must have shape \[N\]"),
    ({"indices": torch.arange(3, device="meta")}, ValueError, "indices must be on the device"),
    ({"pool": torch.zeros(5, C, 5)}, ValueError, r"pool .* \[P, 48, 3 or 4\], got \[5, 48, 5\]"),
    ({"pool": torch.zeros(5, C, 3).double()}, TypeError, "pool must have dtype"),
    ({"pool": torch.zeros(C, 3).expand(5, C, 3)}, ValueError, "pool must not be an expanded"),
]


@pytest.mark.parametrize("change, error, message", FILTER_FAULTS + CONV_FAULTS)
def test_conv_names_the_fault(change, error, message):
    with pytest.raises(error, match=message):
        gdn_ops.causal_conv1d(**packed("cpu") | change)


@pytest.mark.parametrize("change, error, message", FILTER_FAULTS + UPDATE_FAULTS)
def test_update_names_the_fault_and_leaves_the_pool_alone(change, error, message):
    arguments = update("cpu") | change
    before = arguments["pool"].clone()
    with pytest.raises(error, match=message):
        gdn_ops.causal_conv1d_update(**arguments)
    assert torch.equal(arguments["pool"], before)


@pytest.mark.parametrize("name", ["x", "pool", "weight", "bias"])
def test_update_refuses_gradients_and_names_the_function_to_train_with(name):
    arguments = update("cpu")
    arguments[name].requires_grad_()
    with pytest.raises(ValueError, match=f"^{name} requires grad.*use causal_conv1d to train"):
        gdn_ops.causal_conv1d_update(**arguments)
    with torch.no_grad():
        assert not gdn_ops.causal_conv1d_update(**arguments).requires_grad


def test_there_is_no_cute_kernel():
    with pytest.raises(ValueError, match="backend 'cute' cannot run"):
        gdn_ops.causal_conv1d(**packed("meta"), backend="cute")
