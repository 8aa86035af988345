"""Compiles a layer's kernels ahead of use, by making each kind of call once on padding."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from gdn_ops._pools.indices import PADDING
from gdn_ops._runtime import replay
from gdn_ops._runtime.checks import INDEX_DTYPES, check_choice
from gdn_ops._runtime.triton_launchers import make_loading_thread_safe
from gdn_ops.core.step.layout import MAX_DRAFTS
from gdn_ops.delta_rule.ops import MANY_SEQUENCES
from gdn_ops.nn import KimiDeltaAttention, RingPool, StatePool
from gdn_ops.nn.pooled_mixer import PooledMixer
from gdn_ops.nn.ring_mixer import RingMixer

Call = Callable[[], object]
# Calls that share a slow kernel. The first runs before the others, so that it is compiled once.
Group = list[Call]


def warmup(
    layer: nn.Module,
    pool: StatePool | None = None,
    *,
    index_dtypes: Sequence[torch.dtype] = INDEX_DTYPES,
    workers: int | None = None,
    progress: bool = True,
) -> None:
    """Compile, in parallel, every kernel that eager calls of `layer` can need.

    That serves any layer of the same sizes, options and dtype on the same device, at every token
    count, batch and pool size. Call it under the autocast that you will use, if any. It changes
    no state, gradient or random generator, except that it flushes a `RingPool`.

    Args:
        layer: a `GatedDeltaNet`, a `KimiDeltaAttention` or a patched transformers model. For a
            model it compiles what training and `generate` need, but for attention's variants for
            other lengths. Under `HeadParallel` or `ContextParallel`, every rank must call this.
        pool: with one, it compiles the serving methods, for pools of that kind, dtypes and layout.
            Without, it compiles `forward` and its backward pass.
        index_dtypes: those that slots, `cu_seqlens` and the other integers will have.
        workers: threads that compile; one for each processor by default. A parallel layer has
            only the caller's, so that the ranks meet its collectives in the same order.
        progress: whether to show a progress bar.
    """
    _check_options(index_dtypes, workers)
    is_parallel = isinstance(layer, PooledMixer) and layer._has_collectives
    if is_parallel and workers not in (None, 1):
        raise ValueError(f"workers must be 1 or None for a parallel layer, got {workers}")
    if isinstance(layer, PooledMixer):
        _check_loaded(layer)
        _check_not_sharded(layer)
        if pool is None:
            groups = list(training_calls(layer, index_dtypes))
        else:
            layer._check_state("flush", pool, None)
            groups = list(serving_calls(layer, pool, index_dtypes))
    else:
        groups = _model_calls(layer, pool, index_dtypes)
    device = next(layer.parameters()).device
    leaders = [group[0] for group in groups]
    followers = [call for group in groups for call in group[1:]]
    run = partial(
        _run_in_modes,
        device=device,
        autocast=torch.is_autocast_enabled(device.type),
        autocast_dtype=torch.get_autocast_dtype(device.type),
        inference=pool is not None and pool.conv.is_inference(),
    )
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        tqdm(total=len(leaders + followers), desc="gdn_ops warmup", disable=not progress) as bar,
        _threads(workers or len(os.sched_getaffinity(0))) as threads,
    ):
        for calls in () if is_parallel else (leaders, followers):
            for _ in as_completed([threads.submit(run, call) for call in calls]):
                bar.update()
        # Threads that meet a kernel together can overwrite each other's entry in Triton's memory
        # cache. This pass mends that from the disk, and raises whatever made a call fail.
        replay.forget()  # a replay would not look there
        for call in leaders + followers:
            run(call)
            bar.update(is_parallel)
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _check_loaded(layer: nn.Module) -> None:
    if any(parameter.is_meta for parameter in layer.parameters()):
        raise ValueError("layer must be on the device that it will run on, got one on meta")


def _check_not_sharded(layer: PooledMixer) -> None:
    """FSDP2's backward pass would accumulate gradients."""
    own = (None, getattr(layer, "head_mesh", None))
    if any(getattr(x, "device_mesh", None) not in own for x in layer.parameters()):
        raise ValueError("layer must be warmed up before fully_shard, got a sharded one")


def _model_calls(model: Any, pool: Any, index_dtypes: Sequence[torch.dtype]) -> list[Group]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    patched: list[Any] = [x for x in modules if hasattr(type(x), "_warmup_calls")]
    if not patched:
        raise TypeError(
            "layer must be a GatedDeltaNet, a KimiDeltaAttention or a patched transformers model, "
            f"got {type(model).__name__}"
        )
    if pool is not None or index_dtypes is not INDEX_DTYPES:
        raise ValueError(
            "pool and index_dtypes must be left out for a patched model, which has its own"
        )
    _check_loaded(model)
    # Threads would take turns at the collectives in another order on each rank.
    if any(x._make_cut for x in patched) or any(
        hasattr(x, "device_mesh") for x in model.parameters()
    ):
        raise ValueError("layer must be warmed up before it is sharded, got a parallel model")
    return [group for x in patched for group in x._warmup_calls(MANY_SEQUENCES)]


