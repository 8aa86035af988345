"""Single instructions for CuTe DSL kernels that lay out their own registers and smem.

A *word* holds two 16-bit numbers. An smem address is a 32-bit number of bytes.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

WARP = 32
ELEMENT_TYPES = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: Float32,
    torch.int32: Int32,
    torch.int64: Int64,
}
_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f"}
PTX_NAMES = {cutlass.BFloat16: "bf16", cutlass.Float16: "f16"}

Parts = list[list[Int32]]  # the words of an operand: its high part, and perhaps its low one


def asm(
    text: str,
    results: Sequence[Any],
    *operands: Any,
    pure: bool = False,
    updates: Sequence[Any] = (),
) -> list[Any]:
    """Inline PTX whose `$n` count the results and then the operands.

    `updates` are the values that the results have before it.
    """
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results]
    constraints += [_CONSTRAINTS[type(operand)] for operand in operands]
    constraints += [str(index) for index in range(len(updates))]
    types = [kind.mlir_type for kind in results]
    returned = types[0] if len(types) == 1 else None
    if len(types) > 1:
        returned = ir.Type.parse(f"!llvm.struct<({', '.join(map(str, types))})>")
    values = [operand.ir_value() for operand in (*operands, *updates)]
    result = llvm.inline_asm(
        returned, values, text, ",".join(constraints), has_side_effects=not pure
    )
    if len(results) == 1:
        return [results[0](result)]
    return [kind(llvm.extractvalue(types[i], result, [i])) for i, kind in enumerate(results)]


def vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _width(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def select(condition: Boolean, if_true: Any, if_false: Any) -> Any:
    """`if_true` gives the type."""
    kind = type(if_true)
    return kind(cutlass.select_(condition, if_true, kind(if_false)))


def opaque(x: Any) -> Any:
    """The same integer, but what is computed from it is neither hoisted nor kept for reuse."""
    return asm(f"mov.b{x.width} $0, $1;", [type(x)], x)[0]


def uniform(x: Any) -> Int32:
    """Marks a value as the same in all lanes, so that it can stay out of the vector registers."""
    return Int32(cute.arch.make_warp_uniform(Int32(x)))


def exp2(x: Float32) -> Float32:
    return asm("ex2.approx.ftz.f32 $0, $1;", [Float32], x, pure=True)[0]


def log2(x: Float32) -> Float32:
    """Of the magnitude."""
    text = "{.reg .f32 x; abs.f32 x, $1; lg2.approx.ftz.f32 $0, x;}"
    return asm(text, [Float32], x, pure=True)[0]


def volatile_mul(x: Float32, y: Float32) -> Float32:
    """A plain multiply would sink to its first use, out of the wait that was meant to hide it."""
    return asm("mul.f32 $0, $1, $2;", [Float32], x, y)[0]


def volatile_exp2(x: Float32) -> Float32:
    """A plain one would sink past the wait for the MMA that is meant to hide it."""
    return asm("ex2.approx.ftz.f32 $0, $1;", [Float32], x)[0]


def pack(values: Sequence[Float32], dtype: Any) -> list[Int32]:
    convert = f"cvt.rn.{PTX_NAMES[dtype]}x2.f32 $0, $2, $1;"
    pairs = zip(values[::2], values[1::2], strict=True)
    return [asm(convert, [Int32], low, high, pure=True)[0] for low, high in pairs]


def unpack(words: Sequence[Int32], dtype: Any) -> list[Float32]:
    convert = "{.reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h;}"
    if dtype is cutlass.BFloat16:
        convert = "{.reg .b32 l, h; shl.b32 l, $2, 16; and.b32 h, $2, 0xffff0000; "
        convert += "mov.b32 $0, l; mov.b32 $1, h;}"
    return [x for word in words for x in asm(convert, [Float32] * 2, word, pure=True)]


def unpack_again(words: Sequence[Int32]) -> list[Float32]:
    """Of bf16, by other instructions than `unpack`'s, whose results are thus not kept till here."""
    convert = "{.reg .b32 l, h; prmt.b32 l, $2, 0, 0x1044; prmt.b32 h, $2, 0, 0x3244; "
    convert += "mov.b32 $0, l; mov.b32 $1, h;}"
    return [x for word in words for x in asm(convert, [Float32] * 2, word, pure=True)]


