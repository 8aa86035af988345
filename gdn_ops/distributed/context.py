"""Context parallelism: the conv and the delta rule over sequences that run across ranks.

Every rank runs the same ops and collectives, and masks choose what counts. So no rank reads
`cu_seqlens`, and each takes part in the backward's collectives even if it inherits nothing. The
masks are `where`s, not products, so that a NaN stays in its sequence.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from gdn_ops._runtime.backend import Backend
from gdn_ops.conv.arguments import Activation, Conv
from gdn_ops.conv.functions import causal_conv1d
from gdn_ops.conv.ops import conv_op
from gdn_ops.delta_rule import chunk_gated_delta_rule
from gdn_ops.delta_rule.arguments import DeltaRule
from gdn_ops.delta_rule.ops import chunked_op
from gdn_ops.distributed.collectives import check_mesh, stack_ranks
from gdn_ops.distributed.piece import Piece


def context_parallel_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mesh: DeviceMesh,
    cu_seqlens: Tensor | None = None,
    activation: Activation = "silu",
    backend: Backend = "auto",
) -> Tensor:
    """This rank's piece of `gdn_ops.causal_conv1d` over all ranks' tokens. Differentiable.

    Args:
        x: `[B, T, C]`, the tokens that follow those of the rank before. T may differ by rank.
        weight, bias: the same on every rank. Each gets this rank's share of its gradient.
        mesh: 1-D. All its ranks must make the call, and run its backward.
        cu_seqlens: `[N + 1]`, the same on every rank. It counts all ranks' tokens.
        activation, backend: as for `gdn_ops.causal_conv1d`.
    """
    call = Conv(x, weight, bias, cu_seqlens=cu_seqlens, activation=activation, backend=backend)
    conv_op.schema.check_types(call)
    check_plain(x=x, weight=weight, bias=bias, cu_seqlens=cu_seqlens)
    call.check_metadata()
    check_mesh("mesh", mesh)
    return convolve_piece(Piece.of(x, cu_seqlens, mesh), x, weight, bias, activation, backend)


def context_parallel_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    mesh: DeviceMesh,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    l2norm_qk: bool = False,
    sigmoid_beta: bool = False,
    beta_scale: float = 1.0,
    backend: Backend = "auto",
    lower_bound: float | None = None,
) -> Tensor:
    """This rank's piece of `gdn_ops.chunk_gated_delta_rule` over all ranks' tokens. Differentiable.

    Sequences start from zero. The arguments not listed are those of that function.

    Args:
        q, k, v, g, beta: `[B, T, ...]`, the tokens that follow those of the rank before. T may
            differ by rank.
        mesh: 1-D. All its ranks must make the call, and run its backward.
        cu_seqlens: `[N + 1]`, the same on every rank. It counts all ranks' tokens.
        A_log, dt_bias: the same on every rank. Each gets this rank's share of its gradient.

    Returns:
        The output, shaped and typed as v.
    """
    options: dict[str, Any] = {
        "g": g,
        "beta": beta,
        "scale": scale,
        "A_log": A_log,
        "dt_bias": dt_bias,
        "l2norm_qk": l2norm_qk,
        "sigmoid_beta": sigmoid_beta,
        "beta_scale": beta_scale,
        "lower_bound": lower_bound,
    }
    call = DeltaRule(q, k, v, cu_seqlens=cu_seqlens, backend=backend, **options)
    chunked_op.schema.check_types(call)
    check_plain(q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=cu_seqlens, A_log=A_log, dt_bias=dt_bias)
    call.check_metadata()
    check_mesh("mesh", mesh)
    return scan_piece(Piece.of(v, cu_seqlens, mesh), q, k, v, backend=backend, **options)


def check_plain(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            raise TypeError(f"{name} must be a plain tensor, as from to_local(), got a DTensor")


def convolve_piece(
    piece: Piece,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    backend: Backend,
) -> Tensor:
    state = _halo(piece, x, int(weight.shape[1]) - 1).mT
    if piece.inherited is not None:
        state = _only(piece.inherited[:, None, None], state)
    return causal_conv1d(
        x,
        weight,
        bias,
        initial_state=state.contiguous(),
        cu_seqlens=piece.cu_seqlens,
        activation=activation,
        backend=backend,
    )[0]


def _halo(piece: Piece, x: Tensor, rows: int) -> Tensor:
    """`[B, rows, C]`: the inherited sequence's latest inputs. Short pieces may each give some."""
    tail = F.pad(x[:, -rows:], (0, 0, rows, 0))[:, -rows:]
    tails = stack_ranks(tail.transpose(0, 1), piece.mesh).flatten(0, 1)
    positions = piece.start + torch.arange(-rows, 0, device=x.device)
    owners = (piece.ends[:-1] <= positions[:, None]).sum(1)
    index = (owners + 1) * rows + positions - piece.ends[owners]
    halo = tails.index_select(0, index.clamp(min=0)).transpose(0, 1)
    return _only((positions >= piece.origin)[:, None], halo)


def scan_piece(piece: Piece, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """The rule is affine in the state S that enters: `o = R S + o0`, and `M S + B` leaves.

    A run from the zero state gives o0 and B. One from the identity, with v = 0, gives R and M.
    Neither waits for another rank. `options` go to `chunk_gated_delta_rule`.
    """
    run: Any = partial(chunk_gated_delta_rule, q, k, output_final_state=True, **options)
    o, offset = run(v, cu_seqlens=piece.cu_seqlens)
    if piece.last is not None:
        offset = offset.index_select(0, piece.last)

    batch, tokens, heads, _ = o.shape
    K = k.shape[-1]
    identity = torch.eye(K, dtype=torch.float32, device=o.device).repeat(batch, heads, 1, 1)
    zeros = o.new_zeros(batch, tokens, heads, K)
    readout, transition = run(zeros, initial_state=identity, cu_seqlens=piece.inherited_cu_seqlens)

    state = _entering_state(piece, transition, offset)
    with torch.autocast("cpu" if o.is_meta else o.device.type, enabled=False):  # meta has none
        recalled = (readout.transpose(1, 2) @ state.to(o.dtype)).transpose(1, 2)
    if piece.inherited_cu_seqlens is not None:
        is_inherited = torch.arange(tokens, device=o.device) < piece.inherited_cu_seqlens[1]
        recalled = _only(is_inherited[:, None, None], recalled)
    return o + recalled


def _entering_state(piece: Piece, transition: Tensor, offset: Tensor) -> Tensor:
    """Chain the earlier pieces' maps, in fp64 so that neither autocast nor TF32 rounds them."""
    earlier = max(piece.mesh.get_local_rank(), 1)  # rank 0 reads its own map, and masks it
    maps = stack_ranks(torch.cat([transition, offset], -1), piece.mesh)[:earlier].double()
    transitions, offsets = maps.split([transition.shape[-1], offset.shape[-1]], -1)
    starts, ends = (x[:earlier, None, None, None, None] for x in (piece.starts, piece.ends))
    transitions = _only(starts > piece.origin, transitions).unbind()
    offsets = _only((ends > piece.origin) & (ends <= piece.start), offsets).unbind()
    state = offsets[0]
    for rank in range(1, earlier):
        state = transitions[rank] @ state + offsets[rank]
    return state


def _only(mask: Tensor, x: Tensor) -> Tensor:
    """`where` with a scalar 0 would have no gradient on meta tensors."""
    return torch.where(mask, x, x.new_zeros(()))
