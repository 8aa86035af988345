"""The norm modules, against torch's own and the fp64 oracle."""

import pytest
import torch

from gdn_ops.nn.norm import GatedRMSNorm, L2Norm, LayerNorm, RMSNorm
from tests.harness.compare import assert_same_bits, assert_within
from tests.norm import oracle


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (LayerNorm, torch.nn.LayerNorm, {}),
        (LayerNorm, torch.nn.LayerNorm, {"bias": False}),
        (LayerNorm, torch.nn.LayerNorm, {"elementwise_affine": False}),
        (RMSNorm, torch.nn.RMSNorm, {}),
    ],
)
def test_stands_in_for_torch_modules(ours, theirs, options):
    ours, theirs = ours(24, 0.1, **options), theirs(24, 0.1, **options)
    assert_same_bits(ours.state_dict(), theirs.state_dict())
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 5, 24)
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_zero_centred_weight_starts_as_the_plain_norm():
    module, x = RMSNorm(24, zero_centered_weight=True), torch.randn(5, 24)
    assert not module.weight.any()
    assert_same_bits(module(x), RMSNorm(24)(x))


def test_dropout_applies_in_training_only():
    module, x = LayerNorm(64, dropout_p=0.5), torch.ones(4, 64, dtype=torch.bfloat16)
    assert module(x, x)[1].unique().tolist() == [1.0, 3.0]
    assert_same_bits(module.eval()(x, prenorm=True, residual_in_fp32=True)[1], x.float())


def test_gated_module_passes_on_its_options(target):
    module = GatedRMSNorm(128, 0.1, "sigmoid", backend=target.backend, device=target.device)
    assert module.weight.eq(1).all() and module.variance_epsilon == 0.1
    torch.nn.init.normal_(module.weight)
    x, gate = torch.randn(2, 5, 128, device=target.device)
    want = oracle.gated_rms_norm(x.double(), gate.double(), module.weight.double(), 0.1, "sigmoid")
    assert_within(module(x, gate), want, oracle.LIMITS[torch.float32])


def test_l2_module_passes_on_its_options():
    module, x = L2Norm(0.5, torch.float32), torch.randn(5, 24).bfloat16()
    assert not module.state_dict()
    assert_within(module(x), oracle.l2norm(x.double(), 0.5), oracle.LIMITS[torch.float32])


def test_autocast_changes_nothing():
    module, x = LayerNorm(24), torch.randn(5, 24)
    with torch.autocast("cpu", torch.bfloat16):
        got = module(x)
    assert_same_bits(got, module(x))
