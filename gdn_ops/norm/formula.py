"""The one formula of which every norm here is a case, and the tensors that take part in it.

    s  = drop(x * rowscale) + drop(x1) + residual
    n  = c / sqrt(sum(c * c) / count + eps)       c = s - mean(s) for LayerNorm, else s
    y  = (n * weight + bias) * activation(gate)   count = 1 for the L2 norm, else the width
    y1 = n * weight1 + bias1

An absent tensor is None and its term is left out. The ops allocate results; backends fill them.
"""

from typing import Literal, NamedTuple

from torch import Tensor


class Formula(NamedTuple):
    kind: Literal["l2", "rms", "layer"]
    eps: float
    activation: str = "silu"
    dropout_p: float = 0.0
    zero_centered_weight: bool = False


class Inputs(NamedTuple):
    x: Tensor
    x1: Tensor | None = None
    residual: Tensor | None = None
    gate: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    weight1: Tensor | None = None
    bias1: Tensor | None = None
    rowscale: Tensor | None = None
    seed: Tensor | None = None  # there is dropout exactly if there is a seed


class Outputs(NamedTuple):
    y: Tensor
    y1: Tensor | None = None
    summed: Tensor | None = None
    kept: Tensor | None = None
    kept1: Tensor | None = None


class Saved(NamedTuple):
    """What backward reads. It takes s from `summed` if that is there, else forms it again."""

    x: Tensor | None
    x1: Tensor | None = None
    summed: Tensor | None = None
    gate: Tensor | None = None
    weight: Tensor | None = None
    weight1: Tensor | None = None
    rowscale: Tensor | None = None
    seed: Tensor | None = None


class OutputGradients(NamedTuple):
    y: Tensor
    y1: Tensor | None = None
    summed: Tensor | None = None


class InputGradients(NamedTuple):
    x: Tensor | None
    x1: Tensor | None = None
    residual: Tensor | None = None
    gate: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    weight1: Tensor | None = None
    bias1: Tensor | None = None
    rowscale: Tensor | None = None
