"""The kernels in order: the forward and the backward pass."""

from torch import Tensor

from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.sequences import Sequences
from gdn_ops.chunk.arguments import DeltaRule
from gdn_ops.chunk.layout import kernel_layout
from gdn_ops.chunk.plan import make_plan
from gdn_ops.chunk.prepare_triton import launch_prepare
from gdn_ops.chunk.scan_triton import FORWARD, launch_scan


def launch_forward(call: DeltaRule, gpu: Gpu) -> tuple[Tensor, Tensor]:
    output, final_state = call.new_outputs()
    plan, sequences = make_plan(call, gpu), Sequences.of(call.v, call.cu_seqlens)
    if sequences.number == 0:
        return output.zero_(), final_state
    call = kernel_layout(call)
    prepared = launch_prepare(call, sequences, plan, output)
    wanted_state = final_state if call.output_final_state else None
    launch_scan(FORWARD.value, call, sequences, plan, prepared, output, wanted_state)
    return output, final_state


def launch_backward(
    call: DeltaRule, d_output: Tensor, d_final: Tensor | None, gpu: Gpu
) -> list[Tensor]:
    raise NotImplementedError
