"""The models' RMS norms."""

from typing import Any

from torch import Tensor

from gdn_ops import rms_norm
from gdn_ops.adapters.transformers._subclass import Patched


class ZeroCenteredNorm(Patched):
    def forward(self: Any, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps, zero_centered_weight=True)


class PlainNorm(Patched):
    def forward(self: Any, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.variance_epsilon)
