"""The full-attention layer of the hybrid models."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from gdn_ops._runtime import debug
from gdn_ops._runtime.backend import BACKENDS, Backend
from gdn_ops._runtime.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_choice,
    check_cu_seqlens,
    check_dtype,
    check_finite,
    check_head_dim,
    check_no_grad,
    check_optional_tensors,
    check_rank,
    check_same_device,
    check_same_dtype,
    check_shape,
    check_tensors,
    show_shape,
)
from gdn_ops._runtime.torch_private import mark_static_address
from gdn_ops.attention import gqa_attention
from gdn_ops.attention.cache_write import Scatter, scatter_op
from gdn_ops.attention.ops import choose_attention_backend
from gdn_ops.nn.arguments import check_flags, check_multiple, check_positive
from gdn_ops.nn.conversion import convert_attention
from gdn_ops.nn.kv_cache import KVCache, check_cache, check_cache_indices, locate_tokens
from gdn_ops.nn.norm import RMSNorm


def _rotate(x: Tensor, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    if cos is None or sin is None:
        return x
    width = cos.shape[-1]
    first, second = x[..., : width // 2].float(), x[..., width // 2 : width].float()
    turned = x[..., :width].float() * cos[..., None, :]
    turned = turned + torch.cat([-second, first], -1) * sin[..., None, :]
    return torch.cat([turned.to(x.dtype), x[..., width:]], -1)


class GatedAttention(nn.Module):
    """Causal attention with the parameter names of Qwen3.5's `self_attn`, whose weights it loads::

        q, gate = q_proj(x)
        q, k = rotate(q_norm(q)), rotate(k_norm(k_proj(x)))
        y = o_proj(attention(q, k, v_proj(x)) * sigmoid(gate))

    `forward` is stateless and differentiable. `prefill` and `decode` continue sequences whose keys
    and values lie in a `KVCache`. On a GPU the projections must give bf16 or fp16.

    Args:
        hidden_size: E, the width of the input and the output.
        num_heads, num_kv_heads: H, a multiple of HK, and HK.
        head_dim: D, a multiple of 16 up to 256.
        norm_eps, zero_centered_norm: of the two RMS norms, which may multiply by `1 + weight`.
        norm_per_head: normalise each head, or else all of a token's heads together, as OLMo does.
        output_gate: whether `q_proj` also gives the gate. OLMo and Lara have none.
        backend: handed to every op, except that "cute" means Triton for all but attention.
    """

    norm_per_head = output_gate = True  # what a layer pickled in format 1 means

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int = 256,
        *,
        norm_eps: float = 1e-6,
        zero_centered_norm: bool = True,
        norm_per_head: bool = True,
        output_gate: bool = True,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(
            hidden_size=hidden_size,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
        )
        check_head_dim("head_dim", head_dim)
        check_finite("norm_eps", norm_eps, at_least=0)
        check_multiple("num_heads", num_heads, "num_kv_heads", num_kv_heads)
        check_flags(
            zero_centered_norm=zero_centered_norm,
            norm_per_head=norm_per_head,
            output_gate=output_gate,
        )
        self.norm_per_head, self.output_gate = norm_per_head, output_gate
        self.hidden_size, self.head_dim = hidden_size, head_dim
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads

        def linear(inputs: int, outputs: int) -> nn.Module:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=dtype)

        # Its rows go by head: the query, then any gate.
        self.q_proj = linear(hidden_size, (1 + output_gate) * num_heads * head_dim)
        self.k_proj = linear(hidden_size, num_kv_heads * head_dim)
        self.v_proj = linear(hidden_size, num_kv_heads * head_dim)
        self.o_proj = linear(num_heads * head_dim, hidden_size)
        self.q_norm, self.k_norm = (
            RMSNorm(
                head_dim * (1 if norm_per_head else heads),
                norm_eps,
                zero_centered_weight=zero_centered_norm,
                device=device,
                dtype=dtype,
            )
            for heads in (num_heads, num_kv_heads)
        )
        self.backend = backend

    @classmethod
    def from_transformers(cls, layer: nn.Module, *, backend: Backend = "auto") -> Self:
        """The layer that equals a transformers model's `self_attn`, and shares its parameters.

        It has no dropout. It raises ValueError for a sliding window, for sparse attention, and if
        the two differ on random tokens.
        """
        return convert_attention(cls, layer, backend=backend)

    @property
    def backend(self) -> Backend:
        return self._backend

    @backend.setter
    def backend(self, backend: Backend) -> None:
        check_choice("backend", backend, BACKENDS)
        self._backend = backend
        self._portable_backend: Backend = "triton" if backend == "cute" else backend
        self.q_norm.backend = self.k_norm.backend = self._portable_backend

    def extra_repr(self) -> str:
        return (
            f"heads={self.num_heads}/{self.num_kv_heads}x{self.head_dim}, backend={self.backend!r}"
        )

    def new_cache(self, pages: int, page_size: int, *, dtype: torch.dtype | None = None) -> KVCache:
        """An empty cache with the layer's device and dtype. Under autocast, give its `dtype`."""
        check_positive(pages=pages, page_size=page_size)
        check_choice("dtype", dtype, (None, *FLOAT_DTYPES))
        shape = (pages, page_size, self.num_kv_heads, self.head_dim)
        cache = KVCache(*(self._parameter().new_zeros(shape, dtype=dtype) for _ in range(2)))
        for tensor in (cache.keys, cache.values):
            mark_static_address(tensor)
        return cache

    def forward(
        self, x: Tensor, cos: Tensor | None, sin: Tensor | None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        """Map whole sequences `[B, T, E]` to `[B, T, E]`.

        Args:
            cos, sin: `[B, T, R]`, `[1, T, R]` or `[T, R]`, as transformers' rotary embedding gives
                them. They turn the first R columns of each head, column i with column i + R / 2.
                Both are None for a layer without rotation.
            cu_seqlens: `[N + 1]`. With it, B is 1 and holds N packed sequences.
        """
        self._check_sequences(x, cos, sin, cu_seqlens)
        q, k, v, gate = self._project(x, cos, sin)
        output, _ = gqa_attention(
            q, k, v, causal=True, gate=gate, cu_seqlens=cu_seqlens, backend=self.backend
        )
        return self.o_proj(output.flatten(-2))

    def prefill(
        self,
        x: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        cache: KVCache,
        slots: Tensor,
        start_positions: Tensor,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """As `forward`, but each sequence continues from the cache, and adds its tokens to it.

        Args:
            x: `[B, T, E]`, or an engine's flat `[T, E]` for B = 1. The result has the same shape.
            slots: `[N]`, the one page of each sequence, or `[N, pages]`, its pages in order. A
                negative first page marks padding: it stores nothing and gives zeros.
            start_positions: `[N]`, how many tokens each sequence had before this call.
        """
        if is_flat := isinstance(x, Tensor) and x.dim() == 2:
            x = x[None]
        sequences = self._check_sequences(x, cos, sin, cu_seqlens)
        self._check_state("prefill", x, cache, slots, start_positions, sequences)
        y = self._continue(x, cos, sin, cache, slots, start_positions, cu_seqlens)
        return y[0] if is_flat else y

    def decode(
        self,
        x: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        cache: KVCache,
        slots: Tensor,
        start_positions: Tensor,
    ) -> Tensor:
        """As `prefill`, for one token of each of N sequences.

        Args:
            x: `[N, E]`, `[N, 1, E]` or `[1, N, E]`. The result has the same shape.
            cos, sin: shaped as x, with R for E.
        """
        check_tensors(x=x)
        check_optional_tensors(cos=cos, sin=sin)
        if x.dim() != 2 and (x.dim() != 3 or (x.shape[1] != 1 and x.shape[0] != 1)):
            raise ValueError(
                f"x must have shape [N, E], [N, 1, E] or [1, N, E], got {show_shape(x.shape)}; "
                "use prefill for longer sequences"
            )
        check_shape("x", x, "..., E", (*x.shape[:-1], self.hidden_size))
        if cos is not None and sin is not None:
            check_rank("cos", cos, "N, R" if x.dim() == 2 else "N or 1, 1 or N, R")
            check_shape("cos", cos, "..., R", (*x.shape[:-1], cos.shape[-1]))
            check_shape("sin", sin, "..., R", cos.shape)
            cos, sin = (each.flatten(0, -2)[:, None] for each in (cos, sin))
        tokens = x.flatten(0, -2)[:, None]
        sequences = self._check_sequences(tokens, cos, sin, None)
        self._check_state("decode", x, cache, slots, start_positions, sequences)
        return self._continue(tokens, cos, sin, cache, slots, start_positions, None).view(x.shape)

    def _parameter(self) -> Tensor:
        """One that tells the device and dtype even if the projections are quantised."""
        assert self.k_norm.weight is not None
        return self.k_norm.weight

    def _project(
        self, x: Tensor, cos: Tensor | None, sin: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        q, gate = self.q_proj(x).unflatten(-1, (self.num_heads, -1)), None
        if self.output_gate:
            q, gate = q.unflatten(-1, (2, self.head_dim)).unbind(-2)
        shape = (self.num_kv_heads, self.head_dim)
        k, v = self.k_proj(x).unflatten(-1, shape), self.v_proj(x).unflatten(-1, shape)
        if self.norm_per_head:
            q, k = self.q_norm(q), self.k_norm(k)
        else:
            q, k = (
                self.q_norm(q.flatten(-2)).view(q.shape),
                self.k_norm(k.flatten(-2)).view(k.shape),
            )
        return _rotate(q, cos, sin), _rotate(k, cos, sin), v, gate

    def _continue(
        self,
        x: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        cache: KVCache,
        slots: Tensor,
        starts: Tensor,
        cu_seqlens: Tensor | None,
    ) -> Tensor:
        table = slots[:, None] if slots.dim() == 1 else slots
        if debug.is_checking(slots, self.backend):
            check_cache_indices(cache, table, starts, cu_seqlens, x.shape[1])
        if slots.shape[0] == 0:
            return torch.zeros_like(x)
        with torch.no_grad():
            q, k, v, gate = self._project(x, cos, sin)
            check_same_dtype("cache.keys", cache.keys, "the projections", k)
            if not torch.compiler.is_compiling():  # else its error comes before anything runs
                choose_attention_backend(self.backend, q, cache.keys, table)
            places, lengths = locate_tokens(cache, table, starts, cu_seqlens, x.shape[1])
            for new, stored in ((k, cache.keys), (v, cache.values)):
                scatter_op(
                    Scatter(new.flatten(0, 1), stored.flatten(0, 1), places, self._portable_backend)
                )
            output, _ = gqa_attention(
                q,
                cache.keys,
                cache.values,
                causal=True,
                gate=gate,
                cu_seqlens=cu_seqlens,
                key_lengths=lengths,
                page_table=table,
                backend=self.backend,
            )
            return self.o_proj(output.flatten(-2))

    def _check_sequences(
        self, x: Tensor, cos: Tensor | None, sin: Tensor | None, cu_seqlens: Tensor | None
    ) -> int:
        """Return their number."""
        check_tensors(x=x)
        check_optional_tensors(cu_seqlens=cu_seqlens)
        check_rank("x", x, "B, T, E")
        batch, tokens, _ = x.shape
        check_shape("x", x, "B, T, E", (batch, tokens, self.hidden_size))
        check_dtype("x", x)
        if cos is not None or sin is not None:
            self._check_rotation(cos, sin, batch, tokens)
        check_same_device(
            "the layer", self._parameter(), x=x, cos=cos, sin=sin, cu_seqlens=cu_seqlens
        )
        return check_cu_seqlens(cu_seqlens, batch)

    def _check_rotation(self, cos: Any, sin: Any, batch: int, tokens: int) -> None:
        check_tensors(cos=cos, sin=sin)
        if cos.dim() == 2:
            check_shape("cos", cos, "T, R", (tokens, cos.shape[1]))
        else:
            check_rank("cos", cos, "B, T, R")
            rows = 1 if cos.shape[0] == 1 else batch
            check_shape("cos", cos, "B, T, R", (rows, tokens, cos.shape[2]))
        check_shape("sin", sin, "..., R", cos.shape)
        if cos.shape[-1] % 2 != 0 or cos.shape[-1] > self.head_dim:
            raise ValueError(
                f"cos must have an even last size of at most the head size, {self.head_dim}, "
                f"got {int(cos.shape[-1])}"
            )
        check_dtype("cos", cos)
        check_dtype("sin", sin)

    def _check_state(
        self, method: str, x: Tensor, cache: KVCache, slots: Tensor, starts: Tensor, sequences: int
    ) -> None:
        check_cache(cache, self.num_kv_heads, self.head_dim)
        check_tensors(slots=slots, start_positions=starts)
        if slots.dim() == 2 and slots.shape[1] > 0:
            check_shape("slots", slots, "N, pages", (sequences, slots.shape[1]))
        else:
            check_shape("slots", slots, "N", (sequences,))
        check_shape("start_positions", starts, "N", (sequences,))
        check_dtype("slots", slots, INDEX_DTYPES)
        check_dtype("start_positions", starts, INDEX_DTYPES)
        stored = {"cache.keys": cache.keys, "cache.values": cache.values}
        check_same_device(
            "the layer", self._parameter(), slots=slots, start_positions=starts, **stored
        )
        named = {"x": x, **stored}
        check_no_grad(f"GatedAttention.{method}", "GatedAttention.forward", named, named.values())
