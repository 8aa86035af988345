"""Kernels assert on the device whatever the host would refuse, and nothing else."""

import contextlib
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gdn_ops
from gdn_ops._pools.routing import Routing
from gdn_ops._pools.table_triton import launch_table
from gdn_ops._runtime import replay
from tests.delta_rule.prefill_support import as_routing, make_conv
from tests.every_op.calls import inductor_nodes
from tests.every_op.wrong_indices import CASES, TWICE, routed_prefill
from tests.harness.assertions import asserting, failed_assertions
from tests.harness.offline import compile_only
from tests.harness.targets import INTERPRETER, SLOWLY_EMULATED, on

WITH_CUTE_KERNELS = (
    *("gated_delta_rule_update", "gated_delta_rule_prefill", "chunk_gated_delta_rule"),
    "gated_delta_rule_verify",
    *("decode_step", "deferred_decode_step", "verify_drafts", "gqa_attention"),
)
CUTE_CASES = [name for name in CASES if name.startswith(WITH_CUTE_KERNELS)]


def assert_is_asserted(name, backend):
    make, message = CASES[name]
    with asserting(message):
        make("cpu")(backend=backend)


@on(INTERPRETER)
@pytest.mark.parametrize("name", CASES)
def test_triton_names_the_argument(target, name):
    assert_is_asserted(name, target.backend)


@pytest.mark.slow
@on(INTERPRETER)
@pytest.mark.parametrize("name", CASES)
def test_nothing_is_asserted_of_inductors_stand_ins(target, name, monkeypatch):
    monkeypatch.setattr(replay, "is_traced", lambda _: True)
    monkeypatch.setattr(replay, "armed_for_kernel", lambda _: torch.zeros(1, 2, dtype=torch.int32))
    with failed_assertions() as failed:
        CASES[name][0]("cpu")(backend=target.backend)
    assert not failed


@pytest.mark.parametrize("cpp_wrapper", [False, True])
def test_a_cpp_wrapper_arms_assertions_with_a_constant(cpp_wrapper):
    call = CASES["gated_delta_rule_update: twice"][0]("cpu")
    compiled = torch.compile(call, fullgraph=True, options={"cpp_wrapper": cpp_wrapper})
    (launch,) = (x for x in inductor_nodes(compiled, backend="triton") if "kernel_idx" in x.kwargs)
    armed = launch.kwargs["kwargs"].get("armed")
    assert armed.args[0].op == "get_attr" if cpp_wrapper else armed is None


@on(SLOWLY_EMULATED)
@pytest.mark.parametrize("name", CUTE_CASES)
def test_cute_names_the_argument(target, name):
    assert_is_asserted(name, target.backend)


@on(INTERPRETER, SLOWLY_EMULATED)
@pytest.mark.usefixtures("past_assertions")
@pytest.mark.parametrize("name", [x for x in CUTE_CASES if x.endswith(": far outside")])
def test_until_then_a_slot_outside_the_pool_is_padding(target, name):
    call = CASES[name][0]("cpu")
    before = call.keywords["pool"].clone()
    call(backend=target.backend)
    assert torch.equal(call.keywords["pool"][2:], before[2:])


def random_routing(draw):
    """About half are right. Few slots and tokens make for every kind of coincidence."""

    def slots(count):
        return draw.choices([-2, -1, 0, 1, 2, 3, 4, 5], [2, 6, 4, 4, 4, 4, 4, 0.5], k=count)

    routing = {"indices": slots(3), "cu_seqlens": sorted(draw.choices(range(7), k=4))}
    if draw.random() < 0.5:
        routing["sources"] = slots(3)
    if draw.random() < 0.5:
        routing["fresh"] = draw.choices([False, True], k=3)
    if draw.random() < 0.7:
        if draw.random() < 0.8:
            routing["start_positions"] = draw.choices(range(3), k=3)
        rows = slots(draw.randint(1, 4))
        routing["checkpoints"] = [[draw.randint(-1, 2), draw.randint(0, 5), x] for x in rows]
    return routing


@on(INTERPRETER, SLOWLY_EMULATED)
def test_the_device_and_the_host_agree_on_random_routings(target):
    draw, verdicts, batch = random.Random(0), [], torch.empty(1, 6)
    for _ in range(60):
        lists = random_routing(draw)
        routing = Routing(*map(as_routing("cpu", **lists).get, Routing._fields))
        with failed_assertions() as failed:
            if target.backend == "cute":
                routed_prefill("gated_delta_rule_prefill", lists, "cpu")(backend="cute")
            else:
                launch_table(routing, batch, 5)
        with pytest.raises(ValueError, match=".") if failed else contextlib.nullcontext():
            routing.check_values(batch, 5)
        verdicts.append(bool(failed))
    assert 15 < sum(verdicts) < 45


@on(INTERPRETER)
@pytest.mark.parametrize("pair", [(0, 149), (130, 131)])
def test_a_repeat_is_found_anywhere_in_a_large_batch(target, pair):
    indices = list(range(150))
    indices[pair[1]] = pair[0]
    arguments = make_conv("cpu", (150,), {"indices": indices}, 150, channels=1, width=2, columns=1)
    with asserting(TWICE):
        gdn_ops.causal_conv1d_update(**arguments, backend="triton")


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in CASES if x.endswith((": outside", ": decreasing"))])
def test_assertions_are_compiled_in_and_stay_out_of_kernels_with_wgmma(name):
    make, message = CASES[name]
    with compile_only(90) as kernels:
        make("cpu")(backend="triton")
    asserting = [x for x in kernels if "__assertfail" in x.asm["ptx"]]
    assert any(message in x.asm["ttir"] for x in asserting)
    assert not any("wgmma" in x.asm["ptx"] or "overflow" in x.asm["ttir"] for x in asserting)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arguments",
    [
        ("gated_delta_rule_update: twice", "auto"),
        ("gated_delta_rule_update: twice", "triton", "compiled"),
        ("gated_delta_rule_update: twice", "triton", "packaged"),
        ("gated_delta_rule_prefill: fork of a live slot", "auto"),
        ("gated_delta_rule_verify: source written", "auto"),
        ("deferred_decode_step: outside", "auto"),
        ("causal_conv1d_prefill: decreasing", "triton"),
        ("chunk_gated_delta_rule: decreasing", "triton", "compiled"),
        ("gqa_attention: no page", "auto"),
        ("gqa_attention: no page", "triton", "compiled"),
    ],
    ids=" ".join,
)
def test_on_a_gpu(arguments):
    """Each in a process of its own, since a failed assertion ends the CUDA context."""
    command = [sys.executable, "-m", "tests.every_op.wrong_indices", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert "calling" in result.stdout, result.stderr[-2000:]
    assert "device-side assert triggered" in result.stderr, result.stderr[-2000:]
    assert CASES[arguments[0]][1] in result.stdout + result.stderr
