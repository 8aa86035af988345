"""The step ops and their choice of backend."""

from typing import Any

from torch import Tensor

from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.ops import Op, define_op
from gdn_ops._runtime.replay import Launch
from gdn_ops.core.step.accept_triton import launch_accept
from gdn_ops.core.step.advance_triton import launch_advance
from gdn_ops.core.step.arguments import Accept, Flush, Step, check_step
from gdn_ops.core.step.conv_triton import launch_draft_conv
from gdn_ops.core.step.finish_triton import launch_finish
from gdn_ops.core.step.flush_triton import launch_flush
from gdn_ops.core.step.reference import accept_reference, flush_reference, step_reference
from gdn_ops.core.step.sm90.launch import launch_hopper_step, unsupported_reason
from gdn_ops.core.step.verify_triton import launch_verify

TRAINS_WITH = "chunk_gated_delta_rule"


def _choose(step: Step) -> str:
    device = step.pool.device
    # Without a ring, Triton's many small programs are quicker at the smallest batches.
    prefer_cute = step.ring is not None
    return choose_backend(
        step.backend, device, unsupported_reason(step, gpu_of(device)), prefer_cute
    )


def _run_step(step: Step, backend: str, launch: Launch) -> Tensor:
    shape, sizes, step = step.z.shape, step.sizes, step.with_token_dimension()
    if backend == "reference":
        return step_reference(step).view(shape)
    y = launch.empty(step.qkv, shape)
    if step.indices.shape[0] == 0:
        return y
    step = step.for_kernels()
    if backend == "cute":
        launch_hopper_step(step, sizes, y, launch)
    elif step.drafts:
        staged = launch_verify(step, sizes, launch_draft_conv(step, sizes, launch), launch)
        launch_finish(step, sizes, staged, y, launch)
    else:
        launch_finish(step, sizes, launch_advance(step, sizes, launch), y, launch)
    return y


def _define_step(name: str, *mutates: str, **fixed: Any) -> Op[Step]:
    return define_op(
        name,
        check=check_step,
        choose=_choose,
        fake=lambda step: step.qkv.new_empty(step.z.shape),
        mutates=mutates,
        trains_with=TRAINS_WITH,
        fixed=fixed,
        rehearses=("cute", "triton"),
    )(_run_step)


step_op = _define_step("decode_step", "conv_pool", "pool", ring=None, drafts=False)
deferred_step_op = _define_step("deferred_decode_step", "conv_pool", "pool", "ring", drafts=False)
verify_op = _define_step("verify_drafts", "pool", "ring", drafts=True)


@define_op(
    "accept_drafts",
    check=Accept.check,
    fake=Accept.new_output,
    mutates=("conv_pool", "ring"),
    trains_with=TRAINS_WITH,
)
def accept_op(call: Accept, backend: str, launch: Launch) -> Tensor:
    return accept_reference(call) if backend == "reference" else launch_accept(call, launch)


@define_op(
    "flush_ring",
    check=Flush.check,
    fake=Flush.new_output,
    mutates=("pool", "ring"),
    rehearses=("triton",),
    trains_with=TRAINS_WITH,
)
def flush_op(call: Flush, backend: str, launch: Launch) -> Tensor:
    return flush_reference(call) if backend == "reference" else launch_flush(call, launch)
