"""One chunk of a scan, either way, for a warp group that holds 64 columns of the state.

The formulas are those of `steps_triton`. As there, everything is held transposed, so
that the state and all that derives from it is a left operand in registers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute.ptx import (
    load_matrices,
    load_shared,
    multiply_here,
    pack,
    part_pairs,
    split,
    store_matrices,
    unpack,
)
from gdn_ops._device.cute.tiles import TILE_BYTES, assign, elements, new_product, start_product
from gdn_ops.delta_rule.chunked.sm90.backward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.backward.fragments_cute import load_columns
from gdn_ops.delta_rule.chunked.sm90.backward.shared_cute import Stage
from gdn_ops.delta_rule.chunked.sm90.forward.shared_cute import Seat, own_rows, own_transposed_rows
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM

Parts = list[list[Int32]]


@dataclasses.dataclass(frozen=True)
class Step:
    """Plain Python that unrolls as it is traced."""

    seat: Seat
    stage: Stage
    dtype: Any
    parts: int  # of each operand: 2 in a split chunk
    is_silent: Boolean
    snapshot: Int32  # where the state goes as it comes in, unless the step is silent
    results: Int32  # and where u or dv goes
    hand_over: Callable[[], None]  # called when both are there, under the last product

    def forwards(self, state: cute.Tensor) -> None:
        values, gains = unpack(self._values(), self.dtype), self._gains(shared.KEY_GAIN)
        recalled = self._recall(state)
        self._keep_and_decay(state)
        warpgroup.wait_group(0)

        known = zip(values, elements(recalled), gains, strict=True)
        residual = self._split([value - x * gain for value, x, gain in known])
        corrections = self._times_triangle(residual, 0, transposed=True)
        gains = self._gains(shared.CARRY_GAIN)
        warpgroup.wait_group(0)
        self._finish(state, corrections, gains)

    def backwards(self, d_state: cute.Tensor) -> None:
        # Loads come first: while products run, one takes over 100 cycles.
        d_outputs, query_gains = self._values(), self._gains(shared.QUERY_GAIN)
        carry_gains = self._gains(shared.CARRY_GAIN)
        recalled = self._recall(d_state)
        direct = self._times_triangle([d_outputs], 1, transposed=False)
        self._keep_and_decay(d_state)
        read = _times(unpack(d_outputs, self.dtype), query_gains)
        self._start_update(d_state, read, self.stage.queries)
        warpgroup.wait_group(1)

        paths = zip(elements(direct), elements(recalled), carry_gains, strict=True)
        d_corrections = self._split([first + x * gain for first, x, gain in paths])
        d_values = self._times_triangle(d_corrections, 0, transposed=False)
        gains = [-gain for gain in self._gains(shared.KEY_GAIN)]
        warpgroup.wait_group(0)
        if self.parts > 1:
            shared.hand_over()  # dv takes the room of the low parts
        self._finish(d_state, d_values, gains)

    def _recall(self, state: cute.Tensor) -> cute.Tensor:
        """Start k S."""
        recalled, operands = new_product(), self._split(elements(state))
        warpgroup.fence()
        for part, left in enumerate(operands):
            start_product(recalled, left, self.stage.keys, self.dtype, columns=DIM, add=part > 0)
        warpgroup.commit_group()
        if self.parts > 1:  # which leave no registers for anything else
            warpgroup.wait_group(0)
        return recalled

    def _keep_and_decay(self, state: cute.Tensor) -> None:
        half = self.snapshot + self.seat.group * shared.ROWS_BYTES
        for step in range(DIM // 16):
            words = pack(elements(state, 8 * step, 8), self.dtype)
            store_matrices(own_rows(self.seat, half, step), words, only_if=~self.is_silent)
        gain = load_shared(self.stage.gains + shared.STATE_GAIN, Float32)[0]
        assign(state, [multiply_here(x, gain) for x in elements(state)])

    def _times_triangle(self, parts: Parts, which: int, transposed: bool) -> cute.Tensor:
        """Start a product with the inverse (0) or the scores (1)."""
        total = new_product()
        tiles = [self.stage.inverse + which * TILE_BYTES, shared.low_triangles(self.seat)[which]]
        pairs = [(i, j) for i, j in part_pairs(self.parts) if i < len(parts)]
        warpgroup.fence()
        for count, (i, j) in enumerate(pairs):
            flipped = transposed != (j == 1)
            start_product(total, parts[i], tiles[j], self.dtype, transposed=flipped, add=count > 0)
        warpgroup.commit_group()
        return total

    def _start_update(self, state: cute.Tensor, entries: list[Float32], rows: Int32) -> None:
        operands = self._split(entries)
        warpgroup.fence()
        for left in operands:
            start_product(state, left, rows, self.dtype, columns=DIM, transposed=False, add=True)
        warpgroup.commit_group()

    def _finish(self, state: cute.Tensor, results: cute.Tensor, gains: list[Float32]) -> None:
        self._start_update(state, _times(elements(results), gains), self.stage.keys)
        for block in range(4):
            address = own_transposed_rows(self.seat, self._half_of(self.results), block)
            words = pack(elements(results, 8 * block, 8), self.dtype)
            store_matrices(address, words, transposed=True, only_if=~self.is_silent)
        self.hand_over()
        warpgroup.wait_group(0)

    def _split(self, entries: list[Float32]) -> Parts:
        return split(entries, self.dtype, self.parts)

    def _half_of(self, rows: Int32) -> Int32:
        return rows + self.seat.group * TILE_BYTES

    def _values(self) -> list[Int32]:
        half = self._half_of(self.stage.values)
        addresses = [own_transposed_rows(self.seat, half, block) for block in range(4)]
        return [word for address in addresses for word in load_matrices(address, transposed=True)]

    def _gains(self, vector: int) -> list[Float32]:
        return load_columns(self.seat, self.stage.gains + vector)


def _times(xs: list[Float32], ys: list[Float32]) -> list[Float32]:
    return [x * y for x, y in zip(xs, ys, strict=True)]
