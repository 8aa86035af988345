"""The pooled prefill's kernels, compiled and traced without a GPU."""

import torch

from gdn_ops._runtime.device import KNOWN_GPUS
from tests.delta_rule.prefill_support import make_delta_rule, prefill
from tests.every_op.calls import launches_in, trace_kernel_path
from tests.harness.offline import compile_only, instructions, resources


def test_hopper_scan_uses_tma_and_unserialised_wgmma_and_steps_move_whole_vectors():
    with compile_only(90) as kernels:
        prefill(make_delta_rule("cpu", heads=(2, 4), dims=(128, 128)), "triton")
    _, _, scan, steps = kernels
    opcodes = instructions(scan)
    products = sum(count for opcode, count in opcodes.items() if opcode.startswith("HGMMA"))
    assert 0 < opcodes["WARPGROUP.DEPBAR.LE"] < products / 2 and "UTMALDG.2D" in opcodes
    assert scan.metadata.shared <= KNOWN_GPUS[90].shared_memory
    assert {"LDG.E.128", "STG.E.128"} <= instructions(steps).keys() and not resources(steps).stack


def test_torch_sees_every_write_of_the_kernels():
    """It follows pointers through the scan's loops and descriptors, or Inductor would drop one."""
    arguments = make_delta_rule("meta")
    with torch.no_grad():
        graph = trace_kernel_path(lambda **tensors: prefill(tensors), arguments)
    table, _, scan, steps = (set(x.kwargs["tensors_to_clone"]) for x in launches_in(graph))
    assert table == {
        "cu_clamped",
        "records",
        "chunked",
        "segment_cu_seqlens",
        "targets",
        "stepped",
        "steps",
        "cuts",
    }
    assert scan >= {"pool", "output"} and steps == {"pool", "output"}
