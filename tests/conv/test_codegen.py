"""What the convolution's speed rests on, read from its compiled kernels."""

from unittest import mock

import torch
import triton

import gdn_ops
from gdn_ops.conv import backward_triton
from gdn_ops.conv.layout import readable
from tests.harness.offline import compile_only, instructions, resources

C = 1024


def empty(*shape):
    return torch.empty(*shape, dtype=torch.bfloat16)


def prefill_and_backward(x, sequences):
    options = {"cu_seqlens": torch.zeros(sequences + 2, dtype=torch.int32)[sequences % 2 :]}
    options["initial_state"] = empty(len(options["cu_seqlens"]) - 1, C, 3)
    y, _ = gdn_ops.causal_conv1d(x.requires_grad_(), empty(C, 4), **options)
    torch.autograd.grad(y, x, torch.empty_like(y))


def test_a_slice_of_a_projection_is_read_in_place_in_vectors_by_sixteen_warps_an_sm():
    x = empty(1, 64, C + 520)[..., 8 : C + 8]
    with compile_only(90) as kernels:
        prefill_and_backward(x, 1)
    assert readable(x)[0] is x
    for kernel in kernels[:2]:
        opcodes = instructions(kernel)
        assert opcodes["STG.E.64"] and opcodes["LDG.E.64"] + opcodes["LDGSTS.E.64"]
        assert resources(kernel).registers <= 128
    assert resources(kernels[0]).stack == 0


def test_a_gradient_in_parts_is_read_in_vectors_too():
    parts = (empty(1, 64, width) for width in (C // 4, C // 4, C // 2))
    with compile_only(90) as kernels:
        torch.ops.gdn._causal_conv1d_gradients(*parts, None, empty(1, 64, C), empty(C, 4))
    loads = [name for name in instructions(kernels[0]) if name.startswith("LDGSTS")]
    assert loads == ["LDGSTS.E.64"] and resources(kernels[0]).registers <= 128


def test_new_lengths_batches_and_pools_compile_nothing():
    def serve(tokens, batch, slots):
        with compile_only(90) as kernels:
            prefill_and_backward(empty(1, tokens, C), batch)
            pool, indices = empty(slots, C, 3), torch.zeros(batch + 1, dtype=torch.int32)
            for x in (empty(batch, C), empty(1, batch, C), empty(batch, tokens + 1, C)):
                gdn_ops.causal_conv1d_update(x, pool, indices[:-1], empty(C, 4))
                gdn_ops.causal_conv1d_update(x, pool, indices[1:], empty(C, 4))
        return {kernel.hash for kernel in kernels}

    warm = serve(17, 3, 5)
    for sizes in ((1, 1, 1), (64, 16, 32), (1025, 257, 300)):
        assert serve(*sizes) == warm


def test_drafts_in_vllms_pages_move_in_vectors_and_new_batches_compile_nothing():
    def verify(batch, tokens):
        pool = empty(batch + 1, 7 * C)[:, : 6 * C].unflatten(1, (6, C)).mT
        ints = torch.zeros(batch + 2, dtype=torch.int32)
        packing = {"cu_seqlens": ints[1:], "offsets": ints[2:]}
        with compile_only(90) as kernels:
            x = empty(1, tokens, C + 512)[..., :C]
            gdn_ops.causal_conv1d_verify(x, pool, ints[:batch], empty(C, 4), **packing)
        return kernels

    (kernel,) = verify(3, 10)
    assert not any(opcode.endswith(".U16") for opcode in instructions(kernel))
    assert resources(kernel).stack == 0
    assert [x.hash for sizes in ((1, 1), (16, 64)) for x in verify(*sizes)] == [kernel.hash] * 2


def test_backward_compiles_with_a_constant_length_of_one():
    """Inductor specialises every integer that equals 1, whatever the kernel asks."""
    specialised = triton.jit(backward_triton.conv_backward_kernel.fn)
    x = empty(2, 1, C).requires_grad_()
    with mock.patch.object(backward_triton, "conv_backward_kernel", specialised):
        with compile_only(90) as kernels:
            gdn_ops.causal_conv1d(x, empty(C, 4))[0].sum().backward()
    assert kernels[1].src.signature["length"] == "constexpr"
