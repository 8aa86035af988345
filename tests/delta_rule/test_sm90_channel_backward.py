"""What the Hopper backward for per-channel gates has of its own: its schedule, rings and slots.

The portable path's per-channel tests run against it too, on a GPU and with --slow.
"""

import itertools

import pytest
import torch

from gdn_ops._runtime.device import KNOWN_GPUS
from gdn_ops.delta_rule.arguments import DIFFERENTIABLE
from gdn_ops.delta_rule.chunked.sm90.channels.backward.kernel_cute import compile_scans
from gdn_ops.delta_rule.chunked.sm90.channels.backward.smem_cute import SMEM_BYTES
from gdn_ops.delta_rule.chunked.sm90.channels.backward.variant import ScansVariant
from tests.delta_rule.chunk_support import (
    draw_cotangents,
    everything,
    everything_in_fp64,
    head_axis,
    make_channel_chunk,
)
from tests.delta_rule.test_sm90_channels import with_split_chunks
from tests.delta_rule.test_sm90_codegen import checked_sass
from tests.delta_rule.test_sm90_forward import ONE_HEAD
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.emulator import emulate
from tests.harness.memory import needs_gpu_memory
from tests.harness.targets import CUTE, EMULATED, SLOWLY_EMULATED, card_of, on


def gradients(arguments, cotangents, backend="cute"):
    op = torch.ops.gdn._chunk_gated_delta_rule_backward
    found = zip(DIFFERENTIABLE, op(*cotangents, **arguments, backend=backend), strict=True)
    return {name: x for name, x in found if arguments.get(name) is not None}


def checked(arguments, cotangents, sm_count, limit=1.5e-2):
    with card_of(sm_count):
        got = gradients(arguments, cotangents)
    want = everything_in_fp64(arguments, cotangents)
    for name, x in got.items():
        assert_within(x, want[name], limit, head_axis(name), name)
    return got


@on(EMULATED, CUTE)
def test_a_block_does_many_tasks_both_ways_and_no_neighbour_leaks_in(target):
    options = {"rows": (1, 80), "edges": (2, 70, 70, 77), "heads": ONE_HEAD}
    arguments = make_channel_chunk(target.device, **options, rates=(0.1,))
    cotangents = draw_cotangents(arguments)
    want = checked(arguments, cotangents, 1)
    for x in (*(arguments[name] for name in ("q", "k", "v", "g", "beta")), cotangents[0]):
        x[:, :2] = x[:, 70:] = torch.nan
    with card_of(8):
        got = gradients(arguments, cotangents)
    assert_same_bits(got.pop("initial_state")[:2], want.pop("initial_state")[:2])
    others = [*range(70), *range(77, 80)]
    assert_same_bits(*([x[:, others] for x in found.values()] for found in (got, want)))


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("edges", [None, (3, 70, 200, 200, 269)], ids=["dense", "packed"])
@pytest.mark.parametrize("given", ["initial_state", "d_final", "neither"])
def test_each_scan_finds_its_slots_with_and_without_a_first_state(target, edges, given):
    options = {"rows": (3, 90) if edges is None else (1, 270), "edges": edges, "heads": (1, 2)}
    arguments = make_channel_chunk(target.device, "softplus", **options, rates=(0.01, 0.1))
    d_output, d_final = draw_cotangents(arguments)
    arguments |= {} if given == "initial_state" else {"initial_state": None}
    checked(arguments, (d_output, d_final if given == "d_final" else None), 3)


@on(SLOWLY_EMULATED, CUTE)
def test_states_of_any_layout_and_dtype(target):
    arguments = make_channel_chunk(target.device, rows=(2, 20), heads=(1, 2), rates=(0.01,))
    d_output, d_final = draw_cotangents(arguments)
    state = arguments["initial_state"] = arguments["initial_state"].bfloat16().float()
    d_final = d_final[:1, :1, :1].expand_as(d_final)
    want = checked(arguments, (d_output, d_final.contiguous()), 4)
    got = gradients(arguments | {"initial_state": state.mT.contiguous().mT}, (d_output, d_final))
    assert_same_bits(got, want)
    got = gradients(arguments | {"initial_state": state.bfloat16()}, (d_output, d_final))
    assert_same_bits(got, want | {"initial_state": want["initial_state"].bfloat16()})


