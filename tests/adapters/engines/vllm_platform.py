"""A platform on which vLLM's GPU wheel builds its layers on the CPU, and takes their CUDA path."""


def find():
    return f"{__name__}.HostPlatform"


def __getattr__(name):
    """vLLM calls `find` while it is still importing itself."""
    if name != "HostPlatform":
        raise AttributeError(name)
    import torch
    from vllm.platforms.interface import Platform, PlatformEnum

    class HostPlatform(Platform):
        _enum = PlatformEnum.OOT
        device_name = device_type = "cpu"
        dist_backend = "gloo"

        @classmethod
        def current_device(cls):
            return torch.device("cpu")

        @classmethod
        def is_pin_memory_available(cls):
            return False

    return HostPlatform
