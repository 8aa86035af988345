"""What fla's Gated DeltaNet layer and Megatron's import from fla 0.6.2, and its KDA functions.

An option that gdn_ops lacks raises NotImplementedError and names itself.
"""

from gdn_ops.adapters.fla import _conv, _delta_rule, _kda, _norm
from gdn_ops.adapters.fla._conv import *  # noqa: F403
from gdn_ops.adapters.fla._delta_rule import *  # noqa: F403
from gdn_ops.adapters.fla._kda import *  # noqa: F403
from gdn_ops.adapters.fla._norm import *  # noqa: F403

__all__: list[str] = []
__all__ += _conv.__all__
__all__ += _delta_rule.__all__
__all__ += _kda.__all__
__all__ += _norm.__all__
