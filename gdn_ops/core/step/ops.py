"""The step ops and their choice of backend."""

from torch import Tensor
from torch.library import triton_op

from gdn_ops._runtime import debug
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.checks import check_shape
from gdn_ops._runtime.device import gpu_of
from gdn_ops._runtime.launch import is_traced, on_device_of
from gdn_ops.core.step.accept_triton import launch_accept
from gdn_ops.core.step.advance_triton import launch_advance
from gdn_ops.core.step.arguments import (
    Options,
    Pools,
    Step,
    Tokens,
    Weights,
    check_integers,
    check_pools,
    check_seed,
    check_step,
)
from gdn_ops.core.step.conv_triton import launch_draft_conv
from gdn_ops.core.step.finish_triton import launch_finish
from gdn_ops.core.step.flush_triton import launch_flush
from gdn_ops.core.step.layout import MAX_DRAFTS
from gdn_ops.core.step.opaque_ops import (
    accept_reference_op,
    flush_reference_op,
    pack_views,
    run_step_reference,
    trace_hopper_step,
)
from gdn_ops.core.step.repeat import remember
from gdn_ops.core.step.sm90.launch import hopper_obstacle, launch_hopper_step
from gdn_ops.core.step.verify_triton import launch_verify


def _run_step(step: Step, backend: str) -> Tensor:
    sizes, shape, pool = check_step(step), step.tokens.z.shape, step.pools.pool
    obstacle = hopper_obstacle(step, sizes, gpu_of(pool.device))
    # Without a ring, Triton's many small programs are quicker at the smallest batches.
    prefer_cute = step.pools.ring is not None
    chosen = choose_backend(backend, pool.device, obstacle, prefer_cute)
    if debug.is_checking(step.indices):
        debug.check_slots(step.indices, pool.shape[0])
    given = step
    if not step.drafts:
        step = step._replace(tokens=Tokens(*(x.unsqueeze(1) for x in step.tokens)))
    if chosen == "reference":
        return run_step_reference(step).view(shape)
    if step.indices.shape[0] == 0:
        return step.tokens.qkv.new_empty(shape)
    if chosen == "cute" and is_traced(pool):
        return trace_hopper_step(step).view(shape)
    step = step.for_kernels()
    if chosen == "cute":
        return launch_hopper_step(step, sizes).view(shape)
    with on_device_of(pool):
        if step.drafts:
            staged = launch_verify(step, sizes, launch_draft_conv(step, sizes))
            return launch_finish(step, sizes, staged)[0].view(shape)
        staged, advance = launch_advance(step, sizes)
        y, finish = launch_finish(step, sizes, staged)
        remember(given, backend, (advance, finish))
    return y.view(shape)


@triton_op("gdn::decode_step", mutates_args=("conv_pool", "pool"))
def decode_step_op(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_pool: Tensor,
    pool: Tensor,
    indices: Tensor,
    conv_bias: Tensor | None = None,
    seed: Tensor | None = None,
    scale: float | None = None,
    beta_scale: float = 1.0,
    norm_eps: float = 1e-6,
    gate_activation: str = "silu",
    backend: str = "auto",
) -> Tensor:
    tokens, pools = Tokens(qkv, z, a, b), Pools(conv_pool, pool, None)
    weights = Weights(conv_weight, A_log, dt_bias, norm_weight, conv_bias)
    options = Options(scale, beta_scale, norm_eps, gate_activation)
    return _run_step(Step(tokens, weights, pools, indices, seed, options, drafts=False), backend)


@triton_op("gdn::deferred_decode_step", mutates_args=("conv_pool", "pool", "ring"))
def deferred_decode_step_op(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_pool: Tensor,
    pool: Tensor,
    ring: Tensor,
    indices: Tensor,
    conv_bias: Tensor | None = None,
    seed: Tensor | None = None,
    scale: float | None = None,
    beta_scale: float = 1.0,
    norm_eps: float = 1e-6,
    gate_activation: str = "silu",
    backend: str = "auto",
) -> Tensor:
    tokens, pools = Tokens(qkv, z, a, b), Pools(conv_pool, pool, ring)
    weights = Weights(conv_weight, A_log, dt_bias, norm_weight, conv_bias)
    options = Options(scale, beta_scale, norm_eps, gate_activation)
    return _run_step(Step(tokens, weights, pools, indices, seed, options, drafts=False), backend)


@triton_op("gdn::verify_drafts", mutates_args=("pool", "ring"))
def verify_drafts_op(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_pool: Tensor,
    pool: Tensor,
    ring: Tensor,
    indices: Tensor,
    conv_bias: Tensor | None = None,
    seed: Tensor | None = None,
    scale: float | None = None,
    beta_scale: float = 1.0,
    norm_eps: float = 1e-6,
    gate_activation: str = "silu",
    backend: str = "auto",
) -> Tensor:
    tokens, pools = Tokens(qkv, z, a, b), Pools(conv_pool, pool, ring)
    weights = Weights(conv_weight, A_log, dt_bias, norm_weight, conv_bias)
    options = Options(scale, beta_scale, norm_eps, gate_activation)
    return _run_step(Step(tokens, weights, pools, indices, seed, options, drafts=True), backend)


@triton_op("gdn::accept_drafts", mutates_args=("conv_pool", "ring"))
def accept_drafts_op(
    conv_pool: Tensor,
    pool: Tensor,
    ring: Tensor,
    indices: Tensor,
    accepted: Tensor,
    backend: str = "auto",
) -> Tensor:
    sizes = check_pools(Pools(conv_pool, pool, ring))
    check_integers("indices", indices, pool)
    check_integers("accepted", accepted, pool)
    check_shape("accepted", accepted, "N", (indices.shape[0],))
    chosen = choose_backend(backend, pool.device)
    if debug.is_checking(indices):
        debug.check_slots(indices, pool.shape[0])
        debug.check_counts("accepted", accepted.where(indices >= 0, 0), 0, MAX_DRAFTS)
    if chosen == "reference":
        return accept_reference_op(*pack_views(conv_pool, ring), indices, accepted, sizes)
    with on_device_of(pool):
        return launch_accept(conv_pool, ring, indices, accepted, sizes)


@triton_op("gdn::flush_ring", mutates_args=("pool", "ring"))
def flush_ring_op(
    conv_pool: Tensor,
    pool: Tensor,
    ring: Tensor,
    indices: Tensor | None = None,
    seed: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    sizes = check_pools(Pools(conv_pool, pool, ring))
    if indices is not None:
        check_integers("indices", indices, pool)
    check_seed(seed, pool)
    chosen = choose_backend(backend, pool.device)
    if indices is not None and debug.is_checking(indices):
        debug.check_counts("indices", indices, -1, pool.shape[0] - 1)
    if chosen == "reference":
        return flush_reference_op(*pack_views(pool, ring), indices, seed, sizes)
    with on_device_of(pool):
        return launch_flush(pool, ring, indices, seed, sizes)
