"""Both pooled prefill ops against fp64, and against wrong indices."""

import random

import pytest
import torch

from gdn_ops._pools.routing import Routing
from gdn_ops._pools.table_triton import MOST_STEPPED_TOKENS, launch_table
from gdn_ops.delta_rule.chunked import pooled_scan_triton as scan_triton
from tests.delta_rule.prefill_support import (
    MAKERS,
    as_routing,
    assert_prefill_is_right,
    make_conv,
    make_delta_rule,
    prefill,
)
from tests.harness.compare import assert_same_bits
from tests.harness.targets import INTERPRETER, TRITON, on

for_both_ops = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
SHORT = {"cu_seqlens": [0, 1, 21], "indices": [2, 0], "sources": [1, 1]}


@for_both_ops
def test_a_mixed_batch_with_shared_sources_and_checkpoints(target, make):
    assert_prefill_is_right(make(target.device), target.backend)


@for_both_ops
def test_a_dense_batch_continues_in_place(target, make):
    arguments = make(target.device, (2, 11), {"indices": [3, 1]}, index_dtype=torch.int64)
    assert_prefill_is_right(arguments, target.backend)


@pytest.mark.parametrize(
    "how",
    [
        {"layout": "K padded", "pool_dtype": torch.bfloat16, "dims": (48, 80)},
        {"layout": "odd slots", "dtype": torch.float16, "heads": (2, 2)},
        {"layout": "slots last", "dtype": torch.float32},
    ],
    ids=lambda how: how["layout"],
)
def test_delta_rule_layouts_and_dtypes(target, how):
    assert_prefill_is_right(make_delta_rule(target.device, (1, 21), SHORT, **how), target.backend)


def test_delta_rule_options_and_strided_arguments(target):
    arguments = make_delta_rule(target.device, (1, 21), SHORT)
    arguments["k"] *= 0.1
    for name in ("q", "v", "a", "b", "dt_bias", "indices", "cu_seqlens"):
        arguments[name] = torch.stack([arguments[name]] * 2, -1)[..., 1]
    arguments["sources"] = arguments["sources"].long()
    options = {"scale": 0.5, "l2norm_qk": False, "beta_scale": 2.0}
    assert_prefill_is_right(arguments | options, target.backend)


@pytest.mark.parametrize(("width", "columns", "channels"), [(2, 1, 7), (3, 3, 520), (4, 4, 16)])
def test_conv_widths_and_layouts(target, width, columns, channels):
    how = {"width": width, "columns": columns, "channels": channels, "pool_dtype": torch.float32}
    arguments = make_conv(target.device, (1, 21), SHORT, **how) | {"activation": "none"}
    arguments["pool"] = arguments["pool"].mT.contiguous().mT[1:]
    arguments["x"] = torch.cat([arguments["x"]] * 2, -1)[..., channels:]
    assert_prefill_is_right(arguments | {"bias": None}, target.backend)


@for_both_ops
def test_a_checkpoint_may_replace_its_own_source(target, make):
    routing = {"indices": [1], "sources": [0], "start_positions": [63]}
    routing["checkpoints"] = [[0, 64, 0], [0, 64, 2]]
    assert_prefill_is_right(make(target.device, (1, 2), routing), target.backend)


@for_both_ops
@pytest.mark.parametrize("rows", [(3, 0), (0, 5)], ids=["no tokens", "no sequences"])
def test_empty_sequences_keep_fork_or_clear_a_slot(target, make, rows):
    routing = {"indices": [0, 1, 2], "sources": [0, 0, 2], "fresh": [False, False, True]}
    routing = {name: values[: rows[0]] for name, values in routing.items()}
    assert_prefill_is_right(make(target.device, rows, routing), target.backend)


@for_both_ops
def test_nan_stays_in_its_sequence_and_a_fresh_one_inherits_none(target, make):
    routing = {"cu_seqlens": [0, 1, 13, 25, 26], "indices": [0, 1, 2, 3]}
    clean = make(target.device, (1, 28), routing | {"fresh": [True, True, False, False]})
    dirty = {name: x.clone() for name, x in clean.items()}
    dirty["pool"].fill_(torch.nan)
    for name in dirty.keys() & set("xqkvab"):
        dirty[name][:, 13:] = torch.nan
    want, got = (prefill(arguments, target.backend) for arguments in (clean, dirty))
    assert_same_bits((got[:, :13], dirty["pool"][:2]), (want[:, :13], clean["pool"][:2]))
    assert not got[:, 26:].any()


@on(INTERPRETER, TRITON)
def test_a_lane_takes_several_sequences(target, monkeypatch):
    monkeypatch.setattr(scan_triton, "cdiv", lambda *_: 2)
    routing = {"cu_seqlens": [0, 9, 10, 20, 29], "indices": [3, 2, 1, 0]}
    arguments = make_delta_rule(target.device, (1, 29), routing, heads=(1, 1))
    assert_prefill_is_right(arguments, target.backend)


