"""One chunk of the scan, for a consumer, which holds 64 columns of the state.

The formulas are those of `steps_triton.forward_step`. As there, everything is held transposed, so
that the state and all that derives from it is an A operand in registers.

ptxas keeps the first 24 registers from wgmma, and serialises all of a kernel's MMAs if any lacks
room. A consumer's registers hold the state, two more accumulators and 16 words of an operand.
"""

import dataclasses
import functools
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Constexpr, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import transposed_matrix_address
from gdn_ops._device.cute.ptx import Parts, pack, split, unpack
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import assign, elements, make_accumulator, wgmma
from gdn_ops.delta_rule.chunked.sm90.forward import smem_cute as smem
from gdn_ops.delta_rule.chunked.steps_triton import LARGEST_EXPONENT, MOST_HALVINGS


@cute.jit
def _update_if(condition: Boolean, state: cute.Tensor, update: Constexpr) -> None:
    if condition:
        update(state)


def fp16_halvings(state: cute.Tensor) -> Int32:
    """As `steps_triton.fp16_state_scale`, for all of a warp's columns together."""
    largest = Float32(0.0)
    for x in elements(state):
        text = "{.reg .f32 x; abs.f32 x, $2; max.f32 $0, $1, x;}"
        (largest,) = ptx.asm(text, [Float32], largest, x, pure=True)
    text = "{.reg .b32 x; mov.b32 x, $1; redux.sync.max.s32 $0, x, 0xffffffff;}"
    exponent = (ptx.asm(text, [Int32], largest)[0] >> 23) - 127
    return Int32(
        cutlass.min(cutlass.max(exponent - LARGEST_EXPONENT.value, 0), MOST_HALVINGS.value)
    )


def times_power(values: list[Float32], exponent: Int32 | None, sign: int) -> list[Float32]:
    """`values` times 2^(sign exponent), or as they are for None."""
    if exponent is None:
        return values
    power = ptx.widen((127 + sign * exponent) << 23, torch.float32)
    return [x * power for x in values]


