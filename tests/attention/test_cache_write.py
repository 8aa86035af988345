import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gdn_ops.attention.cache_write import Scatter, scatter_op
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
    slots=st.lists(st.integers(-2, 5), unique=True, max_size=5),
)
def test_it_writes_the_named_slots_and_nothing_else(target, layout, slots):
    pool = make_pool((4, 2, 80, 48), layout, torch.bfloat16, target.device)[:, 1]
    indices, live = integers(slots, target.device), [slot for slot in slots if 0 <= slot < 4]

    states, want = torch.randn(len(slots), 80, 48, device=target.device), whole_memory(pool).clone()
    for slot in live:
        view = want.as_strided(pool.shape, pool.stride(), pool.storage_offset())
        view[slot] = states[slots.index(slot)]
    scatter_op(Scatter(states, pool, indices, target.backend))
    assert_same_bits(whole_memory(pool), want)


@on(TRITON)
def test_a_slot_beyond_32_bit_offsets(target):
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of GPU memory")
    pool = torch.zeros(4097, 4096, 128, dtype=torch.bfloat16, device="cuda")
    states, slots = torch.ones_like(pool[:1]), integers([4096], "cuda")
    scatter_op(Scatter(states, pool, slots))
    assert_same_bits(pool[4096:], states)
    assert pool[:4096].amax() == 0
