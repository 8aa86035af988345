"""Our kernels inside vLLM and SGLang. `gdn_ops_plugins` has the entry points.

Only `vllm_layers` and `sglang_backend` import an engine.
"""
