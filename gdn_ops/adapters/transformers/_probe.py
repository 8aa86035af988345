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
    channels, heads = 2 * mixer.key_dim + mixer.value_dim, mixer.num_v_heads
    conv = next((x for x in mixer.conv1d.modules() if isinstance(x, nn.Conv1d)), None)
    if conv is None:
        raise ValueError(f"conv1d must be or hold a Conv1d, got {type(mixer.conv1d).__name__}")
    taps = _random(channels, 1, mixer.conv_kernel_size)
    bias = None if conv.bias is None else _random(channels)
    parts: dict[str, Any] = {
        "conv1d": _bare(conv, nn.Conv1d, weight=taps, bias=bias),
        "A_log": torch.linspace(-3, 0, heads, dtype=torch.float32),
        "dt_bias": _random(heads),
        "layer_idx": 0,
        mixin._out_name: nn.Identity(),
    }
    for name, width in zip(mixin._projections, mixin._widths(mixer), strict=True):
        parts[name] = functools.partial(_project, _random(RANK, width) / RANK**0.5)

    # Only the model's own norm is ever fused. Any other is called, so any may stand in for it.
    stock, norm = forward_owner(type(mixer)), GatedRMSNorm(mixer.head_v_dim, device="meta")
    for module in getattr(mixer, mixin._norm_name).modules():
        if type(module).forward.__module__ == stock.forward.__module__:
            norm = module
    weight = _random(mixer.head_v_dim)
    parts[mixin._norm_name] = _bare(norm, forward_owner(type(norm)), weight=weight)
    return _bare(mixer, stock, **parts)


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


def _project(weight: Tensor, x: Tensor) -> Tensor:
    return x[..., :RANK] @ weight[: x.shape[-1]]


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
