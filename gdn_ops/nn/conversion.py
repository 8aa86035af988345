"""Fills our layers from transformers' modules, which it knows by their children and attributes.

So it imports nothing of transformers, and serves models that are newer than this file. What such a
model does differently, the comparison at the end finds.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gdn_ops.nn.norm import RMSNorm
from gdn_ops.nn.unfused import is_plain

QWEN3_5 = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "norm", "out_proj"}
QWEN3_NEXT = {"in_proj_qkvz", "in_proj_ba", "conv1d", "norm", "out_proj"}
OLMO = {"q_proj", "k_proj", "v_proj", "g_proj", "a_proj", "b_proj", "conv1d", "o_norm", "o_proj"}
KDA = {"q_proj", "k_proj", "v_proj", "b_proj", "forget_gate", "conv1d", "o_norm", "o_proj"}
KIMI, LING = KDA | {"g_a_proj", "g_b_proj"}, KDA | {"g_proj"}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"}
PROBE_TOKENS = 24


def convert_mixer(cls: Any, source: Any, **options: Any) -> Any:
    children = _children(source, QWEN3_5, QWEN3_NEXT, OLMO)
    norm = source.o_norm if children == OLMO else source.norm
    layer = cls(
        source.hidden_size,
        source.num_k_heads,
        source.num_v_heads,
        source.head_k_dim,
        source.head_v_dim,
        conv_width=source.conv_kernel_size,
        norm_eps=norm.variance_epsilon,
        gate_activation=norm.activation,
        beta_scale=2.0 if getattr(source, "allow_neg_eigval", False) else 1.0,
        device="meta",
        **options,
    )
    layer.conv1d, layer.A_log, layer.dt_bias = source.conv1d, source.A_log, source.dt_bias
    layer.norm.weight = norm.weight
    layer.out_proj = source.o_proj if children == OLMO else source.out_proj
    if children == QWEN3_5:
        projections = [source.in_proj_qkv, source.in_proj_z, source.in_proj_a, source.in_proj_b]
    elif children == OLMO:
        projections = [_joined_qkv(source), source.g_proj, source.a_proj, source.b_proj]
    else:  # its rows go key head by key head
        H, K, group = source.num_k_heads, source.head_k_dim, source.value_dim // source.num_k_heads
        qkvz = _weight(source, "in_proj_qkvz").unflatten(0, (H, -1)).split([K, K, group, group], 1)
        ba = _weight(source, "in_proj_ba").unflatten(0, (H, -1)).chunk(2, 1)
        q, k, v, z, b, a = (part.flatten(0, 1) for part in (*qkvz, *ba))
        projections = [_linear(q, k, v), _linear(z), _linear(a), _linear(b)]
    layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_a, layer.in_proj_b = projections
    _compare(layer, source, source.conv1d.weight, lambda x: (layer(x), source(x)))
    return layer


def convert_channel_mixer(cls: Any, source: Any, **options: Any) -> Any:
    is_low_rank = _children(source, KIMI, LING) == KIMI
    gate, norm = source.forget_gate, source.o_norm
    _children(gate, {"f_a_proj", "f_b_proj"} if is_low_rank else {"f_proj"}, name="forget_gate")
    layer = cls(
        source.hidden_size,
        source.num_heads,
        source.num_heads,
        source.head_dim,
        source.head_dim,
        lower_bound=lower_bound_of(gate),
        conv_width=source.conv_kernel_size,
        norm_eps=norm.variance_epsilon,
        gate_activation=norm.activation,
        device="meta",
        **options,
    )
    layer.conv1d, layer.A_log, layer.dt_bias = source.conv1d, gate.A_log, gate.dt_bias
    if gate.A_log.dim() != 1:  # Kimi Linear's is [1, 1, H, 1]
        layer.A_log = nn.Parameter(gate.A_log.detach().flatten(), gate.A_log.requires_grad)
    layer.norm.weight, layer.out_proj = norm.weight, source.o_proj
    layer.in_proj_qkv, layer.in_proj_b = _joined_qkv(source), source.b_proj
    if is_low_rank:
        layer.in_proj_a = nn.Sequential(gate.f_a_proj, gate.f_b_proj)
        layer.in_proj_z = nn.Sequential(source.g_a_proj, source.g_b_proj)
    else:
        layer.in_proj_a, layer.in_proj_z = gate.f_proj, source.g_proj
    _compare(layer, source, layer._like_tokens(), lambda x: (layer(x), source(x)))
    return layer


def lower_bound_of(forget_gate: Any) -> float | None:
    """That of Ling's or GLM's bounded gate, or None for a softplus gate."""
    if getattr(forget_gate, "safe_gate", False):
        return forget_gate.lower_bound
    return getattr(forget_gate, "safe_gate_lower_bound", None)


def convert_attention(cls: Any, source: Any, **options: Any) -> Any:
    _children(source, ATTENTION)
    if (window := getattr(source, "sliding_window", None)) is not None:
        raise ValueError(f"layer must attend to all earlier tokens, got a window of {window}")
    config, D, norm = source.config, source.head_dim, source.k_norm
    H, HK = config.num_attention_heads, config.num_key_value_heads
    layer = cls(
        config.hidden_size,
        H,
        HK,
        D,
        output_gate=source.q_proj.out_features == 2 * H * D,
        norm_per_head=len(source.q_norm.weight) == D,
        # transformers' zero-centred norms, and no others, call their epsilon `eps`.
        zero_centered_norm=hasattr(norm, "eps"),
        norm_eps=norm.eps if hasattr(norm, "eps") else norm.variance_epsilon,
        device="meta",
        **options,
    )
    for name, child in list(layer.named_children()):
        if isinstance(child, RMSNorm):
            child.weight = getattr(source, name).weight
        else:
            setattr(layer, name, getattr(source, name))

    def last_outputs(x: Tensor) -> tuple[Tensor, Tensor]:
        """Without a mask not every implementation is causal, but all agree on the last token."""
        angles = torch.outer(torch.arange(PROBE_TOKENS), 0.8 ** torch.arange(D // 2)).repeat(
            1, 1, 2
        )
        cos, sin = angles.cos().to(x), angles.sin().to(x)
        return layer(x, cos, sin)[:, -1], source(x, (cos, sin), None)[0][:, -1]

    _compare(layer, source, norm.weight, last_outputs)
    return layer


def _children(source: Any, *layouts: set[str], name: str = "layer") -> set[str]:
    if not isinstance(source, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(source).__name__}")
    children = {child for child, _ in source.named_children()} - {"act"}
    if children not in layouts:
        expected = " or ".join(str(sorted(layout)) for layout in layouts)
        raise ValueError(
            f"{name} must have the submodules {expected}, got a {type(source).__name__} with "
            f"{sorted(children)}"
        )
    return children


def _weight(source: nn.Module, name: str) -> Tensor:
    projection = getattr(source, name)
    if not is_plain(projection, nn.Linear.forward) or projection.bias is not None:
        raise ValueError(
            f"layer.{name} must be a plain nn.Linear without bias, since its rows are rearranged; "
            f"got {type(projection).__name__}. Merge any adapter and remove any hook first"
        )
    return projection.weight


def _joined_qkv(source: nn.Module) -> nn.Linear:
    return _linear(*(_weight(source, name) for name in ("q_proj", "k_proj", "v_proj")))


def _linear(*weights: Tensor) -> nn.Linear:
    weight = torch.cat(weights)
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight.detach(), any(x.requires_grad for x in weights))
    return linear


def _compare(
    layer: Any, source: nn.Module, like: Tensor, run: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> None:
    """Our side runs the reference, which compiles nothing. Both sides run without dropout."""
    if like.is_meta:
        raise ValueError("layer must have its weights loaded, got one on the meta device")
    modes, backend = [(x, x.training) for x in source.modules()], layer.backend
    draws = torch.Generator().manual_seed(0)
    x = torch.randn(1, PROBE_TOKENS, layer.hidden_size, generator=draws, device="cpu").to(like)
    layer.train(source.training).backend = "reference"
    source.eval()
    try:
        with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
            got, want = (y.double() for y in run(x))
    finally:
        layer.backend = backend
        for module, mode in modes:
            module.training = mode
    # fla's fp32 kernels, which the source may run, multiply in TF32.
    limit = 1e-1 if like.dtype == torch.bfloat16 else 2e-2
    if not (error := (got - want).norm()) <= limit * want.norm():
        raise ValueError(
            f"layer must compute what {type(layer).__name__} does, but on random tokens this "
            f"{type(source).__name__} differs by {error / want.norm():.2g} of its output"
        )
