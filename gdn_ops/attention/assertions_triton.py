"""Device-side assertions of attention's indices, with the rules of `Attention.check`.

They are a launch of their own, since ptxas serializes the wgmma of a kernel that has a call.
"""

import triton
import triton.language as tl
from torch import Tensor

from gdn_ops._device.triton.sequences import assert_cu_seqlens
from gdn_ops._runtime.replay import Launch
from gdn_ops.attention.arguments import INDICES, Attention


@triton.jit(
    debug=True,
    do_not_specialize=["sequences", "tokens", "capacity", "page_size", "pages", "width"],
    do_not_specialize_on_alignment=list(INDICES),
)
def assert_indices_kernel(
    cu_seqlens: tl.tensor,
    cu_seqlens_k: tl.tensor,
    key_lengths: tl.tensor,
    key_starts: tl.tensor,
    page_table: tl.tensor,
    scratch: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    page_size: tl.tensor,
    pages: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    n = tl.program_id(0)
    if cu_seqlens is not None:
        assert_cu_seqlens(cu_seqlens, sequences, tokens, n, sequences)
    if cu_seqlens_k is not None:
        assert_cu_seqlens(cu_seqlens_k, sequences, capacity, n, sequences, OF_KEYS=True)
    if key_starts is not None:
        start = tl.load(key_starts + n)
        tl.device_assert((start >= 0) & (start <= capacity), "key_starts must lie in the cache")
    if key_lengths is not None:
        length = tl.load(key_lengths + n)
        tl.device_assert((length >= 0) & (length <= capacity), "key_lengths must fit in the cache")
    if page_table is not None:
        for first in range(0, width, BLOCK):
            columns = (first + tl.arange(0, BLOCK)).to(tl.int64)
            page = tl.load(page_table + n.to(tl.int64) * width + columns, columns < width, 0)
            is_right = (columns * page_size >= length) | ((page >= 0) & (page < pages))
            tl.device_assert(is_right, "page_table must name pages of k wherever it holds keys")
    if scratch is not None:
        tl.store(scratch, 0.0, n == 0)


def launch_assertions(call: Attention, scratch: Tensor | None, launch: Launch) -> None:
    """A tracer drops a kernel that writes nothing, so it gets `scratch` that a later one takes."""
    indices = [getattr(call, name) for name in INDICES]
    if all(x is None for x in indices):
        return
    pages, page_size = call.k.shape[:2]
    width = 1 if call.page_table is None else call.page_table.shape[1]
    sizes = (call.sequences, call.q.shape[1], call.capacity, page_size, pages, width)
    launch.triton(assert_indices_kernel, (call.sequences,), *indices, scratch, *sizes, BLOCK=1024)
