"""One chunk of either scan, for a consumer, with the formulas of `channels.steps_triton`."""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Int32
from cutlass.cute.nvgpu import warpgroup

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.fragments import store_fragment
from gdn_ops._device.cute.ptx import pack, split, unpack
from gdn_ops._device.cute.tiles import TILE_BYTES, assign, elements, make_accumulator, wgmma
from gdn_ops.delta_rule.chunked.sm90.channels import variant as record
from gdn_ops.delta_rule.chunked.sm90.channels.backward import smem_cute as smem
from gdn_ops.delta_rule.chunked.sm90.channels.scan_cute import Stage, Step
from gdn_ops.delta_rule.chunked.sm90.forward.variant import DIM

_ROWS_BY_TOKEN = {"columns": DIM, "transposed": False}


def _mma(acc: cute.Tensor, words: list[Int32], matrix: Int32, **options: Any) -> None:
    warpgroup.fence()
    wgmma(acc, words, matrix, BFloat16, **{"accumulate": True, **options})
    warpgroup.commit_group()


class ScanStep(Step):
    """Its result goes to the call's output. `send` stores the state once that is staged."""

    @property
    def values(self) -> Int32:
        return self.stage.address + smem.VALUES + self.thread.warp_group * TILE_BYTES

    def _keep(self, words: list[Int32], send: Any) -> None:
        """A warp sends its own rows, so it waits for no other."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        store_fragment(self.thread, smem.staged_state(self.thread), words)
        ptx.fence_proxy_async()
        cute.arch.sync_warp()
        send()

    def _add_values(self, residual: cute.Tensor, values: list[Int32]) -> None:
        pairs = zip(unpack(values, BFloat16), elements(residual), strict=True)
        assign(residual, [x + y for x, y in pairs])

    def forwards(self, state: cute.Tensor, send: Any) -> None:
        at, residual = self.stage.address, make_accumulator()
        words = pack(elements(state), BFloat16)
        _mma(residual, words, at + record.READS, columns=DIM, accumulate=False)
        self._keep(words, send)
        values = self._load_values()
        self._decay(state)
        warpgroup.wait_group(0)
        self._add_values(residual, values)
        _mma(state, pack(elements(residual), BFloat16), at + record.WRITES, **_ROWS_BY_TOKEN)
        self._finish(residual, True)
        warpgroup.wait_group(0)

    def forwards_split(self, state: cute.Tensor, send: Any, low: Stage) -> None:
        at, residual = self.stage.address, make_accumulator()
        for part in range(2):
            words = split(elements(state), BFloat16, part + 1)[part]
            _mma(residual, words, at + record.READS, columns=DIM, accumulate=part > 0)
            if part == 0:
                self._keep(words, send)
            warpgroup.wait_group(0)
        self._decay(state)
        self._add_values(residual, self._load_values())
        parts = split(elements(residual), BFloat16, 2)
        writes = (at + record.WRITES, low.address + record.LOW_WRITES)
        low.wait_full()
        for i, j in ptx.part_pairs(2):
            _mma(state, parts[i], writes[j], **_ROWS_BY_TOKEN)
        warpgroup.wait_group(0)
        low.release()
        self._finish(residual, True)

    def backwards(self, d_state: cute.Tensor, send: Any, side: Stage) -> None:
        at, d_value = self.stage.address, make_accumulator()
        words = pack(elements(d_state), BFloat16)
        _mma(d_value, words, at + record.WRITES, columns=DIM, accumulate=False)
        d_output = self._load_values()
        side.wait_full()
        _mma(d_value, d_output, side.address + smem.SIDE_SCORES, transposed=False)
        self._keep(words, send)
        self._decay(d_state)
        _mma(d_state, d_output, side.address + smem.SIDE_QUERIES, **_ROWS_BY_TOKEN)
        warpgroup.wait_group(1)
        _mma(d_state, pack(elements(d_value), BFloat16), at + record.READS, **_ROWS_BY_TOKEN)
        warpgroup.wait_group(1)
        side.release()
        self._finish(d_value, True)
        warpgroup.wait_group(0)

    def backwards_split(self, d_state: cute.Tensor, send: Any, side: Stage, low: Stage) -> None:
        at, d_value = self.stage.address, make_accumulator()
        high_writes, low_writes = at + record.WRITES, low.address + record.LOW_WRITES
        words = split(elements(d_state), BFloat16, 2)[1]
        _mma(d_value, words, high_writes, columns=DIM, accumulate=False)
        warpgroup.wait_group(0)
        words = pack(elements(d_state), BFloat16)
        low.wait_full()
        for writes in (low_writes, high_writes):
            _mma(d_value, words, writes, columns=DIM)
        self._keep(words, send)
        self._decay(d_state)
        d_output = self._load_values()
        side.wait_full()
        for scores in (low.address + record.LOW_SCORES, side.address + smem.SIDE_SCORES):
            _mma(d_value, d_output, scores, transposed=False)
        _mma(d_state, d_output, side.address + smem.SIDE_QUERIES, **_ROWS_BY_TOKEN)
        warpgroup.wait_group(0)
        side.release()
        low.release()
        for part in reversed(split(elements(d_value), BFloat16, 2)):
            _mma(d_state, part, at + record.READS, **_ROWS_BY_TOKEN)
        self._finish(d_value, True)
        warpgroup.wait_group(0)
