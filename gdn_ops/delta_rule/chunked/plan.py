"""The static shape of a call, and the kernel configurations that follow from it."""

from typing import NamedTuple

import torch

from gdn_ops._runtime import torch_private
from gdn_ops._runtime.device import Gpu
from gdn_ops._runtime.launch import cdiv, is_traced, next_power_of_2
from gdn_ops.delta_rule.arguments import DeltaRule


class Plan(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    chunk: int  # tokens
    key_block: int  # the whole key, padded to a power of two
    value_block: int  # the columns of the state that one scan program owns
    use_tma: bool
    scan_stages: int  # chunks whose tiles are in shared memory at once
    inter_key_block: int  # the channels that one program of the inter-chunk gradients owns
    by_channel: bool  # whether each key channel has its own gate

    @property
    def value_blocks(self) -> int:
        return cdiv(self.value_dim, self.value_block)

    @property
    def constants(self) -> dict[str, int]:
        """What every kernel is specialised on."""
        heads = {"H": self.key_heads, "HV": self.value_heads}
        return {**heads, "K": self.key_dim, "V": self.value_dim, "CHUNK": self.chunk}


def _lacks_scratch(call: DeltaRule) -> bool:
    """For TMA descriptors, of which every program of the grid builds its own."""
    return is_traced(call.k) and torch_private.undersizes_kernel_scratch()


def make_plan(call: DeltaRule, gpu: Gpu) -> Plan:
    key_heads, key_dim = (int(size) for size in call.k.shape[2:])
    value_heads, value_dim = (int(size) for size in call.v.shape[2:])
    key_block = next_power_of_2(key_dim)
    # Wide keys and fp32 each double the bytes of a tile; fewer tokens make up for them.
    bulk = (2 if key_block > 128 else 1) * (2 if call.k.dtype == torch.float32 else 1)
    if min(key_dim, value_dim) <= 32:
        bulk = max(bulk, 2)  # no wgmma then, whose narrow tiles ptxas 12.8 mixes up with wide ones
    roomy = gpu.shared_memory >= 200 * 1024
    return Plan(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        chunk=64 // bulk,
        key_block=key_block,
        value_block=min(next_power_of_2(value_dim), 64 if bulk == 1 else 32),
        use_tma=gpu.arch == 90 and bulk == 1 and not _lacks_scratch(call),
        scan_stages=3 if roomy else 2 if gpu.shared_memory >= 160 * 1024 else 1,
        inter_key_block=min(key_block, 64),
        by_channel=call.has_channel_gates,
    )
