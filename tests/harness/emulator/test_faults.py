"""Each fault is one edit of a right kernel. The right one must pass, and the edit be caught."""

import gc

import pytest

from tests.harness.emulator import BadAccess, Deadlock, KernelError, Race, Unsupported
from tests.harness.emulator.races import RaceDetector
from tests.harness.emulator.snippets import NEXT_KERNEL, run_snippet


def wait(barrier, parity):
    return f"""{{ .reg .pred done; again:
    mbarrier.try_wait.parity.shared.b64 done, [shared+{barrier}], {parity}; @!done bra again; }}"""


LOAD = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"

EXCHANGE = """
@first st.shared.u32 [own], thread;
bar.sync 1, 64;
@!first ld.shared.u32 r0, [own];
bar.sync 2, 64;
@first st.shared.u32 [own], 77;
@!first st.global.u32 [global+252], r0;
"""

# Warp 0 fills a buffer twice, and warp 1 reads it each time.
PIPELINE = f"""
@leader mbarrier.init.shared.b64 [shared+4096], 1;
@leader mbarrier.init.shared.b64 [shared+4104], 32;
bar.sync 0;
@!first bra consumer;
@!leader ret;
mbarrier.arrive.expect_tx.shared.b64 _, [shared+4096], 128;
{LOAD} [shared], [global], 128, [shared+4096];
{wait(4104, 0)}
mbarrier.arrive.expect_tx.shared.b64 _, [shared+4096], 64;
{LOAD} [shared], [global], 64, [shared+4096];
ret;
consumer:
{wait(4096, 0)}
ld.shared.u32 r0, [own];
mbarrier.arrive.shared.b64 _, [shared+4104];
{wait(4096, 1)}
ld.shared.u32 r1, [own];
"""

STORE = """
st.shared.u32 [own], thread;
fence.proxy.async;
bar.warp.sync -1;
@leader cp.async.bulk.global.shared::cta.bulk_group [global], [shared], 128;
cp.async.bulk.commit_group;
cp.async.bulk.wait_group.read 0;
st.shared.u32 [own], 99;
"""

PRODUCT = """
mad.lo.u32 r8, thread, 4, shared;
st.shared.u32 [r8], 0;
fence.proxy.async.shared::cta;
bar.sync 0;
mov.b64 d0, 0x800080040;
wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {r0,r1,r2,r3}, {r4,r5,r6,r7}, d0, 0, 1, 1, 0;
wgmma.commit_group.sync.aligned;
wgmma.wait_group.sync.aligned 0;
add.f32 r0, r0, r1;
st.shared.u32 [r8], 1;
"""
COMMIT = "wgmma.commit_group.sync.aligned;"

LANE_COPY = """
@first cp.async.ca.shared.global [own], [global], 4;
cp.async.wait_all;
bar.sync 0;
ld.shared.u32 r0, [own];
"""

COUNTER = """
@leader st.shared.u32 [shared], 0;
bar.sync 1;
atom.shared.add.u32 r0, [shared], 1;
bar.sync 2;
ld.shared.u32 r0, [shared];
"""

FLAG = """
@leader red.release.gpu.global.add.u32 [global], 1;
spin: ld.acquire.gpu.global.u32 r0, [global];
setp.eq.u32 p0, r0, 0;
@p0 bra spin;
"""

REGISTERS = """
setp.lt.u32 p0, warp, 4;
@p0 setmaxnreg.dec.sync.aligned.u32 24;
@!p0 setmaxnreg.inc.sync.aligned.u32 240;
"""

# Block 0 writes, by ordinary and by bulk stores, what block 1 then fetches with a bulk load.
HAND_OVER = f"""
mov.u32 r0, %ctaid.x;
setp.ne.u32 p0, r0, 0;
@p0 bra second;
@!first st.global.u32 [global+16], 5;
bar.sync 1;
@!leader ret;
cp.async.bulk.global.shared::cta.bulk_group [global+32], [shared], 16;
cp.async.bulk.commit_group;
cp.async.bulk.wait_group 0;
st.release.gpu.global.u32 [global], 1;
ret;
second:
@!first ld.acquire.gpu.global.u32 r0, [global];
bar.sync 2;
@!leader ret;
mbarrier.init.shared.b64 [shared+4096], 1;
fence.proxy.async.global;
mbarrier.arrive.expect_tx.shared.b64 _, [shared+4096], 32;
{LOAD} [shared], [global+16], 32, [shared+4096];
{wait(4096, 0)}
"""

DEPENDENT = f"""
st.global.u32 [global], 1;
{NEXT_KERNEL}
griddepcontrol.wait;
ld.global.u32 r0, [global];
"""

TWO_BACK = f"""
st.global.u32 [global], 1;
{NEXT_KERNEL}
griddepcontrol.wait;
griddepcontrol.launch_dependents;
{NEXT_KERNEL}
ld.global.u32 r0, [global];
"""
WAIT = "griddepcontrol.wait;"

