"""One chunk of the serial pass, for a warp group that holds 64 columns of the state.

The formulas are those of `steps_triton.forward_step`. As there, everything is held
transposed, so that the state and all that derives from it is a left operand in registers.

ptxas keeps the first 24 registers from wgmma, and runs all of a kernel's products one at a time if
any lacks room. A scanner's hold the state, two products and 16 words of an operand.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute.fragments import own_transposed_rows
from gdn_ops._device.cute.ptx import (
    Parts,
    load_matrices,
    load_shared,
    multiply_here,
    pack,
    part_pairs,
    split,
    store_matrices,
    unpack,
)
from gdn_ops._device.cute.threads import Seat
from gdn_ops._device.cute.tiles import assign, elements, new_product, start_product
from gdn_ops.delta_rule.chunked.sm90.forward import shared_cute as shared
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM


@cute.jit
def _update_if(condition: Boolean, state: cute.Tensor, update: Constexpr) -> None:
    if condition:
        update(state)


@dataclasses.dataclass(frozen=True)
class Step:
    """Plain Python that unrolls as it is traced. The hooks run where a product hides them."""

    seat: Seat
    turn: Int32
    values: Int32  # their tile, which the output takes over
    dtype: Any
    reads_out: bool
    await_values: Callable[[], None]
    request_values: Callable[[], None]  # of the next chunk
    release_values: Callable[[], None]

    def advance(self, state: cute.Tensor, is_short: Boolean) -> None:
        """`is_short` gives the update more than 16 bits, for a state that this chunk alone made."""
        recalled, output = self._read_and_decay(state, parts=1)
        residual = [x for block in range(4) for x in self._residual(recalled, block)]
        corrections, inverse = new_product(), shared.inverse(self.seat, self.turn)
        self._start(corrections, self._operands(residual, 1), inverse, add=False)
        self._weigh_reading(output)
        warpgroup.wait_group(0)

        _update_if(is_short, state, functools.partial(self._add_low_update, corrections))
        if self.reads_out:
            scores = shared.scores(self.seat, self.turn)
            self._start(output, self._operands(elements(corrections), 1), scores)
        carried = [x for block in range(4) for x in self._carried(corrections, block)]
        self._start_update(state, self._operands(carried, 1))
        if self.reads_out:
            warpgroup.wait_group(1)
        self._stage(output)
        warpgroup.wait_group(0)

    def advance_split(self, state: cute.Tensor) -> None:
        """The same with two parts of every operand, in pieces that fit in the registers."""
        recalled, output = self._read_and_decay(state, parts=2)
        corrections = self._split_corrections(recalled)
        self._weigh_reading(output)
        for block in range(4):
            if self.reads_out:
                written = self._operands(elements(corrections, 8 * block, 8), 2)
                self._start(output, written, shared.scores(self.seat, self.turn), block)
                warpgroup.wait_group(0)
            self._start_update(state, self._operands(self._carried(corrections, block), 2), block)
            warpgroup.wait_group(0)
        self._stage(output)

    def _read_and_decay(self, state: cute.Tensor, parts: int) -> tuple[cute.Tensor, cute.Tensor]:
        """k S, and q S if it is wanted."""
        seat, turn, recalled, output = self.seat, self.turn, new_product(), new_product()
        readings = [(recalled, shared.keys(seat, turn)), (output, shared.queries(seat, turn))]
        self._read_state(state, readings if self.reads_out else readings[:1], parts)
        self.request_values()
        self.await_values()
        gain = load_shared(shared.vectors(seat, turn) + shared.STATE_GAIN, Float32)[0]
        assign(state, [multiply_here(x, gain) for x in elements(state)])
        warpgroup.wait_group(0)
        return recalled, output

    def _add_low_update(self, corrections: cute.Tensor, state: cute.Tensor) -> None:
        """What rounding the update's operand is about to lose."""
        low = []
        for block in range(4):
            low += self._operands(self._carried(corrections, block), 2)[1]
        self._start_update(state, [low])
        warpgroup.wait_group(0)

    def _split_corrections(self, recalled: cute.Tensor) -> cute.Tensor:
        """The residual's high part waits in the place of the values."""
        corrections, inverse = new_product(), shared.inverse(self.seat, self.turn)
        low = []
        for block in range(4):
            high_words, low_words = split(self._residual(recalled, block), self.dtype, 2)
            store_matrices(self._own_values(block), high_words, transposed=True)
            low += low_words
        self._start(corrections, [low], inverse, add=False)
        warpgroup.wait_group(0)
        cute.arch.sync_warp()
        high = [x for i in range(4) for x in load_matrices(self._own_values(i), transposed=True)]
        for triangle in reversed(inverse):
            self._start(corrections, [high], [triangle])
        warpgroup.wait_group(0)
        return corrections

    def _read_state(
        self, state: cute.Tensor, readings: list[tuple[cute.Tensor, Int32]], parts: int
    ) -> None:
        """Start the state's products, rounding one piece of it while another is multiplied."""
        blocks = pieces = 2 // parts  # of 16 keys in a piece, and pieces in registers at once
        for block in range(0, DIM // 16, blocks):
            if block >= pieces * blocks:
                warpgroup.wait_group(pieces - 1)
            operands = self._operands(elements(state, 8 * block, 8 * blocks), parts)
            warpgroup.fence()
            for total, matrix in readings:
                for part, left in enumerate(operands):
                    add = block > 0 or part > 0
                    start_product(total, left, matrix, self.dtype, columns=DIM, add=add, skip=block)
            warpgroup.commit_group()

    def _start(
        self,
        total: cute.Tensor,
        operands: Parts,
        triangle: list[Int32],
        first_block: int = 0,
        add: bool = True,
    ) -> None:
        warpgroup.fence()
        for i, j in part_pairs(len(operands)):
            start_product(total, operands[i], triangle[j], self.dtype, add=add, skip=first_block)
            add = True
        warpgroup.commit_group()

    def _start_update(self, state: cute.Tensor, operands: Parts, first_block: int = 0) -> None:
        keys = shared.keys(self.seat, self.turn)
        options: dict[str, Any] = {"columns": DIM, "transposed": False, "add": True}
        warpgroup.fence()
        for left in operands:
            start_product(state, left, keys, self.dtype, skip=first_block, **options)
        warpgroup.commit_group()

    def _operands(self, entries: list[Float32], parts: int) -> Parts:
        return split(entries, self.dtype, parts)

    def _weigh_reading(self, output: cute.Tensor) -> None:
        for block in range(4 if self.reads_out else 0):
            assign(output, self._scaled(output, shared.QUERY_GAIN, block), 8 * block)

    def _carried(self, corrections: cute.Tensor, block: int) -> list[Float32]:
        return self._scaled(corrections, shared.CARRY_GAIN, block)

    def _stage(self, output: cute.Tensor) -> None:
        for block in range(4 if self.reads_out else 0):
            words = pack(elements(output, 8 * block, 8), self.dtype)
            store_matrices(self._own_values(block), words, transposed=True)
        self.release_values()

    def _scaled(self, product: cute.Tensor, gain: int, block: int) -> list[Float32]:
        gains = shared.own_columns(self.seat, self.turn, gain, block)
        return [
            x * gains[i // 4 * 2 + i % 2] for i, x in enumerate(elements(product, 8 * block, 8))
        ]

    def _residual(self, recalled: cute.Tensor, block: int) -> list[Float32]:
        values = unpack(load_matrices(self._own_values(block), transposed=True), self.dtype)
        known = self._scaled(recalled, shared.KEY_GAIN, block)
        return [value - x for value, x in zip(values, known, strict=True)]

    def _own_values(self, block: int) -> Int32:
        return own_transposed_rows(self.seat, self.values, block)
