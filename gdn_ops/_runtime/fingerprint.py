"""Keeps compile caches from serving code built by another version of this package."""

import functools
import hashlib
from pathlib import Path

import torch._inductor.config

from gdn_ops._runtime.backend import cute_is_installed


@functools.cache
def source_fingerprint() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def key_compile_caches_on_source() -> None:
    """torch keys its graph caches on an op's name, not its body; this setting is in the key."""
    key = f"{source_fingerprint()}-cute={cute_is_installed()}"
    config, setting = torch._inductor.config, "unsafe_marked_cacheable_functions"
    # Newer torch notices only an assignment, and keeps it per thread; others see the default.
    setattr(config, setting, getattr(config, setting) | {"gdn_ops": key})
    vars(config)["_config"][setting].default["gdn_ops"] = key