def _check_options(index_dtypes: Sequence[torch.dtype], workers: int | None) -> None:
    if not isinstance(index_dtypes, Sequence) or not index_dtypes:
        raise TypeError(f"index_dtypes must be a sequence of one or two dtypes, got {index_dtypes}")
    for dtype in index_dtypes:
        check_choice("index_dtypes", dtype, INDEX_DTYPES)
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise ValueError(f"workers must be a positive int or None, got {workers!r}")


@contextlib.contextmanager
def _threads(workers: int) -> Iterator[ThreadPoolExecutor]:
    make_loading_thread_safe()
    threads = ThreadPoolExecutor(workers)
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)  # an interrupt need not wait for what is queued


def _run_in_modes(
    call: Call, device: torch.device, autocast: bool, autocast_dtype: torch.dtype, inference: bool
) -> None:
    """Modes belong to a thread. So does a backward pass here, or all would queue for one."""
    with (
        torch.inference_mode(inference),
        torch.autocast(device.type, autocast_dtype, enabled=autocast),
        torch.autograd.set_multithreading_enabled(False),
    ):
        call()


def _zero_tokens(layer: PooledMixer, *shape: int) -> Tensor:
    like = layer._like_tokens()  # may be a DTensor
    return torch.zeros(*shape, layer.hidden_size, dtype=like.dtype, device=like.device)


def training_calls(layer: PooledMixer, index_dtypes: Sequence[torch.dtype]) -> Iterator[Group]:
    def forward(dtype: torch.dtype | None, backward: bool, sequences: int = 1) -> None:
        x = _zero_tokens(layer, sequences if dtype is None else 1, 2).requires_grad_()
        edges = [0, *[2] * sequences]
        cu_seqlens = None if dtype is None else torch.tensor(edges, dtype=dtype, device=x.device)
        with torch.set_grad_enabled(backward):
            y = layer(x, cu_seqlens)
        if backward:
            leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
            torch.autograd.grad(y, leaves, torch.zeros_like(y), allow_unused=True)

    for dtype in (None, *index_dtypes):
        yield [partial(forward, dtype, True), partial(forward, dtype, False)]
        if isinstance(layer, KimiDeltaAttention):
            yield [partial(forward, dtype, True, MANY_SEQUENCES)]


def serving_calls(
    layer: PooledMixer, pool: StatePool, index_dtypes: Sequence[torch.dtype]
) -> Iterator[Group]:
    x = _zero_tokens(layer, 1, 2)
    fresh = x.new_zeros(1, dtype=torch.bool)
    nowhere = {dtype: x.new_full((1,), PADDING, dtype=dtype) for dtype in index_dtypes}
    prefill = partial(layer.prefill, x, pool)

    routed: Group = []
    for dtype, slots in nowhere.items():
        cu_seqlens = torch.tensor([0, 2], dtype=dtype, device=x.device)
        checkpoints = {"start_positions": cu_seqlens[:1], "checkpoints": slots.repeat(1, 3)}
        for packing in (None, cu_seqlens):
            calls = [partial(prefill, slots, packing, flags) for flags in (None, fresh)]
            routed += calls
            routed += [partial(call, **checkpoints) for call in calls]
    yield routed

    if not isinstance(layer, RingMixer):
        for slots in nowhere.values():
            yield [partial(layer.decode, x[:, 0], pool, slots)]
        return
    roundings = (False, True) if pool._stored().recurrent.dtype == torch.bfloat16 else (False,)
    for slots, rounding in itertools.product(nowhere.values(), roundings):
        yield [partial(layer.decode, x[:, 0], pool, slots, stochastic_rounding=rounding)]
        if isinstance(pool, RingPool):
            verify = partial(layer.verify, pool=pool, slots=slots, stochastic_rounding=rounding)
            counts = (1, min(pool.ring.shape[1], MAX_DRAFTS))  # few and many have a kernel each
            yield [partial(verify, _zero_tokens(layer, 1, count)) for count in counts]
    if isinstance(pool, RingPool):
        for slots, accepted in itertools.product(nowhere.values(), repeat=2):
            yield [partial(layer.accept, pool, slots, accepted)]
        for flushed, rounding in itertools.product((None, *nowhere.values()), roundings):
            yield [partial(layer.flush, pool, flushed, stochastic_rounding=rounding)]
