"""Serve two requests that share a system prompt: cache it, prefill the rest, and decode.

Decode runs at a fixed batch size with padding, as it would in a CUDA graph. Random vectors stand
in for the tokens' hidden states.
"""

import torch
from torch import Tensor

import gdn_ops
from gdn_ops.nn import GatedDeltaNet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, PREFIX_SLOT, PADDING, STEPS = 64, 7, -1, 4


def ints(*values: int) -> Tensor:
    return torch.tensor(values, device=DEVICE)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    layer = GatedDeltaNet(WIDTH, 2, 4, key_head_dim=32, value_head_dim=32, device=DEVICE)
    pool = layer.new_pool(8)
    system, *prompts = (torch.randn(length, WIDTH, device=DEVICE) for length in (64, 20, 9))

    # A source of -1 starts from a zero state.
    layer.prefill(system[None], pool, ints(PREFIX_SLOT), sources=ints(-1))

    # Both requests continue from the cached state, into slots 0 and 1, in one packed call.
    packed, sources = torch.cat(prompts)[None], ints(PREFIX_SLOT, PREFIX_SLOT)
    with gdn_ops.debug_indices():  # would raise if two requests wrote the same slot
        layer.prefill(packed, pool, ints(0, 1), cu_seqlens=ints(0, 20, 29), sources=sources)

    slots = ints(0, 1, PADDING, PADDING)
    tokens = torch.randn(STEPS, len(slots), WIDTH, device=DEVICE)
    outputs = torch.stack([layer.decode(x, pool, slots) for x in tokens])

    for n, prompt in enumerate(prompts):
        expected = layer(torch.cat([system, prompt, tokens[:, n]])[None])[0, -STEPS:]
        error = (outputs[:, n] - expected).norm() / expected.norm()
        print(f"request {n}: relative difference from running it whole and alone: {error:.1e}")
        assert error < 1e-3


if __name__ == "__main__":
    main()
