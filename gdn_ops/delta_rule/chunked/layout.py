"""Brings a call's tensors into layouts that the kernels read, copying only where it must."""

from torch import Tensor

from gdn_ops._runtime.launch import unit_stride, with_aligned_rows
from gdn_ops.delta_rule.arguments import DeltaRule


def token_rows(x: Tensor) -> Tensor:
    """`[B, T, heads, dim]` as `[B * T, heads, dim]`, with rows that TMA can read."""
    x = with_aligned_rows(x.flatten(0, 1))
    # TMA takes no zero stride, and offsets within a chunk are 32-bit.
    return x if 0 < x.stride(0) < 2**24 else x.contiguous()


def with_head_stride(rows: Tensor) -> Tensor:
    """A tensor map that spans the heads takes no zero stride between them either."""
    return rows if rows.stride(1) else rows.new_empty(rows.shape).copy_(rows)


def _gate_rows(x: Tensor) -> Tensor:
    x = x.flatten(0, 1)
    return x if x.stride(1) == 1 else x.contiguous()


def head_strides(x: Tensor) -> tuple[int, int]:
    return unit_stride(x, 0), unit_stride(x, 1)


def kernel_layout(call: DeltaRule) -> DeltaRule:
    """The same call with B and T merged into one dimension of tokens."""
    return call._replace(
        q=token_rows(call.q),
        k=token_rows(call.k),
        v=token_rows(call.v),
        g=token_rows(call.g) if call.has_channel_gates else _gate_rows(call.g),
        beta=_gate_rows(call.beta),
        A_log=None if call.A_log is None else call.A_log.contiguous(),
        dt_bias=None if call.dt_bias is None else call.dt_bias.contiguous(),
    )


def state_layout(state: Tensor | None) -> tuple[Tensor | None, tuple[int, ...], bool]:
    """A state with aligned rows, its three outer strides, and whether those rows run along K."""
    if state is None:
        return None, (0, 0, 0), False
    k_contiguous = bool(state.stride(2) == 1)
    state = with_aligned_rows(state.mT if k_contiguous else state)
    return state, tuple(unit_stride(state, dim) for dim in range(3)), k_contiguous
