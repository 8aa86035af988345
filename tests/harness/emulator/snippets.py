"""Runs a few lines of PTX as a kernel."""

import struct

import torch

from tests.harness.emulator.launch import Launch, run_launches
from tests.harness.emulator.program import Program
from tests.harness.emulator.ptx import parse

NEXT_KERNEL = "// next kernel"
_FRAME = """
.extern .shared .align 1024 .b8 memory[];
.visible .entry snippet(.param .u64 data)
.minnctapersm 1
{
.reg .pred p<8>, first, leader;
.reg .b16 h<8>;
.reg .b32 r<16>, thread, warp, shared, own;
.reg .b64 d<8>, global;
ld.param.u64 global, [data];
mov.u32 thread, %tid.x;
shr.u32 warp, thread, 5;
setp.eq.u32 first, warp, 0;
setp.eq.u32 leader, thread, 0;
mov.u32 shared, memory;
mad.lo.u32 own, %laneid, 4, shared;
"""


def run_snippet(code, warps=1, seed=0, data=None, blocks=1):
    """`global` points to `data`, which is returned, and `shared` to 8 KiB.

    `own` is a word of shared memory for each lane; `first` holds in warp 0, `leader` in thread 0.
    Code after `NEXT_KERNEL` is a second kernel, which may start before the first has ended.
    """
    data = torch.zeros(64, dtype=torch.int32) if data is None else data
    arguments = (blocks, 1, 1), (32 * warps, 1, 1), 8192, [struct.pack("Q", data.data_ptr())]
    kernels = [parse(_FRAME + x + "}", "a snippet")["snippet"] for x in code.split(NEXT_KERNEL)]
    launches = [Launch(Program(kernel), *arguments, overlaps=True) for kernel in kernels]
    run_launches(launches, {data.data_ptr(): data.nbytes}, seed)
    return data
