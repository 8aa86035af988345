"""The models' RMS norms."""

from typing import Any

from torch import Tensor

from gdn_ops import rms_norm
from gdn_ops.adapters.transformers._subclass import Patched


class Norm(Patched):
    _part = "norms"

    def _normalise(self: Any, x: Tensor, **options: Any) -> Tensor:
        backend: Any = "triton" if self._backend == "cute" else self._backend  # its only kernel
        return rms_norm(x, self.weight, backend=backend, **options)


class ZeroCenteredNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        return self._normalise(x, eps=self.eps, zero_centered_weight=True)


class PlainNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        return self._normalise(x, eps=self.variance_epsilon)
