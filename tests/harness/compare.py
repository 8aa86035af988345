"""How far a result is from its fp64 value."""

import torch


def relative_error(got, want, per=None):
    """‖got − want‖ / ‖want‖, or the largest among the slices along dimension `per`."""
    assert got.shape == want.shape
    if want.numel() == 0:
        return 0.0
    got, want = got.detach().to(want.device, torch.float64), want.detach().double()
    rows = [x.reshape(1, -1) if per is None else x.movedim(per, 0) for x in (got - want, want)]
    error, size = (x.reshape(len(x), -1).norm(dim=1) for x in rows)
    return torch.where(error == 0, 0.0, error / size).max().item()


def assert_within(got, want, limit, per=None, name="result"):
    error = relative_error(got, want, per)
    assert error <= limit, f"{name}: relative error {error:.3g} exceeds {limit:.3g}"


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
