"""The public function of grouped-query attention."""

from torch import Tensor

from gdn_ops._runtime.backend import Backend
from gdn_ops.attention.arguments import Attention
from gdn_ops.attention.ops import attention_op


def gqa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    gate: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Grouped-query softmax attention, for training, prefill and decode. Differentiable.

    Per sequence and query head h, with the keys and values of head `h // (H // HK)`::

        scores = scale * q @ k.T
        output = softmax(scores) @ v * sigmoid(gate)
        lse = logsumexp(scores)

    A query that sees no key gives zeros and -inf. What lies outside a sequence's keys, NaN
    included, has no effect. All indices are int32 or int64, and are read on the device.

    Args:
        q: `[B, T, H, D]`, in bf16 or fp16; the reference also takes fp32. D is a multiple of 16
            up to 256.
        k, v: `[B, S, HK, D]`, of the same dtype; H is a multiple of HK. With `key_lengths` or
            `key_starts` they are a cache `[N, S, HK, D]`, and with `page_table` a pool of pages
            `[P, page size, HK, D]`.
        causal: a sequence's last query sees all its keys, and each earlier query one fewer.
        scale: positive; `D ** -0.5` if None.
        gate: the logits of an output gate, shaped and typed as q.
        cu_seqlens: `[N + 1]`, the boundaries of N sequences of queries packed into B = 1. Rows
            outside them see no key. Without it N = B.
        cu_seqlens_k: `[N + 1]`, the boundaries of packed keys, if they differ from the queries'.
        key_lengths: `[N]`: a sequence's keys end before this position of the cache.
        key_starts: `[N]`: they begin at this position, as after left padding. Not with pages.
        page_table: `[N, pages]`, each sequence's pages in order. It needs `key_lengths`.
        backend: "auto", "triton", "reference", or "cute" for the Hopper kernels.

    Returns:
        The output, shaped and typed as q, and the fp32 log-sum-exp `[B, H, T]`, which takes no
        gradient.
    """
    indices = (cu_seqlens, cu_seqlens_k, key_lengths, key_starts, page_table)
    return attention_op(Attention(q, k, v, gate, *indices, scale, causal, backend))
