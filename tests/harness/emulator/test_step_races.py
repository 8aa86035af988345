"""The step kernels' own PTX, with the overlapping launches that they get on a Hopper card."""

import torch

from tests.core.step_support import Engine, launching_with_pdl
from tests.harness.emulator import emulate
from tests.harness.targets import Target


def test_a_ring_fills_without_a_race_or_a_stray_access():
    """Two value heads share a key head's conv window and ring entries."""
    target, slots = Target("emulator", "cpu", "triton"), [1, -1]
    engine = Engine(target, ring_size=1, slots=2, dims=(16, 16), dtype=torch.float32)
    with emulate(triton=True) as launches, launching_with_pdl():
        engine.defer(slots)
        engine.verify(slots, 1)
        engine.accept(slots, [1, 1])
        engine.defer(slots)
    assert sum(launch.overlaps for launch in launches) == 8
