"""The entry points that vLLM and SGLang call in each of their processes.

An engine loads every installed plugin, and importing `gdn_ops` registers ops and changes the key
of torch's compile caches. So these lie outside that package, and import it only when switched on.
"""

import importlib.metadata
import logging
import os

SWITCH = "GDN_OPS_PLUGIN"
# The plugins override private methods, which any other release may have changed.
TESTED_VERSIONS = {"vllm": "0.36.0", "sglang": "1.0.1"}


def register_vllm() -> None:
    if _is_wanted("vllm"):
        from gdn_ops.adapters.engines import vllm_kda, vllm_layers

        vllm_layers.register()
        vllm_kda.register()


def register_sglang() -> None:
    if _is_wanted("sglang"):
        from gdn_ops.adapters.engines import sglang_backend

        sglang_backend.register()


def _is_wanted(engine: str) -> bool:
    setting = os.environ.get(SWITCH, "")
    if setting in ("", "0"):
        return False
    version, tested = _installed_version(engine), TESTED_VERSIONS[engine]
    if setting != "1":
        reason = f"{SWITCH} must be 0 or 1, got {setting!r}"
    elif version.partition("+")[0] != tested:  # what follows names a build, such as cu130
        reason = f"the plugin is tested with {engine} {tested}, got {version}"
    else:
        return True
    logger = logging.getLogger(f"{engine}.gdn_ops")
    logger.warning("gdn_ops leaves the GDN layers to the engine: %s", reason)
    return False


def _installed_version(engine: str) -> str:
    try:
        return importlib.metadata.version(engine)
    except importlib.metadata.PackageNotFoundError:
        return "a source tree without a version"