WARPS = {EXCHANGE: 2, PIPELINE: 2, STORE: 1, PRODUCT: 4, LANE_COPY: 2, FLAG: 2, REGISTERS: 12}
WARPS |= {HAND_OVER: 2, DEPENDENT: 1, TWO_BACK: 1, COUNTER: 2}
FAULTS = {
    "read too soon": (EXCHANGE, "bar.sync 1, 64;", "", Race, "races with"),
    "write too soon": (EXCHANGE, "bar.sync 2, 64;", "", Race, "races with"),
    "arrival for a wait": (EXCHANGE, "bar.sync 2", "bar.arrive 2", Race, "races with"),
    "short barrier": (EXCHANGE, "2, 64", "2, 96", Deadlock, r"\[0, 1\] wait for barrier 2 of 96"),
    "divergent barrier": (EXCHANGE, "bar.sync 1", "@!leader bar.sync 1", KernelError, r"\[0\]"),
    "past a tensor": (EXCHANGE, "+252", "+256", BadAccess, "offset 256"),
    "before a tensor": (EXCHANGE, "+252", "+-4", BadAccess, "offset -4"),
    "misaligned": (EXCHANGE, "+252", "+2", BadAccess, "not aligned to 4"),
    "past shared memory": (EXCHANGE, "[own], 77", "[own+8072], 77", BadAccess, "outside shared"),
    "unknown": (EXCHANGE, "st.global.u32", "sust.b32", Unsupported, "lacks"),
    "unseen initialisation": (PIPELINE, "bar.sync 0;", "", Race, "initialis"),
    "refill too soon": (PIPELINE, wait(4104, 0), "", KernelError, "too many|races with"),
    "wrong parity": (PIPELINE, wait(4096, 1), wait(4096, 0), (Race, Deadlock), "races|wait for"),
    "bytes that never come": (PIPELINE, "4096], 64", "4096], 80", Deadlock, "and 16 bytes"),
    "arrival that never comes": (PIPELINE, "], 32", "], 33", Deadlock, "1 of 33 arrivals"),
    "overwritten mbarrier": (
        PIPELINE,
        "ld.shared.u32 r0, [own]",
        "st.shared.u32 [shared+4104], 0",
        BadAccess,
        "overwritten",
    ),
    "store without a fence": (STORE, "fence.proxy.async;", "", Race, "no fence.proxy.async"),
    "store still reading": (STORE, "read 0", "read 1", Race, "bulk stores of warp 0"),
    "store outlives its block": (STORE, "cp.async.bulk.commit_group", "ret", Race, "block ends"),
    "wgmma without a fence": (PRODUCT, "fence.proxy.async.shared::cta;", "", Race, "no fence"),
    "wgmma without a barrier": (PRODUCT, "bar.sync 0;", "", Race, "races with"),
    "result too soon": (PRODUCT, "aligned 0", "aligned 1", Race, "wgmma's result"),
    "A overwritten": (PRODUCT, COMMIT, COMMIT + "mov.b32 r4, 0;", Race, "register of A"),
    "B overwritten": (PRODUCT, COMMIT, COMMIT + "st.shared.u32 [r8], 2;", Race, "races with"),
    "copy not awaited": (LANE_COPY, "cp.async.wait_all;", "", Race, "cp.async of warp 0"),
    "count before zeroing": (COUNTER, "bar.sync 1;", "", Race, "atomic update"),
    "count read too soon": (COUNTER, "bar.sync 2;", "", Race, "atomic update"),
    "flag never set": (FLAG, "[global], 1", "[global], 0", Deadlock, "a change in the tensor"),
    "too many registers": (REGISTERS, "u32 24;", "u32 32;", Deadlock, "spare"),
    "part of a warpgroup": (REGISTERS, "warp, 4", "warp, 5", KernelError, "disagrees"),
    "flag before the writes": (HAND_OVER, "bar.sync 1;", "", Race, "by warp 1 of block"),
    "flag before delivery": (HAND_OVER, "wait_group 0", "wait_group.read 0", Race, "delivery"),
    "flag without release": (HAND_OVER, "st.release", "st.relaxed", Race, "races with"),
    "load before the flag": (HAND_OVER, "bar.sync 2;", "", Race, "races with"),
    "fence of the wrong space": (HAND_OVER, "async.global", "async.shared::cta", Race, "no fence"),
    "earlier grid not awaited": (DEPENDENT, WAIT, "", Race, "races with"),
    "started too soon": (TWO_BACK, WAIT, "griddepcontrol.launch_dependents;" + WAIT, Race, "races"),
}


@pytest.mark.parametrize("code", WARPS, ids=range(len(WARPS)))
def test_a_right_kernel_passes_in_every_schedule(code):
    for seed in range(12):
        data = run_snippet(code, WARPS[code], seed, blocks=1 + (code is HAND_OVER))
        if code is STORE:
            assert data[:32].tolist() == list(range(32))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_in_every_order(name):
    code, right, wrong, error, message = FAULTS[name]
    assert code.count(right) == 1
    for seed in range(4):
        with pytest.raises(error, match=message):
            run_snippet(
                code.replace(right, wrong), WARPS[code], seed, blocks=1 + (code is HAND_OVER)
            )


def test_a_finished_block_frees_its_race_history_without_the_collector():
    def detectors():
        return sum(type(x) is RaceDetector for x in gc.get_objects())

    gc.disable()
    try:
        before = detectors()
        run_snippet(EXCHANGE, warps=2)
        assert detectors() == before
    finally:
        gc.enable()
