"""Refuses the keywords that fla would act on, or would drop in silence."""

from collections.abc import Collection, Iterable

from torch import Tensor


def check_keywords(function: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"{function} got an unexpected keyword argument {name!r}")


def check_host_copy(cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None) -> None:
    if cu_seqlens is None and cu_seqlens_cpu is not None:
        raise ValueError("cu_seqlens_cpu needs cu_seqlens, got None")


def refuse(**requested: bool) -> None:
    for name, is_requested in requested.items():
        if is_requested:
            raise NotImplementedError(f"gdn_ops does not support fla's {name}")
