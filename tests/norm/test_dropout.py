"""Where dropout's masks come from. `test_norm.py` checks the values that follow from a mask."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gdn_ops
from gdn_ops.norm.reference import philox
from tests.harness.compare import assert_same_bits
from tests.harness.targets import INTERPRETER, TRITON, on


def masks(target, rows=16, width=512, dropout_p=0.25):
    x = torch.ones(rows, width, device=target.device)
    options = {"dropout_p": dropout_p, "return_dropout_mask": True, "backend": target.backend}
    return gdn_ops.rms_norm(x, x1=x, **options)[1:]


def test_philox_gives_the_published_answer_for_zeros():
    zero = torch.tensor(0)
    assert philox(zero, [zero] * 4).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_masks_follow_manual_seed_and_change_on_every_call(target):
    torch.manual_seed(5)
    first, second = masks(target), masks(target)
    torch.manual_seed(5)
    assert_same_bits(masks(target), first)
    assert not torch.equal(first[0], second[0])


def test_masks_keep_the_right_share_independently(target):
    kept, kept1 = masks(target)
    assert kept.dtype == kept1.dtype == torch.bool
    for mask in (kept, kept1):
        assert mask.float().mean().item() == pytest.approx(0.75, abs=0.02)
    for neighbour in (kept1, kept.roll(1, 0), kept.roll(1, 1), kept.roll(4, 1)):
        assert (kept & neighbour).float().mean().item() == pytest.approx(0.75**2, abs=0.025)


def test_a_row_has_one_mask_however_many_follow(target):
    torch.manual_seed(5)
    many = masks(target)
    torch.manual_seed(5)
    assert_same_bits(masks(target, rows=3), [mask[:3] for mask in many])


@on(INTERPRETER, TRITON)
@pytest.mark.parametrize("width", [3, 512, 16392])
def test_kernels_and_reference_draw_the_same_masks(target, width):
    x = torch.ones(3, width, device=target.device)
    seed = torch.tensor([-(2**61) - 12345], device=target.device)
    options = {"x1": x, "seed": seed, "dropout_p": 0.25, "return_dropout_mask": True}
    got, want = (
        torch.ops.gdn.rms_norm(x, **options, backend=b)[3:] for b in ("triton", "reference")
    )
    assert_same_bits(got, want)


def test_dropout_of_one_leaves_the_residual(target):
    x = torch.full((3, 128), torch.nan, device=target.device, requires_grad=True)
    residual = torch.randn_like(x)
    y, summed = gdn_ops.rms_norm(x, residual=residual, dropout_p=1.0, backend=target.backend)
    y.sum().backward()
    assert_same_bits((summed, x.grad), (residual, torch.zeros_like(x)))


def test_no_dropout_draws_nothing_and_has_no_masks(target):
    generator = torch.cuda if target.device == "cuda" else torch
    before = generator.get_rng_state()
    assert masks(target, dropout_p=0.0) == (None, None)
    assert torch.equal(generator.get_rng_state(), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask(target, reentrant):
    def summed(x):
        return gdn_ops.rms_norm(x, dropout_p=0.5, prenorm=True, backend=target.backend)[1]

    x = torch.ones(3, 128, device=target.device, requires_grad=True)
    result = checkpoint(summed, x, use_reentrant=reentrant)
    result.sum().backward()
    assert set(result.unique().tolist()) == {0.0, 2.0}
    assert_same_bits(x.grad, result)
