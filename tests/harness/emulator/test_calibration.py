"""The emulator must get right answers from kernels that are known to be right on hardware."""

import pytest
import torch
import triton
import triton.language as tl

import gdn_ops
from tests.delta_rule.recurrent_support import assert_update_is_right, make_update
from tests.harness.compare import assert_within
from tests.harness.emulator import emulate

pytest.importorskip("cutlass")


def executed(launches):
    """The opcodes that ran, as one string."""
    programs = {launch.program for launch in launches}
    pairs = (pair for x in programs for pair in zip(x.instructions, x.steps, strict=True))
    return " ".join({".".join((x.name, *x.modifiers)) for x, step in pairs if step})


def draw(rows, columns, row_major=True, dtype=torch.bfloat16):
    matrix = torch.randn(rows, columns, dtype=dtype)
    return matrix if row_major else matrix.T.contiguous().T


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "V", "rows": (1, 6), "edges": (0, 3, 3, 5), "dims": (64, 32)},
        {"layout": "K", "pool_dtype": torch.bfloat16, "dtype": torch.float16, "dims": (32, 16)},
    ],
    ids=["packed", "one token"],
)
def test_the_cute_decode_kernel(options, monkeypatch):
    monkeypatch.setattr("gdn_ops.delta_rule.pool_ops.unsupported_reason", lambda pool: None)
    with emulate() as launches:
        assert_update_is_right(
            lambda **arguments: gdn_ops.gated_delta_rule_update(**arguments, backend="cute"),
            make_update("cpu", **options),
        )
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("tile", "k_major"),
    [
        ((64, 64, 64), (True, False)),  # swizzles of 128 bytes
        ((64, 32, 32), (True, False)),  # 64
        ((64, 48, 16), (True, False)),  # 32
        ((64, 24, 16), (False, False)),  # none for B, and a transposed A
    ],
)
def test_a_cute_gemm_with_ragged_edges(tile, k_major):
    from tests.harness.emulator.gemm_cute import multiply

    a, b = draw(72, 200, k_major[0]), draw(88, 200, k_major[1])
    for seed in range(4):
        with emulate(seed):
            assert_within(multiply(a, b, tile), a.double() @ b.double().T, 2**-8, per=0)


@triton.jit
def _two_products(a, b, c, out, M: tl.constexpr, N: tl.constexpr, B_BY_COLUMN: tl.constexpr):
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    square = tl.arange(0, N)[:, None] * N + columns
    b = tl.load(b + square)
    first = tl.dot(tl.load(a + rows * N + columns), b.T if B_BY_COLUMN else b)
    tl.store(out + rows * N + columns, tl.dot(first.to(b.dtype), tl.load(c + square)).to(b.dtype))


@pytest.mark.parametrize(
    ("M", "N", "by_column", "dtype", "opcode"),
    [
        (64, 128, False, torch.bfloat16, "wgmma.mma_async"),
        (64, 32, True, torch.float16, "wgmma.mma_async"),
        (32, 32, False, torch.bfloat16, "mma.sync.aligned.m16n8k16"),
        (16, 16, True, torch.float32, "mma.sync.aligned.m16n8k8"),
    ],
)
def test_chained_triton_products(M, N, by_column, dtype, opcode):
    a, b, c = (draw(rows, N, dtype=dtype) for rows in (M, N, N))
    out = torch.empty_like(a)
    with emulate(triton=True) as launches:
        _two_products[(1,)](a, b, c, out, M, N, by_column)
    want = a.double() @ (b.T if by_column else b).double() @ c.double()
    assert_within(out, want, 2**-7, per=0)
    assert opcode in executed(launches)


@triton.jit
def _pipelined_product(a, b, out, rows, depth, TILE: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [rows, depth], [depth, 1], [TILE, TILE])
    right = tl.make_tensor_descriptor(b, [TILE, depth], [depth, 1], [TILE, TILE])
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in tl.range(0, depth, TILE, num_stages=3):
        total = tl.dot(left.load([0, k]), right.load([0, k]).T, total)
    result = tl.make_tensor_descriptor(out, [rows, TILE], [TILE, 1], [TILE, TILE])
    result.store([0, 0], total)


def test_a_triton_pipeline_with_tensor_maps_made_on_the_device():
    a, b, out = draw(50, 328), draw(64, 328), torch.empty(50, 64)
    for seed in range(3):
        with emulate(seed, triton=True) as launches:
            _pipelined_product[(1,)](a, b, out.fill_(torch.nan), *a.shape, 64)
        assert_within(out, a.double() @ b.double().T, 1e-5, per=0)
    assert "tensormap.replace" in executed(launches)
