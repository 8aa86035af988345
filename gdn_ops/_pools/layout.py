"""How the matrices of a pool of states lie in memory."""

from gdn_ops._runtime.launch import VECTOR_BYTES
from gdn_ops._runtime.pool_view import PoolView


def state_layout(states: PoolView) -> str:
    """Which dimension of `[P, HV, K, V]` can be read in vectors: "K", "V", or else "strided"."""
    _, _, key_dim, value_dim = states.shape
    by_slot, by_head, by_key, by_value = states.strides
    vector = VECTOR_BYTES // states.base.element_size()
    if by_slot % vector != 0 or by_head % vector != 0 or states.offset % vector != 0:
        return "strided"
    if by_value == 1 and by_key == value_dim:
        return "V"
    if by_key == 1 and by_value == key_dim:
        return "K"
    return "strided"
