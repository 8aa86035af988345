"""Every use of a name that torch does not promise to keep, but for the DTensor strategies.

Names that we can do without, or that a CPU build lacks, are looked up on use.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.virtualized import V
from torch._library.triton import set_wrap_triton_enabled
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

_ROUTINE_KEYS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_profiling = torch.autograd._profiler_enabled
_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(
    torch._C.DispatchKey.AutocastCUDA
)
is_transformed = torch._C._are_functorch_transforms_active  # inside a `torch.func` transform
unwrap_if_dead = torch._C._functorch.unwrap_if_dead  # the tensor in a finished transform's wrapper
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def is_observed() -> bool:
    """By a torch function mode, the profiler, a `torch.func` transform or forward-mode AD."""
    return (
        _has_function_mode()
        or _is_profiling()
        or is_transformed()
        or forward_ad._current_level >= 0
    )


def is_in_backward() -> bool:
    """Whether autograd's engine is running this, as when a checkpoint recomputes."""
    return torch._C._current_graph_task_id() != -1


def is_in_forward_ad() -> bool:
    """Inside `torch.func.jvp` or a `dual_level`."""
    return forward_ad._current_level >= 0


def is_innermost_transform_grad() -> bool:
    """Or `vjp`, on which `grad` and `jacrev` are built."""
    innermost = torch._C._functorch.peek_interpreter_stack()
    return innermost is not None and innermost.key() == torch._C._functorch.TransformType.Grad


def below_autocast() -> AbstractContextManager[None]:
    """As torch's own ops run once they have cast. Unlike `torch.autocast`, no tracer sees it."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


def has_dispatch_mode() -> bool:
    """Or anything else that adds a dispatch key to every op."""
    return torch._C._dispatch_tls_local_include_set().raw_repr() & ~_ROUTINE_KEYS != 0


def outside_dispatch_modes() -> AbstractContextManager[object]:
    """A tensor that is made inside is real, and a constant of any graph being traced."""
    return _disable_current_modes()


def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(device: int) -> int:
    """Its raw handle, as Triton and Inductor get it. The public way takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(device)


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """Takes sizes, strides and a dtype. It allocates on the current GPU as Inductor does."""
    fast = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if fast is not None and device.type == "cuda":
        return fast
    return lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device=device
    )


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A C++ test that other tensors have the metadata of these, under the same dispatch keys.

    It always answers no if this torch has no such guard, and for a tensor that is given twice.
    """
    guard = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if guard is None:
        return lambda *others: False
    return guard(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def launching_triton_directly() -> AbstractContextManager[None]:
    """As in the eager body of a `triton_op`: `wrap_triton` returns the kernel itself."""
    return set_wrap_triton_enabled(False)


def is_functional(tensor: Tensor) -> bool:
    """Whether AOTAutograd is tracing it."""
    return isinstance(tensor, FunctionalTensor)


def traced_base(tensor: Tensor) -> Tensor | None:
    """The base of a view that was taken inside the graph being traced."""
    if not isinstance(tensor, FunctionalTensor):
        return None
    return tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base


class _CacheKey(CustomGraphModulePass):
    def __init__(self, key: str) -> None:
        self.key = key

    def __call__(self, module: torch.fx.GraphModule) -> None:
        """It belongs to no device, so it never runs."""

    def uuid(self) -> str:
        return self.key


def key_compile_caches_on(key: str) -> None:
    """torch keys its graph caches on an op's name, not its body, and on every device's own pass.

    Any setting would do, until a user assigned it.
    """
    custom_backend_passes["gdn_ops"] = _CacheKey(key)


def undersizes_kernel_scratch() -> bool:
    """Whether Inductor will use a C++ wrapper that gives a kernel the scratch of one program."""
    if torch.compiler.is_exporting():
        return torch.__version__ < "2.12"
    # The wrapper that compiles its kernels lazily, which no package uses, was mended later.
    return torch._inductor.config.cpp_wrapper and torch.__version__ < "2.13"


def tries_kernels_on_stand_ins() -> bool:
    """Whether Inductor will run the kernels of the graph being traced before it has inputs."""
    config = torch._inductor.config
    has_cpp_wrapper = torch.compiler.is_exporting() or config.cpp_wrapper
    return has_cpp_wrapper or bool(config.triton.autotune_at_compile_time)


def builds_a_package() -> bool:
    """Whether AOTInductor is tracing. `is_exporting` is true for `torch.export` too."""
    return V.aot_compilation is True


def mark_static_address(tensor: Tensor) -> None:
    """Without it mode="reduce-overhead" skips CUDA graphs, because an input is mutated."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def graph_break_count() -> int:
    return sum(torch._dynamo.utils.counters["graph_break"].values())


def compiled_graph_count() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def functional_collectives() -> Any:
    """Their ops, with autograd. It imports `torch.distributed`, which a build may lack."""
    import torch.distributed._functional_collectives

    return torch.ops._c10d_functional


def check(condition: bool) -> None:
    """Asserts a condition on sizes, and tells a tracer that it holds."""
    torch._check(condition)


def has_hooks(module: torch.nn.Module) -> bool:
    """Of its own. Global ones belong to profilers, which should see the usual path."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def register_pytree(cls: type, name: str, fields: Callable[[Any], dict[str, Tensor]]) -> None:
    """As `torch.export.register_dataclass`, but with the values that `fields` gives."""

    def flatten(node: Any) -> tuple[list[Any], Any]:
        return list(fields(node).values()), [list(fields(node)), []]

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        return [(_pytree.GetAttrKey(key), x) for key, x in fields(node).items()], list(fields(node))

    _pytree._private_register_pytree_node(
        cls,
        flatten,
        lambda values, _: cls(*values),
        serialized_type_name=name,
        flatten_with_keys_fn=flatten_with_keys,
    )


def assert_async(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)
