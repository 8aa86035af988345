"""A step's batch, and the projections and weights of a Qwen3.5 layer of 16/32 heads."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.inputs import D, Shape, draw_tokens, raw_gates

H, HV, WIDTH, DRAFTS = 16, 32, 4, 4
CHANNELS = (2 * H + HV) * D
DEVICE = "cuda"


class Batch(NamedTuple):
    """Every request continues from a state. Single tokens come before the prompt."""

    decodes: int = 0
    prompt: int = 0  # tokens
    verified: int = 0  # requests of DRAFTS tokens each, alone in their step
    pool_dtype: torch.dtype = torch.float32
    with_norm: bool = False  # for Qwen3.5, vLLM verifies in a kernel that includes the gated norm
    is_tree: bool = False  # only SGLang's drafts can be one

    @property
    def lengths(self) -> list[int]:
        return [DRAFTS] * self.verified + [1] * self.decodes + [self.prompt] * (self.prompt > 0)

    @property
    def name(self) -> str:
        if self.verified:
            kind = "tree" if self.is_tree else "chain and norm" if self.with_norm else "chain"
            return f"verify {kind}, batch {self.verified}"
        if self.prompt:
            return (
                f"mixed {self.decodes}x1 + {self.prompt}"
                if self.decodes
                else f"prefill {self.prompt}"
            )
        return (
            f"decode {'fp32' if self.pool_dtype == torch.float32 else 'bf16'}, batch {self.decodes}"
        )

    @property
    def traffic(self) -> int:
        states = 2 * len(self.lengths) + (DRAFTS - 1) * self.verified
        tokens = sum(self.lengths) * (CHANNELS + HV * D) * 2
        return tokens + states * HV * D * D * self.pool_dtype.itemsize

    def cu_seqlens(self, device: str) -> Tensor:
        edges = [0, *itertools.accumulate(self.lengths)]
        return torch.tensor(edges, dtype=torch.int32, device=device)


class Layer(NamedTuple):
    qkvz: Tensor  # [T, CHANNELS + HV * D]
    ba: Tensor  # [T, 2 * HV]
    conv_weight: Tensor  # [CHANNELS, WIDTH]
    A_log: Tensor
    dt_bias: Tensor

    def views(self) -> tuple[Tensor, Tensor, Tensor]:
        """qkv, b and a, with the projections' row strides."""
        return self.qkvz[:, :CHANNELS], self.ba[:, :HV], self.ba[:, HV:]


class LayerCall(NamedTuple):
    run: Callable[[], Tensor]
    states: dict[str, Tensor]  # that it writes


def draw_layer(batch: Batch) -> Layer:
    """The filter is mostly its last tap, so that keys stay similar through the conv."""
    q, k, v, g, beta = (x[0] for x in draw_tokens(Shape(H, HV, tuple(batch.lengths)), DEVICE))
    (a, b, A_log, dt_bias), _ = raw_gates(g, beta)
    qkvz = torch.cat([q * D**0.5, k * D**0.5, v, torch.randn_like(v)], 1).flatten(1)
    weight = 0.1 * torch.randn(CHANNELS, WIDTH, device=DEVICE)
    weight[:, -1] += 1
    return Layer(qkvz, torch.cat([b, a], 1), weight.bfloat16(), A_log, dt_bias.bfloat16())


def draw_slots(count: int) -> Tensor:
    """Both engines keep slot 0 for padding."""
    return torch.randperm(count, device=DEVICE).int() + 1


def unconstructed(kind: type, **attributes: Any) -> Any:
    """An engine's object without its constructor, which needs a whole configured engine."""
    instance: Any = object.__new__(kind)
    vars(instance).update(attributes)
    return instance


def as_a_later_layer(metadata: Any) -> None:
    """Our plugin does its index work in a step's first layer, as the engines do before it."""
    if hasattr(metadata, "gdn_ops_pass"):
        metadata.gdn_ops_pass[1].clear()
