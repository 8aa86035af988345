"""Gated DeltaNet kernels as PyTorch custom ops. Importing registers every `torch.ops.gdn.*` op."""

from gdn_ops._runtime.fingerprint import key_compile_caches_on_source as _key_compile_caches
from gdn_ops.chunk import *  # noqa: F403
from gdn_ops.conv import *  # noqa: F403
from gdn_ops.decode import *  # noqa: F403
from gdn_ops.norm import *  # noqa: F403
from gdn_ops.wy import *  # noqa: F403

from gdn_ops import nn  # noqa: F401  # isort: skip

__version__ = "0.1.0"

_key_compile_caches()