def multiply_words(xs: Sequence[Int32], ys: Sequence[Int32], dtype: Any) -> list[Int32]:
    text = f"mul.rn.{PTX_NAMES[dtype]}x2 $0, $1, $2;"
    return [asm(text, [Int32], x, y, pure=True)[0] for x, y in zip(xs, ys, strict=True)]


def split(values: Sequence[Float32], dtype: Any, parts: int) -> Parts:
    """`values` rounded to words and, with two parts, what that rounding lost."""
    high = pack(values, dtype)
    if parts == 1:
        return [high]
    return [high, pack([x - y for x, y in zip(values, unpack(high, dtype), strict=True)], dtype)]


def part_pairs(parts: int) -> list[tuple[int, int]]:
    """Which parts of two operands to multiply, the small terms first. Low times low is dropped."""
    return [(0, 0)] if parts == 1 else [(0, 1), (1, 0), (0, 0)]


def load_shared(address: Int32, kind: Any, count: int = 1) -> list[Any]:
    text = f"ld.shared{_width(count)}.b32 {vector(0, count)}, [${count}];"
    return asm(text, [kind] * count, Int32(address))


def _run(text: str, operands: Sequence[Any], only_if: Boolean | None) -> None:
    if only_if is None:
        asm(text, [], *operands)
    else:
        text = f"{{.reg .pred p; setp.ne.b32 p, ${len(operands)}, 0; @p {text}}}"
        asm(text, [], *operands, select(only_if, Int32(1), 0))


def _store(
    space: str, address: Any, values: Sequence[Any], only_if: Boolean | None, bits: int = 32
) -> None:
    text = f"st.{space}{_width(len(values))}.b{bits} [$0], {vector(1, len(values))};"
    _run(text, [address, *values], only_if)


def store_shared(address: Int32, values: Sequence[Any], only_if: Boolean | None = None) -> None:
    """A branch that lanes take apart could cost the loops around it their uniform registers."""
    _store("shared", Int32(address), values, only_if)


def store_shared_half(address: Int32, value: Float32, only_if: Boolean) -> None:
    """Rounded to fp16."""
    _store("shared", Int32(address), pack([value, value], cutlass.Float16), only_if, bits=16)


def load_global(address: Int64, kind: Any, count: int = 1) -> list[Any]:
    text = f"ld.global{_width(count)}.b32 {vector(0, count)}, [${count}];"
    return asm(text, [kind] * count, Int64(address))


def store_global(address: Int64, values: Sequence[Any], only_if: Boolean | None = None) -> None:
    _store("global", Int64(address), values, only_if)


def load_global_or_zero(address: Int64, only_if: Boolean, count: int = 4) -> list[Int32]:
    zeros = " ".join(f"mov.b32 ${i}, 0;" for i in range(count))
    load = f"ld.global{_width(count)}.b32 {vector(0, count)}, [x];"
    text = f"{{.reg .pred p; .reg .b64 x; mov.b64 x, ${count}; setp.ne.b32 p, ${count + 1}, 0; "
    text += f"{zeros} @p {load}}}"
    return asm(text, [Int32] * count, Int64(address), select(only_if, Int32(1), 0))


def load_integer(first: Int64, index: Int32, width: Int32, only_if: Boolean | None = None) -> Int64:
    """An entry of an int32 or int64 vector, or 0. Without a branch, several travel together."""
    size = width if only_if is None else select(only_if, width, 0)
    text = "{.reg .pred p; .reg .b64 x; .reg .b32 y; mov.b64 x, $1; mov.b32 y, $2; mov.b64 $0, 0; "
    for bytes_, kind in ((4, "s32"), (8, "s64")):
        text += f"setp.eq.b32 p, y, {bytes_}; @p ld.global.{kind} $0, [x]; "
    return asm(text + "}", [Int64], first + Int64(index) * width, size)[0]


def prefetch_line(address: Int64, only_if: Boolean) -> None:
    """Into L2."""
    _run("prefetch.global.L2 [$0];", [Int64(address)], only_if)


