"""Runs a few lines of PTX as a kernel."""

import struct

import torch

from tests.emulator.launch import Launch, run_grid
from tests.emulator.program import Program
from tests.emulator.ptx import parse

_FRAME = """
.extern .shared .align 1024 .b8 memory[];
.visible .entry snippet(.param .u64 data) {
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


def run_snippet(code, warps=1, seed=0, data=None):
    """`global` points to `data`, which is returned, and `shared` to 8 KiB.

    `own` is a word of shared memory for each lane; `first` holds in warp 0, `leader` in thread 0.
    """
    data = torch.zeros(64, dtype=torch.int32) if data is None else data
    (kernel,) = parse(_FRAME + code + "}", "a snippet").values()
    pointer = struct.pack("Q", data.data_ptr())
    launch = Launch(Program(kernel), (1, 1, 1), (32 * warps, 1, 1), 8192, [pointer])
    run_grid(launch, {data.data_ptr(): data.nbytes}, seed)
    return data