@on(SLOWLY_EMULATED, CUTE)
def test_split_chunks_among_plain_ones_have_the_same_bits_whole_and_in_halves(target):
    arguments = with_split_chunks(target.device, 500, (1, 2, 7))
    cotangents = draw_cotangents(arguments)
    assert_same_bits(*(checked(arguments, cotangents, sm_count, 6e-2) for sm_count in (1, 4)))


@on(SLOWLY_EMULATED, CUTE)
def test_a_split_chunk_is_found_anywhere_in_a_long_sequence(target):
    """The producer reads the flags of 32 chunks at a time, from either end."""
    arguments = with_split_chunks(target.device, 2200, (2, 3, 31, 32), beta=1.0)
    checked(arguments, draw_cotangents(arguments), 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@on(EMULATED)
def test_the_rings_have_no_race_under_any_schedule(target, seed):
    """With one SM a block turns round, and with four each skips a half of V."""
    arguments = with_split_chunks("cpu", 260, (1, 2), beta=1.0)
    with emulate(seed):
        checked(arguments, draw_cotangents(arguments), 4 if seed % 5 else 1)


@on(SLOWLY_EMULATED)
@pytest.mark.usefixtures("past_assertions")
def test_wrong_edges_stay_inside_the_tensors(target):
    """The emulator refuses any other access."""
    options = {"rows": (1, 70), "edges": (-9, 2, 2**31 - 1, 0, 0), "heads": ONE_HEAD}
    arguments = make_channel_chunk("cpu", **options)
    cotangents = draw_cotangents(arguments)
    assert_same_bits(gradients(arguments, cotangents)["initial_state"][2:], cotangents[1][2:])


@needs_gpu_memory(12)
@pytest.mark.parametrize("lengths", [(8192,), (1024,) * 8, (5000, *range(1, 200, 7))], ids=len)
@pytest.mark.parametrize("heads", [(2, 4), (32, 32)], ids=str)
@on(CUTE)
def test_a_full_card_agrees_with_the_portable_kernels(target, heads, lengths):
    edges = (0, *itertools.accumulate(lengths))
    arguments = make_channel_chunk("cuda", rows=(1, edges[-1]), edges=edges, heads=heads)
    cotangents = draw_cotangents(arguments)
    got = gradients(arguments, cotangents)
    assert_same_bits(gradients(arguments, cotangents), got)
    for name, portable in gradients(arguments, cotangents, "triton").items():
        assert_within(got[name], portable, 1.5e-2, head_axis(name), name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        ScansVariant(torch.bfloat16, torch.float32, torch.float32, None, None, False, False),
        ScansVariant(*[torch.bfloat16] * 3, torch.float32, torch.float32, True, True),
    ],
    ids=["plain", "layer"],
)
def test_the_scans_spill_nothing_and_overlap_their_products(variant, tmp_path):
    assert "UTMASTG" in checked_sass(compile_scans, variant, 3, tmp_path, ["prepare_kernel"])


def test_a_block_fits_in_shared_memory():
    assert KNOWN_GPUS[90].shared_memory >= SMEM_BYTES


@on(SLOWLY_EMULATED, CUTE)
@pytest.mark.parametrize("gate, has_d_final", [("given", True), ("softplus", False)])
def test_a_steep_first_gate_leaves_the_initial_state_its_gradient(target, gate, has_d_final):
    edges = (1, 71, 71, 76)
    shape = {"rows": (1, 78), "edges": edges, "heads": (1, 2), "rates": (0.3,)}
    arguments = make_channel_chunk(target.device, gate, **shape)
    arguments["g"][:, [1, 71]] = -25.0 if gate == "given" else 70.0
    d_output, d_final = draw_cotangents(arguments)
    cotangents = (d_output, d_final if has_d_final else None)
    got = everything(target, arguments, cotangents)["initial_state"]
    want = everything_in_fp64(arguments, cotangents)["initial_state"]
    assert_within(got.flatten(0, 1), want.flatten(0, 1), 1.5e-2, 0)