@dataclasses.dataclass(frozen=True)
class Step:
    """Plain Python that unrolls as it is traced."""

    thread: ThreadCoords
    iteration: Int32
    dtype: Any
    has_output: bool
    halvings: Int32 | None  # by which the state is held smaller than it is, in fp16
    gain: Float32  # the state's

    def advance(self, state: cute.Tensor, is_short: Boolean) -> None:
        """`is_short` gives the update more than 16 bits, for a state that this chunk alone made."""
        k_state, output = self._mma_state_and_decay(state, parts=1)
        residual = [x for block in range(4) for x in self._residual(k_state, block)]
        corrections, inverse = make_accumulator(), smem.inverse(self.thread, self.iteration)
        self._mma(corrections, self._operands(residual, 1), inverse, accumulate=False)
        self._scale_q_state(output)
        warpgroup.wait_group(0)

        _update_if(is_short, state, functools.partial(self._add_low_update, corrections))
        if self.has_output:
            scores = smem.scores(self.thread, self.iteration)
            self._mma(output, self._operands(elements(corrections), 1), scores)
        carried = [x for block in range(4) for x in self._carried(corrections, block)]
        self._mma_update(state, self._operands(carried, 1))
        if self.has_output:
            warpgroup.wait_group(1)
        self._epilogue(output)
        warpgroup.wait_group(0)

    def advance_split(self, state: cute.Tensor) -> None:
        """The same with two parts of every operand, in pieces that fit in the registers."""
        k_state, output = self._mma_state_and_decay(state, parts=2)
        corrections = self._split_corrections(k_state)
        self._scale_q_state(output)
        for block in range(4):
            if self.has_output:
                written = self._operands(elements(corrections, 8 * block, 8), 2)
                self._mma(output, written, smem.scores(self.thread, self.iteration), block)
                warpgroup.wait_group(0)
            self._mma_update(state, self._operands(self._carried(corrections, block), 2), block)
            warpgroup.wait_group(0)
        self._epilogue(output)

    def _mma_state_and_decay(
        self, state: cute.Tensor, parts: int
    ) -> tuple[cute.Tensor, cute.Tensor]:
        """k S, and q S if it is wanted."""
        thread, iteration = self.thread, self.iteration
        k_state, output = make_accumulator(), make_accumulator()
        mmas = [(k_state, smem.keys(thread, iteration)), (output, smem.queries(thread, iteration))]
        smem.wait_for_turn(thread)
        self._mma_state(state, mmas if self.has_output else mmas[:1], parts)
        smem.pass_turn(thread)
        assign(state, [ptx.volatile_mul(x, self.gain) for x in elements(state)])
        warpgroup.wait_group(0)
        return k_state, output

    def _add_low_update(self, corrections: cute.Tensor, state: cute.Tensor) -> None:
        """What rounding the update's operand is about to lose."""
        low = []
        for block in range(4):
            low += self._operands(self._carried(corrections, block), 2)[1]
        self._mma_update(state, [low])
        warpgroup.wait_group(0)

    def _split_corrections(self, k_state: cute.Tensor) -> cute.Tensor:
        """The residual's high part waits in the place of the values."""
        corrections, inverse = make_accumulator(), smem.inverse(self.thread, self.iteration)
        low = []
        for block in range(4):
            high_words, low_words = split(self._residual(k_state, block), self.dtype, 2)
            ptx.stmatrix(self._own_values(block), high_words, transposed=True)
            low += low_words
        self._mma(corrections, [low], inverse, accumulate=False)
        warpgroup.wait_group(0)
        cute.arch.sync_warp()
        high = [x for i in range(4) for x in ptx.ldmatrix(self._own_values(i), transposed=True)]
        for triangle in reversed(inverse):
            self._mma(corrections, [high], [triangle])
        warpgroup.wait_group(0)
        return corrections

    def _mma_state(
        self, state: cute.Tensor, mmas: list[tuple[cute.Tensor, Int32]], parts: int
    ) -> None:
        """Issue the state's MMAs, rounding one piece of it while another is multiplied."""
        blocks = pieces = 2 // parts  # of 16 keys in a piece, and pieces in registers at once
        for block in range(0, cute.size(state) // 8, blocks):
            if block >= pieces * blocks:
                warpgroup.wait_group(pieces - 1)
            operands = self._operands(elements(state, 8 * block, 8 * blocks), parts)
            warpgroup.fence()
            for acc, matrix in mmas:
                for part, a in enumerate(operands):
                    accumulate = block > 0 or part > 0
                    wgmma(
                        acc,
                        a,
                        matrix,
                        self.dtype,
                        accumulate=accumulate,
                        first_k_step=block,
                    )
            warpgroup.commit_group()

    def _mma(
        self,
        acc: cute.Tensor,
        operands: Parts,
        triangle: list[Int32],
        first_block: int = 0,
        accumulate: bool = True,
    ) -> None:
        warpgroup.fence()
        for i, j in ptx.part_pairs(len(operands)):
            wgmma(
                acc,
                operands[i],
                triangle[j],
                self.dtype,
                accumulate=accumulate,
                first_k_step=first_block,
            )
            accumulate = True
        warpgroup.commit_group()

    def _mma_update(self, state: cute.Tensor, operands: Parts, first_block: int = 0) -> None:
        keys = smem.keys(self.thread, self.iteration)
        K = 2 * cute.size(state)
        options: dict[str, Any] = {"columns": K, "transposed": False, "accumulate": True}
        warpgroup.fence()
        for a in operands:
            wgmma(state, a, keys, self.dtype, first_k_step=first_block, **options)
        warpgroup.commit_group()

    def _operands(self, entries: list[Float32], parts: int) -> Parts:
        return split(entries, self.dtype, parts)

    def _scale_q_state(self, output: cute.Tensor) -> None:
        for block in range(4 if self.has_output else 0):
            assign(output, self._scaled(output, smem.QUERY_GAIN, block), 8 * block)

    def _carried(self, corrections: cute.Tensor, block: int) -> list[Float32]:
        return self._scaled(corrections, smem.CARRY_GAIN, block)

    def _epilogue(self, output: cute.Tensor) -> None:
        for block in range(4 if self.has_output else 0):
            words = pack(times_power(elements(output, 8 * block, 8), self.halvings, 1), self.dtype)
            ptx.stmatrix(self._own_values(block), words, transposed=True)

    def _scaled(self, acc: cute.Tensor, gain: int, block: int) -> list[Float32]:
        gains = smem.load_vector(self.thread, self.iteration, gain, block)
        return [x * gains[i // 4 * 2 + i % 2] for i, x in enumerate(elements(acc, 8 * block, 8))]

    def _residual(self, k_state: cute.Tensor, block: int) -> list[Float32]:
        values = unpack(ptx.ldmatrix(self._own_values(block), transposed=True), self.dtype)
        values = times_power(values, self.halvings, -1)
        known = self._scaled(k_state, smem.KEY_GAIN, block)
        return [value - x for value, x in zip(values, known, strict=True)]

    def _own_values(self, block: int) -> Int32:
        values = smem.values(self.thread, self.iteration, self.thread.warp_group)
        return transposed_matrix_address(self.thread, values, block)
