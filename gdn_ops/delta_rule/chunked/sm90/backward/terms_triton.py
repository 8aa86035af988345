"""What the Hopper backward leaves for the gates' gradients: rows of a number for each token.

The terms are those of `inter_gradients_triton` and `intra_gradients_triton`, some in parts.
"""

import triton
import triton.language as tl

AS_READER_ROW = tl.constexpr(0)  # a part from each warp group; it includes ENTERING
OWN_ROW = tl.constexpr(2)
WRITE_SCALE_ROW = tl.constexpr(3)
LEAVING_ROW = tl.constexpr(4)
ACROSS_ROW = tl.constexpr(5)  # the row's entries are its parts
AS_WRITER_ROW = tl.constexpr(6)  # a part from each warp
HOPPER_TERMS = tl.constexpr(14)


@triton.jit
def load_hopper_terms(terms: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    terms += chunk * (HOPPER_TERMS * CHUNK) + tl.arange(0, CHUNK)[:, None]
    as_reader = tl.load(terms + AS_READER_ROW * CHUNK) + tl.load(
        terms + (AS_READER_ROW + 1) * CHUNK
    )
    as_writer = tl.load(terms + AS_WRITER_ROW * CHUNK)
    for row in tl.static_range(AS_WRITER_ROW + 1, HOPPER_TERMS):
        as_writer += tl.load(terms + row * CHUNK)
    own, write_scale = tl.load(terms + OWN_ROW * CHUNK), tl.load(terms + WRITE_SCALE_ROW * CHUNK)
    leaving, across = tl.load(terms + LEAVING_ROW * CHUNK), tl.load(terms + ACROSS_ROW * CHUNK)
    return as_reader, as_writer, own, write_scale, leaving, tl.sum(across, 0)
