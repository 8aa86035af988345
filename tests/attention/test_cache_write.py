import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gdn_ops.attention.cache_write import gather_slots, scatter_slots
from tests.delta_rule.recurrent_support import (
    POOL_LAYOUTS,
    STRIDED_LAYOUTS,
    make_pool,
    whole_memory,
)
from tests.harness.compare import assert_same_bits
from tests.harness.targets import TRITON, on
from tests.nn.support import integers


@given(
    layout=st.sampled_from(POOL_LAYOUTS + STRIDED_LAYOUTS),
    has_heads=st.booleans(),
    slots=st.lists(st.integers(-2, 5), unique=True, max_size=5),
)
def test_copies_move_the_named_slots_and_nothing_else(target, layout, has_heads, slots):
    pool = make_pool((4, 2, 80, 48), layout, torch.bfloat16, target.device)
    pool = pool if has_heads else pool[:, 1]
    indices, live = integers(slots, target.device), [slot for slot in slots if 0 <= slot < 4]

    states = gather_slots(pool, indices, indices == 1, target.backend)
    for state, slot in zip(states, slots, strict=True):
        assert_same_bits(state, pool[slot] if slot in live and slot != 1 else 0 * pool[0])

    states, want = torch.randn(states.shape, device=target.device), whole_memory(pool).clone()
    for slot in live:
        view = want.as_strided(pool.shape, pool.stride(), pool.storage_offset())
        view[slot] = states[slots.index(slot)]
    scatter_slots(states, pool, indices, target.backend)
    assert_same_bits(whole_memory(pool), want)


@on(TRITON)
def test_a_slot_beyond_32_bit_offsets(target):
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of GPU memory")
    pool = torch.zeros(4097, 32, 128, 128, dtype=torch.bfloat16, device="cuda")
    states, slots = torch.ones_like(pool[:1]), integers([4096], "cuda")
    scatter_slots(states, pool, slots)
    assert_same_bits(pool[4096:], states)
    assert_same_bits(gather_slots(pool, slots), states)
    assert pool[:4096].amax() == 0