def prefetch_bulk(address: Int64, size: int) -> None:
    """So many bytes into L2."""
    asm(f"cp.async.bulk.prefetch.L2.global [$0], {size};", [], address)


def load_bits(address: Int64, dtype: torch.dtype, hint: str = "") -> Int32:
    """One element, for `widen`. Widening it here would make the thread wait for it."""
    return asm(f"ld.global{hint}.u{8 * dtype.itemsize} $0, [$1];", [Int32], address)[0]


def widen(bits: Int32, dtype: torch.dtype) -> Float32:
    if dtype.itemsize == 4:
        return asm("mov.b32 $0, $1;", [Float32], bits, pure=True)[0]
    return unpack([bits], ELEMENT_TYPES[dtype])[0]


def widen_words(words: Sequence[Int32], dtype: torch.dtype) -> list[Float32]:
    """Every element of them."""
    if dtype.itemsize == 4:
        return [widen(word, dtype) for word in words]
    return unpack(words, ELEMENT_TYPES[dtype])


def store_rounded(
    address: Int64,
    value: Float32,
    dtype: torch.dtype,
    only_if: Boolean | None = None,
    hint: str = "",
) -> None:
    words = [value] if dtype.itemsize == 4 else pack([value, Float32(0.0)], ELEMENT_TYPES[dtype])
    _store(f"global{hint}", Int64(address), words, only_if, bits=8 * dtype.itemsize)


def _string(text: str) -> Int64:
    codes, name = [*text.encode(), 0], f"text_{zlib.crc32(text.encode())}"
    variable = f".global .b8 {name}[{len(codes)}] = {{{', '.join(map(str, codes))}}};"
    return asm(f"{{{variable} cvta.global.u64 $0, {name};}}", [Int64])[0]


@cute.jit
def device_assert(condition: Boolean, message: cutlass.Constexpr) -> None:
    """CUDA's `assert`. The DSL's own needs a flag for the whole module, and ends in a bare trap."""
    if ~condition:
        fail = cute.ffi(name="__assertfail", params_types=[Int64, Int64, Int32, Int64, Int64])
        fail(_string(message), _string("gdn_ops"), Int32(0), _string("kernel"), Int64(1))
        asm("trap;", [])  # never reached: it tells ptxas that no register outlives the call


def ldmatrix(address: Int32, transposed: bool = False) -> list[Int32]:
    """Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l // 8."""
    shape = "m8n8.x4.trans" if transposed else "m8n8.x4"
    text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {vector(0, 4)}, [$4];"
    return asm(text, [Int32] * 4, Int32(address))


def stmatrix(
    address: Int32, words: Sequence[Int32], transposed: bool = False, only_if: Boolean | None = None
) -> None:
    """All lanes must agree on `only_if`."""
    shape = "m8n8.x4.trans" if transposed else "m8n8.x4"
    text = f"stmatrix.sync.aligned.{shape}.shared.b16 [$0], {vector(1, 4)};"
    _run(text, [Int32(address), *words], only_if)


def movmatrix(word: Int32) -> Int32:
    return asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [Int32], word)[0]


def mma_sync(
    a: Sequence[Int32], b: Sequence[Int32], acc: Sequence[Float32], dtype: Any
) -> list[Float32]:
    """`acc + a @ b`, for a of 16 x 16 and b of 16 x 8, or with half the words, 16 x 8 and 8 x 8."""
    name, n = PTX_NAMES[dtype], len(b)
    spans = ((0, 4), (4, 2 * n), (4 + 2 * n, n), (4 + 3 * n, 4))
    operands = ", ".join(vector(*span) for span in spans)
    text = f"mma.sync.aligned.m16n8k{8 * n}.row.col.f32.{name}.{name}.f32 {operands};"
    return asm(text, [Float32] * 4, *a, *b, *acc)


