"""Checks a mixin against the mixer that it is to replace, on a few random tokens.

Both run on a stand-in with the mixer's settings and small weights of its own, since the real ones
may be on a GPU, sharded, quantised or not loaded yet.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from gdn_ops.adapters.transformers._channel_delta_net import ChannelDeltaNet
from gdn_ops.adapters.transformers._subclass import forward_owner, mix_in
from gdn_ops.nn import GatedRMSNorm

TOLERANCE = 1e-3  # fp32 rounding gives about 1e-6, and another formula far more than this
RANK = 8  # of the stand-in's projections
PIECES = (5, 1, 3)  # a prefill, a decode step and a continuation
NOT_SETTINGS = {*vars(nn.Module()), "forward", "_old_forward", "_hf_hook", "layer_idx"}


def fingerprint(mixer: nn.Module) -> tuple[Any, ...]:
    """Equal for the mixers of a model that one check covers."""
    simple = (bool, int, float, str, tuple, type(None))
    return tuple(
        (name, type(module), repr([x for x in _settings(module).items() if type(x[1]) in simple]))
        for name, module in mixer.named_modules()
    )


def check_against_stock(mixer: Any, mixin: Any) -> None:
    stock = forward_owner(type(mixer))
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)
        stand_in = _stand_in(mixer, mixin)
        x = _random(2, sum(PIECES), getattr(mixer, "hidden_size", RANK))
        try:
            want = _results(functools.partial(_in_plain_pytorch(stock.forward), stand_in), x)
        except Exception as error:
            unknown = [name for name, value in vars(stand_in).items() if value is NotImplemented]
            raise ValueError(
                "its forward must run on the parts of a Gated DeltaNet layer and transformers' "
                f"cache, got {error!r}" + (f"; it also holds {unknown}" if unknown else "")
            ) from error
        mix_in(stand_in, mixin)
        stand_in._backend = "reference"
        for name, got in _results(stand_in, x).items():
            distance = torch.inf
            if got.shape == want[name].shape:
                distance = ((got - want[name]).norm() / want[name].norm()).item()
            if not distance <= TOLERANCE:
                raise ValueError(
                    f"its {name} must be within {TOLERANCE} of a Gated DeltaNet layer's on random "
                    f"tokens, got a relative difference of {distance:.2g}"
                )


def _results(forward: Callable[..., Tensor], x: Tensor) -> dict[str, Tensor]:
    mask = torch.arange(x.shape[1]) >= torch.tensor([[0], [2]])
    layer: Any = LinearAttentionLayer()
    cache = Cache(layers=[layer])
    return {
        "output": forward(x, None, mask),
        "output with a cache": torch.cat([forward(y, cache, None) for y in x.split(PIECES, 1)], 1),
        "cached conv state": layer.conv_states[0],
        "cached recurrent state": layer.recurrent_states[0],
    }


def _stand_in(mixer: Any, mixin: Any) -> Any:
    conv = next((x for x in mixer.conv1d.modules() if isinstance(x, nn.Conv1d)), None)
    if conv is None:
        raise ValueError(f"conv1d must be or hold a Conv1d, got {type(mixer.conv1d).__name__}")
    stock, sized, parts = forward_owner(type(mixer)), mixer, dict[str, Any](layer_idx=0)
    if issubclass(mixin, ChannelDeltaNet):
        # transformers' chunks of 64 heads would take seconds, and a gigabyte.
        fewer = {"num_heads": 2, "qkv_dim": 2 * mixer.qkv_dim // mixer.num_heads}
        sized = types.SimpleNamespace(head_dim=mixer.head_dim, **fewer)
        gate = _stock_part(mixer.forget_gate, stock)
        parts |= fewer | {"forget_gate": _stand_in_gate(gate, mixin, sized)}
    else:
        parts |= {"A_log": _rates(mixer.num_v_heads), "dt_bias": _random(mixer.num_v_heads)}

    sizes = mixin._sizes(sized)
    taps = _random(sizes.channels, 1, mixer.conv_kernel_size)
    bias = None if conv.bias is None else _random(sizes.channels)
    parts["conv1d"] = _bare(conv, nn.Conv1d, weight=taps, bias=bias, groups=sizes.channels)
    parts[mixin._out_name] = nn.Identity()
    for name, width in zip(mixin._projections, mixin._widths(sized), strict=True):
        parts[name] = _projection(width)

    # Only the model's own norm is ever fused. Any other is called, so any may stand in for it.
    norm = _stock_part(getattr(mixer, mixin._norm_name), stock)
    if norm is None:
        norm = GatedRMSNorm(sizes.V, device="meta")
    parts[mixin._norm_name] = _bare(norm, forward_owner(type(norm)), weight=_random(sizes.V))
    return _bare(mixer, stock, **parts)


def _stand_in_gate(gate: nn.Module | None, mixin: Any, sized: Any) -> nn.Module:
    if gate is None:
        return AnyGate(sized.num_heads, sized.head_dim)
    parts: dict[str, Any] = {name: _projection(sized.qkv_dim) for name in mixin._decay_projections}
    parts |= {"A_log": _rates(sized.num_heads).view(1, 1, -1, 1), "dt_bias": _random(sized.qkv_dim)}
    return _bare(gate, forward_owner(type(gate)), **vars(sized), **parts)


class AnyGate(nn.Module):
    """Stands in for a `forget_gate` that is not the model's own, and so is always called."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.g = -_random(*shape).abs()

    def forward(self, x: Tensor) -> Tensor:
        return self.g.expand(*x.shape[:2], -1, -1)


def _stock_part(part: nn.Module, stock: type[nn.Module]) -> nn.Module | None:
    """The module from the model's own file that `part` is or wraps."""
    home = stock.forward.__module__
    return next((x for x in part.modules() if type(x).forward.__module__ == home), None)


def _bare(module: nn.Module, cls: type[nn.Module], **parts: Any) -> Any:
    """With `module`'s settings and these parts. Using any other part of it fails."""
    bare = object.__new__(cls)
    nn.Module.__init__(bare)
    held = module._parameters | module._buffers | module._modules
    others = {name: None if part is None else NotImplemented for name, part in held.items()}
    vars(bare).update(_settings(module) | others | parts)
    return bare


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in NOT_SETTINGS}


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def _rates(heads: int) -> Tensor:
    """An `A_log`."""
    return torch.linspace(-3, 0, heads, dtype=torch.float32)


def _projection(width: int) -> Callable[[Tensor], Tensor]:
    weight = _random(RANK, width) / RANK**0.5
    return lambda x: x[..., :RANK] @ weight[: x.shape[-1]]


def _in_plain_pytorch(forward: Any) -> Callable[..., Tensor]:
    """A copy of `forward` that calls the functions of its file without their decorators.

    Those would hand CPU tensors to fla's kernels if it is installed, or else log a warning.
    """
    forward = inspect.unwrap(forward)
    names = dict(forward.__globals__)

    def copy(function: Any) -> Any:
        new = types.FunctionType(
            function.__code__, names, None, function.__defaults__, function.__closure__
        )
        new.__kwdefaults__ = function.__kwdefaults__
        return new

    for name, value in forward.__globals__.items():
        if isinstance(value, nn.Module):  # the `kernels` package makes each a module
            value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
        if inspect.isfunction(value):
            function = inspect.unwrap(value)
            if getattr(function, "__globals__", None) is forward.__globals__:
                names[name] = copy(function)
    return copy(forward)
