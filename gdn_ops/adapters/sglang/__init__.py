"""Drop-in replacements for SGLang's kernels, with the originals' names and signatures."""

from gdn_ops.adapters.sglang import _delta_rule, _norm
from gdn_ops.adapters.sglang._delta_rule import *  # noqa: F403
from gdn_ops.adapters.sglang._norm import *  # noqa: F403

__all__: list[str] = []
__all__ += _delta_rule.__all__
__all__ += _norm.__all__
