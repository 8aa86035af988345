"""What a warp does with its block alone: the pairs of tokens within it, and their decays.

The spans and levels are those of `channels.spans_triton`. All sums of gates within a block take the
same fp16 roundings of them, so the result is exact for gates that are off by a relative 2^-11.
Both triangles and the writes share the decays' roundings, which similar keys therefore forgive.

Few warps share a scheduler, so each must hide its own latencies. It finds the decays of one piece,
which keeps the special function unit busy, while it applies those of the piece before.
"""

import itertools
from collections.abc import Callable, Iterator

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float16, Float32, Int32

from gdn_ops._device.cute import ptx
from gdn_ops._device.cute.ptx import WARP, asm, mma_sync, multiply_words, pack, select, unpack
from gdn_ops._device.cute.threads import ThreadCoords
from gdn_ops._device.cute.tiles import assign, elements
from gdn_ops.delta_rule.chunked.sm90.channels import rows_cute as rows
from gdn_ops.delta_rule.chunked.sm90.channels.inputs_cute import Measures
from gdn_ops.delta_rule.chunked.sm90.channels.rows_cute import STEPS

_SUMS = 7  # accumulators: for each half three levels, and the level between the halves
# A piece's words of decays. Each half has four: two levels, from its start, and to its end. The
# lowest level needs a factor for only every other token, so both halves share one word.
_LEVEL_1, _LEVEL_2, _BACK, _ON, _LEVEL_0, _DECAYS = 0, 2, 4, 6, 8, 9


def multiply_add(xs: list[Int32], ys: list[Int32], zs: list[Int32], sign: int) -> list[Int32]:
    """Of fp16 words."""
    text = f"{{.reg .b32 z; {'mov.b32' if sign > 0 else 'neg.f16x2'} z, $3; "
    text += "fma.rn.f16x2 $0, $1, $2, z;}"
    return [asm(text, [Int32], *words, pure=True)[0] for words in zip(xs, ys, zs, strict=True)]


def _times(x: Int32, y: Int32) -> Int32:
    return multiply_words([x], [y], Float16)[0]


