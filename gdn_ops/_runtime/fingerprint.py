"""Keeps compile caches from serving code built by another version of this package."""

import functools
import hashlib
from pathlib import Path

from gdn_ops._runtime import torch_private
from gdn_ops._runtime.backend import cute_is_installed


@functools.cache
def source_fingerprint() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def key_compile_caches_on_source() -> None:
    torch_private.key_compile_caches_on(f"{source_fingerprint()}-cute={cute_is_installed()}")
