"""The models' RMS norms."""

from typing import Any

from torch import Tensor

from gdn_ops.adapters.transformers._subclass import Patched
from gdn_ops.norm.repeat import repeated_rms_norm


class ZeroCenteredNorm(Patched):
    def forward(self: Any, x: Tensor) -> Tensor:
        return repeated_rms_norm(x, self.weight, self.eps, zero_centered=True)


class PlainNorm(Patched):
    def forward(self: Any, x: Tensor) -> Tensor:
        return repeated_rms_norm(x, self.weight, self.variance_epsilon, zero_centered=False)