def _spans(lane: Int32) -> list[Int32]:
    """Words of 8 x 8 zeros and ones, which say whether a token's span has a gate."""

    def word(spans: Callable[[int, int], bool]) -> Int32:
        result = Int32(0)
        for i in range(2):
            lanes = sum(spans(x // 4, 2 * (x % 4) + i) << x for x in range(WARP))
            bit = (Int32(lanes - (lanes >> 31 << 32)) >> lane) & 1
            result += bit * (0x3C00 << 16 * i)
        return result

    def level(half: int) -> Int32:
        return word(lambda t, gate: t ^ gate < half and (gate <= t) == bool(t & half))

    back, on = word(lambda t, gate: gate <= t), word(lambda t, gate: gate > t)
    earlier = word(lambda t, gate: t % 2 == 0 and gate == t + 1)
    later = word(lambda t, gate: t % 2 == 1 and gate == t)
    # The last four are one operand, whose lower rows are not used. Equal words would be copied.
    return [level(2), level(4), back, on, earlier, earlier + 1, later, later + 1]


def _find_decays(spans: list[Int32], gates: list[Int32], decays: list[Int32]) -> Iterator[None]:
    """Append those of a piece, from its gates by half. This pauses after each word."""
    zeros, logs = [Float32(0.0)] * 4, []
    for first in (0, 2):
        halves = [mma_sync(spans[first : first + 2], [x], zeros, Float16) for x in gates]
        logs += [half[i : i + 2] for i in (0, 2) for half in halves]
    logs.append(mma_sync(spans[4:], gates, zeros, Float16)[:2])
    for pair in logs:
        yield
        decays += pack([ptx.volatile_exp2(x) for x in pair], Float16)


def _apply_decays(
    lane: Int32,
    measures: Measures,
    raw: list[list[Int32]],
    decays: list[Int32],
    sums: cute.Tensor,
    results: list[list[Int32]],
) -> Iterator[None]:
    """Add a piece's pairs. `results` gets its decayed q and k, k, and the decays to the end."""

    def add(index: int, query: Int32, key: Int32, other: Int32) -> None:
        """Eight tokens against eight: two entries for the queries, and two for the keys."""
        acc = mma_sync([query, key], [other], elements(sums, 4 * index, 4), Float16)
        assign(sums, acc, 4 * index)

    across = [Int32(cute.arch.shuffle_sync(decays[_BACK + i], lane | 28)) for i in range(2)]
    q, k = (
        pack(unpack(multiply_words(words, grows, BFloat16), BFloat16), Float16)
        for words, grows in zip(raw, measures[:2], strict=True)
    )
    yield
    yield
    add(0, q[0], k[0], _times(k[0], decays[_LEVEL_0]))
    add(3, _times(q[1], decays[_LEVEL_0]), _times(k[1], decays[_LEVEL_0]), k[1])
    for level, first in enumerate((_LEVEL_1, _LEVEL_2), 1):
        for half in range(2):
            yield
            query, key = (_times(x[half], decays[first + half]) for x in (q, k))
            add(3 * half + level, query, key, key)
    yield
    query, key = (_times(x[1], decays[_BACK + 1]) for x in (q, k))
    add(_SUMS - 1, query, key, _times(k[0], decays[_ON]))
    yield
    from_start = [decays[_BACK], _times(decays[_BACK + 1], across[0])]
    to_end = [_times(decays[_ON], across[1]), decays[_ON + 1]]
    found = [*(multiply_words(x, from_start, Float16) for x in (q, k)), k, to_end]
    for words, more in zip(results, found, strict=True):
        words += more


def _load_step(thread: ThreadCoords, step: Int32) -> list[Int32]:
    """Its q, k and gates."""
    address = rows.at_step(thread, rows.fragment_offset(thread.lane), thread.warp, step)
    gates = ptx.ldmatrix(address + rows.CARRIED, transposed=True)
    return ptx.ldmatrix(address + rows.QUERIES) + ptx.ldmatrix(address + rows.KEYS) + gates


def _add_step(
    thread: ThreadCoords,
    measures: Measures,
    repeats: Boolean,
    step: Int32,
    spans: list[Int32],
    ahead: cute.Tensor,
    sums: cute.Tensor,
) -> None:
    """`ahead` has what `_load_step` gives, and the decays of the first piece."""
    loaded, decays = elements(ahead, 0, 12), elements(ahead, 12)
    following = _load_step(thread, cutlass.min(step + 1, STEPS - 1))
    results: list[list[Int32]] = [[], [], [], []]
    for piece, gates in ((0, loaded[10:]), (2, following[8:10])):
        raw = [loaded[first + piece :][:2] for first in (0, 4)]
        found: list[Int32] = []
        applying = _apply_decays(thread.lane, measures, raw, decays, sums, results)
        for _ in itertools.zip_longest(_find_decays(spans, gates, found), applying):
            pass
        decays = found
    assign(ahead, following + decays)

    address = rows.at_step(thread, rows.fragment_offset(thread.lane), thread.warp, step)
    queries, keys, k, to_end = results
    carried = multiply_words(k, to_end, Float16)
    for matrix, words in ((rows.QUERIES, queries), (rows.KEYS, keys), (rows.CARRIED, carried)):
        ptx.stmatrix(address + matrix, words)
    ptx.stmatrix(address + rows.LOW_CARRIED, multiply_add(k, to_end, carried, -1), only_if=repeats)


def _start(thread: ThreadCoords, spans: list[Int32]) -> list[Int32]:
    loaded = _load_step(thread, Int32(0))
    decays: list[Int32] = []
    for _ in _find_decays(spans, loaded[8:10], decays):
        pass
    return loaded + decays


def _assemble(lane: Int32, sums: list[Float32], diagonal: list[Float32]) -> list[Float32]:
    """A block from its levels. `sums` starts at the entries of the queries, or of the keys."""
    row, halves = lane >> 2, []
    for half in range(2):
        for i in range(2):
            column, entry = 2 * (lane & 3) + i, diagonal[half]
            for level in range(3):
                entry = select((row ^ column) >> level == 1, sums[12 * half + 4 * level + i], entry)
            halves.append(select(row >= column, entry, 0.0))
    return halves[:2] + sums[4 * (_SUMS - 1) :][:2] + [Float32(0.0)] * 2 + halves[2:]


@cute.jit
def pair_within_block(
    thread: ThreadCoords,
    measures: Measures,
    repeats: Boolean,
    scores: cute.Tensor,
    lower: cute.Tensor,
) -> None:
    """Fill `scores` and `lower` with their diagonal blocks, and decay the rows in smem."""
    spans, sums = _spans(thread.lane), cute.make_rmem_tensor(4 * _SUMS, Float32)
    sums.fill(0.0)
    ahead = cute.make_rmem_tensor(12 + _DECAYS, Int32)
    assign(ahead, _start(thread, spans))
    for step in cutlass.range(STEPS, unroll=1):
        _add_step(thread, measures, repeats, step, spans, ahead, sums)
    assign(scores, _assemble(thread.lane, elements(sums), measures.own))
    assign(lower, _assemble(thread.lane, elements(sums)[2:], [Float32(0.0)] * 2))