def wait_for_previous_grid() -> None:
    """Under PDL, before a kernel touches global memory. The next kernel may then launch."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def named_barrier_sync(barrier: Int32, threads: int) -> None:
    asm(f"bar.sync $0, {threads};", [], Int32(barrier))


def named_barrier_any(barrier: Int32, threads: int, condition: Boolean) -> Boolean:
    """As `named_barrier_sync`, and tells whether the condition holds in any of them."""
    text = "{.reg .pred p; setp.ne.b32 p, $2, 0; "
    text += f"bar.red.or.pred p, $1, {threads}, p; selp.b32 $0, 1, 0, p;}}"
    holds = asm(text, [Int32], Int32(barrier), select(condition, Int32(1), 0))[0]
    return is_set(holds)


def is_set(flag: Int32) -> Boolean:
    """For a flag that all lanes share. The vote lets the compiler know that they do."""
    return cute.arch.vote_any_sync(flag != 0)


def fence_proxy_async() -> None:
    """Between a thread's smem accesses and the barrier after which TMA or wgmma follow."""
    asm("fence.proxy.async.shared::cta;", [])


def mbarrier(address: Int32) -> cute.Pointer:
    return cute.make_ptr(Int64, Int32(address), cutlass.AddressSpace.smem, assumed_align=8)


def _elect_one(text: str, *operands: Int32 | Int64) -> None:
    asm(f"{{.reg .pred p; elect.sync _|p, 0xffffffff; @p {text}}}", [], *operands)


def arrive_as_warp(barrier: cute.Pointer) -> None:
    cute.arch.sync_warp()
    _elect_one("mbarrier.arrive.shared::cta.b64 _, [$0];", Int32(barrier.toint()))


def arrive_expect_tx(barrier: cute.Pointer, count: Int32) -> None:
    """One warp calls this, and so arrives once."""
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    _elect_one(text, Int32(barrier.toint()), count)


def expect_tx(barrier: cute.Pointer, count: Int32) -> None:
    """One warp calls this, before it arrives."""
    _elect_one("mbarrier.expect_tx.shared::cta.b64 [$0], $1;", Int32(barrier.toint()), count)


def cp_async(target: Int32, source: Int64, only_if: Boolean | None = None) -> None:
    """Start to copy 16 bytes, without registers. `cp_async_wait_all` waits for the thread's own."""
    _run("cp.async.cg.shared.global [$0], [$1], 16;", [Int32(target), Int64(source)], only_if)


def cp_async_or_zero(target: Int32, source: Int64, is_read: Boolean) -> None:
    """Start to copy 16 bytes, or else to zero them."""
    size = select(is_read, Int32(16), 0)
    asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", [], Int32(target), Int64(source), size)


def cp_async_word(target: Int32, source: Int64, is_read: Boolean) -> None:
    """Start to copy 4 bytes, or else to zero them."""
    size = select(is_read, Int32(4), 0)
    asm("cp.async.ca.shared.global [$0], [$1], 4, $2;", [], Int32(target), Int64(source), size)


def arrive_after_cp_async(barrier: cute.Pointer) -> None:
    """Each lane arrives once its copies have landed."""
    asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", [], Int32(barrier.toint()))


def cp_async_wait_all() -> None:
    asm("cp.async.wait_all;", [])


def cp_async_bulk(target: Int32, source: Int64, count: int, barrier: Int32) -> None:
    """One warp calls this. The bytes go to smem by TMA, and count towards the barrier."""
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    _elect_one(f"{copy} [$0], [$1], {count}, [$2];", Int32(target), Int64(source), Int32(barrier))


def bulk_store(target: Int64, source: Int32, count: int) -> None:
    """One warp calls this. TMA copies so many bytes from smem to global memory."""
    copy = "cp.async.bulk.global.shared::cta.bulk_group"
    _elect_one(f"{copy} [$0], [$1], {count};", Int64(target), Int32(source))
    cute.arch.cp_async_bulk_commit_group()


def bulk_add(target: Int64, source: Int32, count: Int32) -> None:
    """One warp calls this. TMA adds so many bytes of fp32, if any, from smem to global memory."""
    text = "{.reg .pred p, q; elect.sync _|p, 0xffffffff; setp.gt.and.s32 q, $2, 0, p; "
    text += "@q cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], $2;}"
    asm(text, [], Int64(target), Int32(source), Int32(count))
    cute.arch.cp_async_bulk_commit_group()
