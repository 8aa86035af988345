"""Tensor maps as the DSL's host code builds them, at the edges of a tensor."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness.emulator import BadAccess, emulate

move_box = (
    pytest.importorskip("cutlass")
    and pytest.importorskip("tests.harness.emulator.box_cute").move_box
)
SHAPE, BOX = (4, 5, 6, 12), (2, 3, 4, 8)


def test_a_load_is_filled_with_zeros_and_a_store_is_clipped(capsys):
    memory = torch.randn(2, 4, 7, 9, 20)
    want = memory.clone()
    source, target = memory[:, :, :5, :6, :12]
    want[1, 3:4, 3:5, 3:6, 4:12] = F.pad(source[2:3, :1, :1, 4:12], (0, 0, 2, 0, 1, 0))
    with emulate() as launches:
        move_box(source, target, BOX, (2, -1, -2, 4), (3, 3, 3, 4))
    assert torch.equal(memory, want)
    assert [launch.overlaps for launch in launches] == [False, True]
    assert capsys.readouterr().out == f"element 1439 is {source[2, 0, 0, 11]:f}\n"


@pytest.mark.parametrize(
    ("start", "destination", "message"),
    [((0, 0, 0, 2), (0, 0, 0, 0), "cannot start at"), ((0, 0, 0, 0), (0, -1, 0, 0), "negative")],
)
def test_a_corner_that_hardware_refuses(start, destination, message):
    source, target = torch.zeros(2, *SHAPE)
    with emulate(), pytest.raises(BadAccess, match=message):
        move_box(source, target, BOX, start, destination)


def test_a_map_that_is_larger_than_its_tensor():
    source, target = torch.zeros(SHAPE), torch.zeros(3, *SHAPE[1:])
    with emulate(), pytest.raises(BadAccess, match="outside the tensor"):
        move_box(source, target, BOX, (0, 0, 0, 0), (2, 0, 0, 0))
