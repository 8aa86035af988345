"""Reading, clearing, copying or saving a slot does what it appears to, in either kind of pool."""

import copy
import dataclasses
import io

import pytest
import torch
from torch.utils._pytree import tree_leaves

from gdn_ops.nn import RingPool, StatePool
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import REFERENCE, TRITON, on
from tests.nn.support import expected_layer, integers, make_layer, tokens_for

LIMIT = 2e-4
either_pool = pytest.mark.parametrize("ring_size", [None, 8])


def decoded(layer, x, ring_size=8, **options):
    """A pool of three slots whose slot 1 has decoded `[1, T, E]`, and that slot."""
    pool, slots = layer.new_pool(3, ring_size=ring_size, **options), integers([1], x.device)
    for token in x.unbind(1):
        layer.decode(token, pool, slots)
    return pool, slots


def saved_and_read(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_a_slot_with_deferred_tokens_reads_as_current(target):
    layer = make_layer(target.device, backend=target.backend)
    x = tokens_for(layer, 1, 2)
    assert_within(decoded(layer, x)[0].recurrent[1:2], expected_layer(layer, x)[2], LIMIT)


@on(REFERENCE, TRITON)
@either_pool
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("how", ["by hand", "int", "tensor", "copy of zeros"])
def test_a_cleared_slot_keeps_nothing_of_its_request(target, ring_size, drafts, how):
    layer = make_layer(target.device, backend=target.backend)
    old, x = tokens_for(layer, 1, 5) * torch.nan, tokens_for(layer, 1, 3)
    pool, slots = decoded(layer, old, ring_size)
    if drafts and ring_size:
        layer.verify(old[:, :2], pool, slots)
    if how == "by hand":
        pool.conv[1], pool.recurrent[1] = 0, 0
    elif how == "copy of zeros":
        pool.copy(1, sources=-1)
    else:
        pool.reset(1 if how == "int" else integers([-1, 1, 1], target.device))
    y = torch.cat([layer.decode(x[:, :1], pool, slots), layer.prefill(x[:, 1:], pool, slots)], 1)
    assert_within(y, expected_layer(layer, x)[0], LIMIT)


@on(REFERENCE, TRITON)
@either_pool
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_copied_slot_continues_as_its_source(target, ring_size, by_hand):
    layer = make_layer(target.device, backend=target.backend)
    x = tokens_for(layer, 1, 6)
    pool, _ = decoded(layer, x[:, :5], ring_size, k_contiguous=True)
    layer.decode(x[:, 0] * torch.nan, pool, integers([2], target.device))
    if by_hand:
        pool.conv[2], pool.recurrent[2] = pool.conv[1], pool.recurrent[1]
    else:
        pool.copy([-1, 2], sources=[0, 1])
    y = layer.decode(x[0, [5, 5]], pool, integers([1, 2], target.device))
    assert_within(y, expected_layer(layer, x)[0][0, [5, 5]], LIMIT)


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("compiled", [False, True])
def test_copies_read_before_they_write_and_padding_changes_nothing(target, compiled):
    buffers = [torch.randn(2, 4, *shape, device=target.device) for shape in [(5, 3), (2, 3, 4)]]
    want = [buffer.clone() for buffer in buffers]
    for x in want:
        x[1] = torch.stack([x[1, 0], x[1, 2], x[1, 1], 0 * x[1, 3]])

    def rearrange(conv, recurrent, slots, sources):
        pool = StatePool(conv[1], recurrent[1])
        pool.copy(slots, sources=sources)
        pool.reset(slots[:1])
        pool.reset(slots[:0])
        pool.reset(3)

    run = torch.compile(rearrange, backend="aot_eager", fullgraph=True) if compiled else rearrange
    run(*buffers, *integers([[-1, 1, 2, -7], [3, 2, 1, 0]], target.device))
    assert_same_bits(buffers, want)


@on(REFERENCE, TRITON)
@pytest.mark.parametrize("between", ["read", "save", "load", "copy", "deepcopy", "replace"])
def test_waiting_drafts_survive(target, between):
    layer = make_layer(target.device, backend=target.backend)
    x = tokens_for(layer, 1, 7)
    pool, slots = decoded(layer, x[:, :3])
    layer.verify(torch.cat([x[:, 3:5], x[:, :1]], 1), pool, slots)
    if between == "read":
        for _ in range(2):
            assert_within(pool.recurrent[1:2], expected_layer(layer, x[:, :3])[2], LIMIT)
    elif between == "save":
        pool.state_dict()
    elif between == "load":
        pool, saved = layer.new_pool(3, ring_size=3), saved_and_read(pool.state_dict())
        pool.load_state_dict(saved)
    elif between == "copy":
        pool.copy(slots + 1, sources=slots)
        slots += 1
    else:
        pool = copy.deepcopy(pool) if between == "deepcopy" else dataclasses.replace(pool)
    assert layer.accept(pool, slots, integers([2], target.device)).tolist() == [2]
    y = torch.cat([layer.decode(token, pool, slots) for token in x[:, 5:].split(1, 1)], 1)
    assert_within(y, expected_layer(layer, x)[0][:, 5:], LIMIT)


def test_saved_drafts_load_where_they_fit_and_a_plain_pool_takes_the_states():
    layer = make_layer(dtype=torch.bfloat16)
    pool, slots = decoded(layer, tokens_for(layer, 1, 2))
    assert pool.state_dict().keys() == {"conv", "recurrent"}
    layer.verify(tokens_for(layer, 1, 3), pool, slots)
    saved, plain, small = pool.state_dict(), layer.new_pool(3), layer.new_pool(3, ring_size=2)
    assert saved["draft_counts"].tolist() == [0, 3, 0]
    plain.load_state_dict(saved)
    assert_same_bits(plain.recurrent, pool.recurrent)
    with pytest.raises(ValueError, match="at most 2 drafts a slot for this pool's ring, got 3"):
        small.load_state_dict(saved)
    assert not any(x.any() for x in tree_leaves(small))


def test_the_layer_and_a_pytree_leave_the_writes_deferred():
    layer = make_layer()
    pool, slots = decoded(layer, tokens_for(layer, 1, 2))
    layer.verify(tokens_for(layer, 1, 2), pool, slots)
    layer.accept(pool, slots, slots)
    layer.prefill(tokens_for(layer, 1, 2), pool, slots + 1)
    assert isinstance(pool, RingPool) and repr(pool).startswith("RingPool(conv=")
    assert not tree_leaves(pool)[1][1].any() and pool.recurrent[1].any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.reset([0, 3]), ValueError, r"slots\[1\] must be one of the pool's 3 slots"),
        (lambda p: p.copy(0, sources=3), ValueError, r"sources\[0\] must be one of the pool's 3"),
        (lambda p: p.copy([0, 0], sources=[1, 2]), ValueError, "both write slot 0"),
        (lambda p: p.copy([0, 2], sources=1), ValueError, r"sources must have shape \[N\] = \[2\]"),
        (lambda p: p.reset([True]), TypeError, "slots must be a tensor, an int or a list of ints"),
        (lambda p: p.reset(torch.ones(3) > 0), TypeError, "slots must have dtype torch.int32"),
    ],
)
def test_wrong_slots_change_nothing(call, error, message):
    pool = make_layer().new_pool(3, ring_size=2)
    for tensor in tree_leaves(pool):
        tensor.fill_(1)
    with pytest.raises(error, match=message):
        call(pool)
    assert all((tensor == 1).all() for tensor in tree_leaves(pool))
