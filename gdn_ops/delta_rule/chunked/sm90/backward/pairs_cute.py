"""Weighs the products between a chunk's tokens, as `intra_gradients_triton` does."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute.ptx import exp2, select
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward.fragments_cute import load_columns, load_rows, own_row
from gdn_ops.delta_rule.chunked.sm90.backward.l2norm_cute import after_rescaling
from gdn_ops.delta_rule.chunked.sm90.backward.variant import Variant
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import Seat


class PairSums(NamedTuple):
    as_reader: list[Float32]  # the thread's parts, for its two rows
    diagonal: list[Float32]  # likewise: OWN in the first group, WRITE_SCALE in the second
    as_writer: list[Float32]  # the warp's parts, for tokens 2 lane and 2 lane + 1


def _sum_columns(lane: Int32, sums: list[Float32]) -> list[Float32]:
    """Over the warp's rows. At each level a lane passes on half of its columns."""
    for distance in (16, 8, 4):
        is_upper, half = (lane & distance) != 0, len(sums) // 2
        sums = [
            select(is_upper, upper, lower)
            + cute.arch.shuffle_sync_bfly(select(is_upper, lower, upper), distance)
            for lower, upper in zip(sums[:half], sums[half:], strict=True)
        ]
    return sums


def _weights(variant: Variant, seat: Seat, row_factors: list[Float32]) -> list[Float32]:
    """The decay and both factors of each entry. Above the diagonal they may overflow."""
    running = shared.factors(seat) + shared.RUNNING
    rows, columns = load_rows(seat, running), load_columns(seat, running)
    weights = [exp2(rows[i // 2 % 2] - x) * row_factors[i // 2 % 2] for i, x in enumerate(columns)]
    if not variant.l2norm_qk:
        return weights
    keys = after_rescaling(variant, load_columns(seat, shared.factors(seat) + shared.KEY_FACTOR))
    return [x * key for x, key in zip(weights, keys, strict=True)]


def weigh_pairs(
    variant: Variant,
    seat: Seat,
    slopes: cute.Tensor,
    overlaps: cute.Tensor,
    row_factors: list[Float32],
) -> PairSums:
    """Await two products, and turn `slopes` into the gradient of `overlaps`.

    They are `do u.T` and `q k.T` in the first group, and `dv u.T` and `k k.T` in the second, where
    the diagonal has no gradient.
    """
    factors, zero = shared.factors(seat), Float32(0.0)
    diagonal = own_row(seat) - 2 * (seat.lane & 3)  # from the thread's first column
    last = diagonal - seat.group
    as_reader, as_writer = [zero] * 2, [zero] * 16
    own_slopes, own_pairs = [zero] * 2, [zero] * 2
    strengths = load_columns(seat, factors + shared.STRENGTH)
    weights = _weights(variant, seat, row_factors)
    warpgroup.wait_group(0)
    for block in range(4):
        entries = zip(elements(slopes, 8 * block, 8), elements(overlaps, 8 * block, 8), strict=True)
        for i, (slope, overlap) in enumerate(entries):
            right, half = i // 4, i // 2 % 2
            column = 16 * block + 8 * (right - half) + i % 2
            weight, strength = weights[8 * block + i], strengths[8 * block + i]
            weighted = select(last >= column, slope * weight, 0.0)
            pair = weighted * overlap
            if right == half:
                is_own = diagonal == column
                own_slopes[half] = select(is_own, slope, own_slopes[half])
                own_pairs[half] = select(is_own, pair, own_pairs[half])
                pair = select(is_own, zero, pair)
            as_reader[half] += pair * strength
            index = 4 * block + 2 * right + i % 2
            as_writer[index] = pair if half == 0 else as_writer[index] + pair
            assign(slopes, [weighted * strength], 8 * block + i)
    own = [select(seat.group == 0, *both) for both in zip(own_pairs, own_slopes, strict=True)]
    return PairSums(as_reader, own, _sum_columns(seat.lane, as_writer))
