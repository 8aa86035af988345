"""What the decode kernels compile to, without a GPU."""

import dataclasses
import re
from types import SimpleNamespace

import pytest
import torch

import gdn_ops
from gdn_ops._runtime.cute_cache import compile_options
from gdn_ops._runtime.device import KNOWN_GPUS
from gdn_ops.delta_rule.recurrent.variant_cute import DraftAddresses, choose_tiling
from tests.delta_rule.recurrent_support import cute_variant, make_update
from tests.harness.offline import compile_only, instructions, resources

MODEL = {"heads": (16, 32), "dims": (128, 128), "slots": 1}
PACKED = {"rows": (1, 3), "edges": (0, 1, 2, 3)}
both_layouts = pytest.mark.parametrize("layout", ["K", "V"])


def compile_cute(directory, arch, staged=None, **options):
    """In the form of a compiled Triton kernel, as far as the offline tools look.

    `staged` gives the fields of the variant that ask for that kernel.
    """
    pytest.importorskip("cutlass")
    from gdn_ops.delta_rule.recurrent.staged_cute import compile_staged
    from gdn_ops.delta_rule.recurrent.update_cute import compile_update

    keep = f" --keep-cubin --dump-dir {directory}"
    variant = dataclasses.replace(cute_variant(arch, **options), **staged or {})
    (compile_staged if staged else compile_update)(variant, compile_options(arch) + keep)
    (cubin,) = directory.glob("*.cubin")
    return SimpleNamespace(asm={"cubin": cubin.read_bytes()}, metadata=SimpleNamespace(shared=0))


def compile_triton(**options):
    with compile_only(90) as kernels:
        gdn_ops.gated_delta_rule_update(**make_update("cpu", **options), backend="triton")
    (kernel,) = kernels
    return kernel


def assert_streams_the_state(kernel, spilled_bytes=0, bits=128):
    opcodes = instructions(kernel)
    for access in ("LDG", "STG"):
        assert sum(n for op, n in opcodes.items() if re.match(rf"{access}.*\.{bits}", op)) >= 4
    assert resources(kernel).stack <= spilled_bytes


@pytest.mark.parametrize("arch", KNOWN_GPUS)
def test_cute_compiles_for_every_architecture(tmp_path, arch):
    """The form with a token loop trades a few spilled registers for a third block on each SM."""
    assert_streams_the_state(compile_cute(tmp_path, arch, **MODEL, **PACKED), spilled_bytes=64)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("verifies", [False, True])
def test_the_staged_kernel_streams_the_state(tmp_path, verifies, pool_dtype, arch):
    chain = {"drafts": DraftAddresses(pool_dtype, torch.int32, None)}
    chain["tiling"] = choose_tiling("K", pool_dtype.itemsize, 128, 128, verifies=True)
    staged, rows = (chain, PACKED) if verifies else ({"channel_gates": True}, {})
    options = MODEL | rows | {"layout": "K", "pool_dtype": pool_dtype}
    assert_streams_the_state(compile_cute(tmp_path, arch, staged, **options))


@both_layouts
@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16])
def test_the_state_moves_in_whole_vectors_without_spills(tmp_path, layout, pool_dtype):
    options = MODEL | {"layout": layout, "pool_dtype": pool_dtype}
    assert_streams_the_state(compile_triton(**options))
    bits = 64 if (layout, pool_dtype) == ("V", torch.bfloat16) else 128
    assert_streams_the_state(compile_cute(tmp_path, 90, **options), bits=bits)


@both_layouts
@pytest.mark.parametrize("element_size", [2, 4])
def test_cute_tilings_divide_every_head_into_whole_warps(layout, element_size):
    for K in range(16, 257, 16):
        for V in range(16, 257, 16):
            tiling = choose_tiling(layout, element_size, K, V)
            assert K % tiling.key_threads == V % (tiling.value_threads * tiling.columns) == 0
            assert tiling.threads % 32 == 0
            assert K // tiling.key_threads * tiling.columns <= 64, "too much for the registers"


@pytest.mark.parametrize("packed", [False, True])
def test_one_compilation_serves_every_batch_and_pool_size(packed):
    kernels, variants = set(), set()
    for batch, slots, layout in [(1, 1, "V"), (3, 16, "V"), (16, 5, "V padded"), (257, 300, "V")]:
        options = {"indices": range(batch), "slots": slots, "layout": layout}
        for rows in [(1, batch)] if packed else [(1, batch), (batch, 1)]:
            options |= {"rows": rows, "edges": range(batch + 1) if packed else None}
            kernels.add(compile_triton(**options).hash)
            variants.add(cute_variant(90, **options))
    assert len(kernels) == len(variants) == 1