def test_checkpoints_are_filed_at_absolute_positions(target):
    """With beta = 1 and no decay the state is the last v, as is the conv's newest column."""
    device = target.device
    rule = make_delta_rule(device, (1, 256), {"indices": [0]}, 3, heads=(1, 1), dims=(16, 16))
    conv = make_conv(device, (1, 256), {"indices": [0]}, 3, channels=8)
    counts = torch.arange(1, 257, device=device)
    rule["v"][:], conv["x"][:] = counts[:, None, None], counts[:, None]
    rule["k"][:], rule["a"][:], rule["b"][:] = torch.eye(16)[0], -100, 100
    rule["pool"].zero_()
    for arguments in (rule | {"l2norm_qk": False}, conv):
        for start, end in [(0, 100), (100, 256)]:
            piece = {
                name: arguments[name][:, start:end] for name in arguments.keys() & set("xqkvab")
            }
            rows = [[0, 128, 1], [0, 256, 2]]
            piece |= as_routing(device, start_positions=[start], checkpoints=rows)
            prefill(arguments | piece, target.backend)
    for held in (rule["pool"][:, 0, 0], conv["pool"][..., -1]):
        assert [set(row) for row in held.round().tolist()] == [{256}, {128}, {256}]


@on(INTERPRETER, TRITON)
def test_the_table_of_more_sequences_and_checkpoints_than_a_block(target):
    draw, count, slots = random.Random(0), 300, 900
    sizes = [
        draw.choice([0, 1, MOST_STEPPED_TOKENS, MOST_STEPPED_TOKENS + 1, 200]) for _ in range(count)
    ]
    lists = {
        "indices": list(range(count)),
        "cu_seqlens": [sum(sizes[:n]) for n in range(count + 1)],
        "sources": [-1] * count,
        "fresh": [False] * count,
        "start_positions": [draw.randrange(64) for _ in sizes],
        "checkpoints": [[draw.randrange(-1, count), 64 * (m % 4), count + m] for m in range(270)],
    }
    routing = Routing(**as_routing(target.device, **lists))
    batch = torch.empty(1, sum(sizes), device=target.device)
    with torch._library.triton.set_wrap_triton_enabled(False):
        _, records, chunked, edges, targets, *_ = (
            x.tolist() for x in launch_table(routing, batch, slots)
        )
    routes = routing.routes(batch)
    for (_, first, last), (start, _, stops) in zip(records, routes, strict=True):
        found = zip(edges[first + 1 : last + 2], targets[first : last + 1], strict=True)
        assert (edges[first], list(found)) == (start, [stop[:2] for stop in stops])
    long = [n for n in range(count) if sizes[n] > MOST_STEPPED_TOKENS or len(routes[n].stops) > 1]
    assert chunked[1 : 1 + chunked[0]] == long
    assert set(edges[records[-1][2] + 1 :]) == {sum(sizes)}


@for_both_ops
@on(INTERPRETER)
@pytest.mark.usefixtures("past_assertions")
def test_indices_outside_the_pool_mean_no_slot(target, make):
    routing = SHORT | {"indices": [2**32, 3], "sources": [2**32 + 1, -2], "start_positions": [0, 0]}
    routing["checkpoints"] = [[1, 5, 3], [2, 5, 0], [2**32 + 1, 5, 1], [1, 2**32 + 5, 2]]
    arguments = make(target.device, (1, 21), routing, 3, torch.int64)
    assert_prefill_is_right(arguments, target.backend)


@for_both_ops
@pytest.mark.parametrize("edges", [[-9, 2**31 - 1, 3, 2], [12, 2, 30, -(2**31)]], ids=str)
@on(INTERPRETER)
@pytest.mark.usefixtures("past_assertions")
def test_wrong_cu_seqlens_touch_nothing_beyond_the_tensors(target, make, edges, monkeypatch):
    """Every tensor that the op allocates lies between guards, as does the pool."""
    routing = {"cu_seqlens": edges, "indices": [0, 1, 2], "start_positions": [0, 0, 0]}
    routing["checkpoints"] = [[0, 5, 3], [1, 11, 4]]
    arguments, buffers = make(target.device, (1, 20), routing, 7), []
    memory = arguments["pool"]
    before = memory.clone()

    def guarded(like, *shape, **options):
        size = torch.empty(*shape, device="meta").shape
        buffers.append(like.new_full((size.numel() + 8192,), 77, **options))
        return buffers[-1][4096:-4096].view(size)

    monkeypatch.setattr(torch.Tensor, "new_empty", guarded)
    prefill(arguments | {"pool": memory[1:-1]}, target.backend)
    assert_same_bits(memory[[0, -1]], before[[0, -1]])
    assert buffers
    assert all((torch.cat([x[:4096], x[-4096:]]) == 77).all() for x in buffers)
