"""Corners of the instruction set that the calibration kernels do not reach."""

import pytest
import torch

from tests.harness.emulator.snippets import run_snippet

ONE, NAN = "0f3F800000", "0f7FC00000"


def lanes_after(code):
    """r0 in each lane."""
    store = "mad.wide.u32 d7, thread, 4, global; st.global.u32 [d7], r0;"
    return [x % 2**32 for x in run_snippet(code + store)[:32].tolist()]


@pytest.mark.parametrize(
    ("code", "want"),
    [
        ("div.s32 r0, -7, 2;", -3),
        ("rem.s32 r0, -7, 2;", -1),
        ("mul.hi.s32 r0, -2, 0x7FFFFFFF;", -1),
        ("mul.hi.u64 d0, -1, 6; cvt.u32.u64 r0, d0;", 5),
        ("shl.b32 r0, 1, 32;", 0),
        ("shr.s32 r0, -8, 40;", -1),
        ("shf.l.wrap.b32 r0, 0x80000000, 1, 33;", 3),
        ("bfe.s32 r0, 0xE0, 4, 4;", -2),
        ("bfi.b32 r0, 0xFF, 0x1001, 4, 4;", 0x10F1),
        ("prmt.b32 r0, 0x33221180, 0x77665544, 0x8714;", 0xFF771144),
        ("lop3.b32 r0, 0xF0, 0xCC, 0xAA, 0xE8;", 0xE8),
        ("clz.b32 r0, 0x10000;", 15),
        ("mov.b32 r1, 0x180; cvt.s32.s8 r0, r1;", -128),
        ("cvt.rzi.s32.f32 r0, 0fCF800000;", -(2**31)),
        (f"cvt.rzi.s32.f32 r0, {NAN};", 0),
        ("cvt.rn.bf16x2.f32 r0, 0f3F808000, 0f3F818000;", 0x3F803F82),  # ties go to even
        (f"cvt.rn.satfinite.f16x2.f32 r0, 0f7F000000, {ONE};", 0x7BFF3C00),
        ("cvt.rz.f32.s32 r0, 0x7FFFFFFF;", 0x4EFFFFFF),
        (f"fma.rm.f32 r0, 0fB0800000, {ONE}, {ONE};", 0x3F7FFFFF),
        ("fma.rn.f32 r0, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000),  # rounded once
        ("fma.rn.bf16x2 r0, 0x40004040, 0x40804000, 0x3F80BF80;", 0x411040A0),
        ("neg.f16x2 r0, 0x3C00C000;", 0xBC004000),
        ("ex2.approx.ftz.f32 r0, 0fC3020000;", 0),
        (f"max.f32 r0, {NAN}, {ONE};", 0x3F800000),
        (f"setp.ne.f32 p0|p1, {NAN}, {ONE}; selp.u32 r0, 1, 2, p1;", 1),
        ("mov.b32 {h0, h1}, 0x11112222; mov.b32 r0, {h1, h0};", 0x22221111),
        ("vote.sync.ballot.b32 r0, !leader, -1;", 0xFFFFFFFE),
        ("bar.red.popc.u32 r0, 0, !leader;", 31),
        ("atom.global.add.u32 r1, [global+200], 2; ld.global.u32 r0, [global+200];", 64),
        ("ld.shared.u32 r0, [own];", 0xFFFFFFFF),
        ("", 0xFFFFFFFF),
    ],
)
def test_a_value(code, want):
    assert lanes_after(code) == [want % 2**32] * 32


@pytest.mark.parametrize(
    ("code", "want"),
    [
        ("shfl.sync.up.b32 r0, thread, 2, 0x1800, -1;", lambda i: i - 2 if i % 8 >= 2 else i),
        ("shfl.sync.down.b32 r0, thread, 3, 0x101F, -1;", lambda i: i + 3 if i % 16 < 13 else i),
        ("shfl.sync.idx.b32 r0, thread, 9, 0x1C1F, -1;", lambda i: i // 4 * 4 + 1),
        (
            """.local .align 4 .b8 stack[8]; mov.u64 d0, stack; cvta.local.u64 d1, d0;
            st.u32 [d1+4], thread; ld.local.u32 r0, [d0+4];""",
            lambda i: i,
        ),
        (
            """cvt.u64.u32 d0, own; cvta.shared.u64 d0, d0; st.u32 [d0], thread;
            ld.shared.u32 r0, [own];""",
            lambda i: i,
        ),
        (
            # A loop of uneven length, with a branch out of line, and then a sum over the warp.
            """mov.u32 r0, 0; mov.u32 r1, thread;
            test: setp.eq.u32 p0, r1, 0; @p0 bra done;
            and.b32 r2, r1, 1; setp.eq.u32 p1, r2, 1; @p1 bra odd;
            next: shr.u32 r1, r1, 1; bra test;
            odd: add.u32 r0, r0, 1; bra next;
            done: redux.sync.add.u32 r1, r0, -1; add.u32 r0, r0, r1;""",
            lambda i: i.bit_count() + 80,
        ),
    ],
)
def test_values_that_differ_by_lane(code, want):
    assert lanes_after(code) == [want(lane) for lane in range(32)]


def test_movmatrix_transposes():
    matrix = torch.arange(64, dtype=torch.int16).view(8, 8)
    code = """mad.wide.u32 d0, thread, 4, global; ld.global.u32 r0, [d0];
    movmatrix.sync.aligned.m8n8.trans.b16 r1, r0; st.global.u32 [d0], r1;"""
    assert torch.equal(run_snippet(code, data=matrix.clone()), matrix.T)
