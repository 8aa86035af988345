"""Defines an op, its fake and its opaque twin from one NamedTuple of arguments, and calls it.

The op is a `triton_op`, so tracers see its Triton launches. They can see neither into a reference,
which reads its indices on the host, nor into CuTe DSL. For those backends a traced op calls its
twin `gdn::_opaque_<name>`, a `custom_op` that does at run time what the eager op does.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling
from torch.utils.flop_counter import register_flop_formula

from gdn_ops._runtime import autocast, rehearsal, replay, torch_private
from gdn_ops._runtime.autograd import Backward, Formula, Transformed
from gdn_ops._runtime.backend import choose_backend
from gdn_ops._runtime.checks import check_no_grad
from gdn_ops._runtime.launch import is_traced, on_device_of
from gdn_ops._runtime.notice import announced
from gdn_ops._runtime.pool_view import pack_views, unpack_views
from gdn_ops._runtime.replay import UNRECORDED, Launch
from gdn_ops._runtime.schema import Field, Schema, signature_of
from gdn_ops._runtime.vmap import Batching, fold_samples, map_samples

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
Run = Callable[[Arguments, str, Launch], Any]
Cast = Callable[[Arguments, torch.dtype], Arguments]
# Every call inside a `torch.func` transform comes here first.
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
_LIBRARY = torch.library.Library("gdn", "FRAGMENT")


def _with_signature(function: Callable[..., Any], signature: inspect.Signature) -> Any:
    def prototype(*values: Any) -> Any:
        return function(*values)

    prototype.__signature__ = signature  # type: ignore[attr-defined]
    return prototype


class Op(Generic[Arguments]):
    """Public functions call this, which does what `torch.ops.gdn.<name>` does in less host time.

    A result that the op gives as an empty stand-in may be None here.
    """

    def __init__(
        self,
        name: str,
        run: Run[Arguments],
        fake: Callable[[Arguments], Any],
        check: Callable[[Arguments], object] | None,
        choose: Callable[[Arguments], str] | None,
        mutates: Sequence[str],
        trains_with: str | None,
        fixed: Mapping[str, Any],
        rehearses: Sequence[str],
    ) -> None:
        self.name, self.run, self.check, self.choose = name, run, check, choose
        self.trains_with, self.mutates = trains_with, mutates
        self.fake, self.rehearses = fake, rehearses
        self.formula: Formula | None = None
        self.cast: Cast[Arguments] | None = None
        self.batching: Batching | None = None
        arguments, *_, results = run.__annotations__.values()
        self.schema = schema = Schema(arguments, fixed)
        self.written = replay.select([schema.all_names.index(pool) for pool in mutates])

        body = _with_signature(self._body, signature_of(schema.fields, results))
        self.definition: Any = torch.library.triton_op(f"gdn::{name}", body, mutates_args=mutates)
        self.overload = getattr(torch.ops.gdn, name).default
        torch.library.register_vmap(self.overload, self.vmap)
        if not mutates:
            self.usual_transform = torch.library.get_kernel(self.overload, TRANSFORMS_KEY)
            _LIBRARY.impl(name, self._transform, TRANSFORMS_KEY, with_keyset=True)

        fields = [Field(field.name, field.annotation) for field in schema.fields]
        fields += [Field("geometry", Sequence[int])] * bool(mutates)
        body = _with_signature(self._twin_body, signature_of(fields, results))
        self.twin = torch.library.custom_op(
            f"gdn::_opaque_{name.lstrip('_')}", body, mutates_args=mutates
        )
        self.twin.register_fake(lambda *given: _filled(fake(self._from_twin(given)), given[0]))

    def __call__(self, call: Arguments) -> Any:
        schema, is_eager = self.schema, not is_compiling()
        if self.cast is not None and is_eager and torch_private.is_any_autocast_enabled():
            call = self._autocast(call)  # a replay would skip the dispatcher's cast
        values = call if schema.inner is None else schema.flatten(call)
        if is_eager and (found := replay.find_unobserved(self.name, values)):
            recording, addresses, requires_grad = found
            if not (requires_grad and torch.is_grad_enabled()):
                if self.mutates:
                    increment_version(self.written(values))
                return recording.run(addresses)
            if self.formula is not None:
                return self.formula.apply(call, functools.partial(recording.run, addresses))
        schema.check_types(values)
        if self.trains_with is not None:
            check_no_grad(self.name, self.trains_with, schema.all_names, values)
        if is_eager and self.rehearses and self.formula is not None and torch.is_grad_enabled():
            # Below the dispatcher, `_run_eagerly` cannot rehearse the backward too.
            rehearsal.rehearse_if_first(self.name, schema.given(values), self.overload)
        return self.overload(*schema.given(values))

    def register_backward(
        self, save: Callable[[Arguments, Any], Any] | None = None, constant: Sequence[int] = ()
    ) -> Callable[[Backward], Backward]:
        """Decorates a backward function. `Formula` describes it and these arguments."""

        def register(backward: Backward) -> Backward:
            self.formula = formula = Formula(self.schema, backward, save, constant)
            self.definition.register_autograd(formula.backward, setup_context=formula.setup_context)
            return backward

        return register

    def register_autocast(self, cast: Cast[Arguments]) -> Cast[Arguments]:
        """`cast(call, dtype)` gives the call to make under autocast. The call is unchecked."""

        def kernel(*given: Any) -> Any:
            given = self._autocast_given(given)
            with torch_private.below_autocast():
                return self.overload(*given)

        self.cast = cast
        for key in autocast.DISPATCH_KEYS:
            _LIBRARY.impl(self.name, kernel, key)
        return cast

    def register_batching(self, batching: Batching) -> None:
        """Without it `torch.vmap` calls the op once for each sample."""
        self.batching = batching

    def register_flops(self, count: Callable[[Arguments], int]) -> Callable[[Any], int]:
        """For `FlopCounterMode`, which counts only products of matrices: two for a multiply-add."""
        register = register_flop_formula(self.overload.overloadpacket, get_raw=True)
        register(lambda *given, out_val: count(self.schema.bind(given)))
        return count

    def vmap(self, info: Any, dims: Sequence[Any], *given: Any) -> Any:
        schema, batching = self.schema, self.batching
        dims = [dim if isinstance(dim, int) else None for dim in dims]  # a list has a list
        if self.mutates:
            mapped = next(x for x, dim in zip(schema.names, dims, strict=False) if dim is not None)
            raise NotImplementedError(
                f"{mapped} is mapped by vmap, but gdn::{self.name} updates a pool in place and "
                "cannot be mapped; pass all sequences as one batch"
            )
        if batching is not None and batching.can_fold(schema.bind(given)):
            return fold_samples(self.overload, batching, schema.names, info.batch_size, dims, given)
        return map_samples(self.overload, info.batch_size, dims, given)

    def _transform(self, keys: Any, *given: Any) -> Any:
        self._refuse_forward_ad()
        if not torch_private.is_innermost_transform_grad():
            return self.usual_transform.call_boxed(keys, *given)
        return Transformed.apply(*self._autocast_given(given), self)  # which saves them as cast

    def _autocast(self, call: Arguments) -> Arguments:
        if self.cast is None or (dtype := autocast.autocast_dtype(call[0])) is None:
            return call
        return self.cast(call, dtype)

    def _autocast_given(self, given: Sequence[Any]) -> tuple[Any, ...]:
        schema = self.schema
        return tuple(schema.given(schema.flatten(self._autocast(schema.bind(given)))))

    def _refuse_forward_ad(self) -> None:
        if torch_private.is_in_forward_ad():  # torch would take the results' tangents for zero
            raise NotImplementedError(f"gdn::{self.name} does not support forward-mode AD")

    def _body(self, *given: Any) -> Any:
        """The op's eager kernel, its fake and its decomposition."""
        self._refuse_forward_ad()
        call = self.schema.bind(given)
        if not is_traced(call[0]):
            return self._run_eagerly(call)
        if (backend := self._check_and_choose(call)) == "triton":
            return _filled(self.run(call, backend, UNRECORDED), call[0])
        named = dict(zip(self.schema.all_names, self.schema.flatten(call), strict=True))
        if self.mutates:
            bases, named["geometry"] = pack_views([named[pool] for pool in self.mutates])
            named.update(zip(self.mutates, bases, strict=True))
        return self.twin(*(x for name, x in named.items() if name not in self.schema.fixed))

    def _from_twin(self, given: Sequence[Any]) -> Arguments:
        if not self.mutates:
            return self.schema.bind(given)
        named = dict(zip(self.schema.names, given[:-1], strict=True))
        pools = unpack_views([named[pool] for pool in self.mutates], given[-1])
        named.update(zip(self.mutates, pools, strict=True))
        return self.schema.bind(list(named.values()))

    def _twin_body(self, *given: Any) -> Any:
        with torch_private.launching_triton_directly():
            return self._run_eagerly(self._from_twin(given))

    def _check_and_choose(self, call: Arguments) -> str:
        values = self.schema.flatten(call)
        self.schema.check_choices(values)
        if self.check is not None:
            self.check(call)
        if self.choose is not None:
            return self.choose(call)
        return choose_backend(values[self.schema.all_names.index("backend")], call[0].device)

    def _run_eagerly(self, call: Arguments) -> Any:
        values = self.schema.flatten(call)
        if rehearsal.is_active():
            return _filled(self._rehearse(call, self._check_and_choose(call)), call[0])
        if found := replay.find(self.name, values):
            recording, addresses, _ = found
            return _filled(recording.run(addresses), call[0])
        backend = self._check_and_choose(call)
        if backend == "reference" and any(x.is_inference() for x in self.written(values)):
            with torch.inference_mode():  # elsewhere torch would raise, and after the write
                results = self.run(call, backend, UNRECORDED)
            return None if results is None else results.clone()
        is_first = backend != "reference" and rehearsal.is_first(f"{self.name} {backend}", values)
        with on_device_of(call[0]), announced() if is_first else contextlib.nullcontext():
            if is_first and backend in self.rehearses:
                rehearsal.rehearse(lambda: self._rehearse(call, backend))
            results = replay.record(
                self.name, values, lambda launch: self.run(call, backend, launch)
            )
        return _filled(results, call[0])

    def _rehearse(self, call: Arguments, backend: str) -> Any:
        return self.run(call, backend, UNRECORDED) if backend in self.rehearses else self.fake(call)


def _filled(results: Any, like: Tensor) -> Any:
    """A schema has no optional results, so an absent one becomes an empty tensor."""
    if not isinstance(results, tuple):
        return results
    return tuple([like.new_empty(0) if x is None else x for x in results])


def define_op(
    name: str,
    *,
    fake: Callable[[Any], Any],
    check: Callable[[Any], object] | None = None,
    choose: Callable[[Any], str] | None = None,
    mutates: Sequence[str] = (),
    trains_with: str | None = None,
    fixed: Mapping[str, Any] | None = None,
    rehearses: Sequence[str] = (),
) -> Callable[[Run[Arguments]], Op[Arguments]]:
    """Decorates `run(call, backend, launch)`, whose annotations give the schema.

    Args:
        name: under `torch.ops.gdn`.
        fake: allocates the results of a call. An absent one is None.
        check: raises for a bad call. Types and choices need no check here.
        choose: gives the backend for `run`; by default "triton" or "reference".
        mutates: the fields that are written in place.
        trains_with: for such an op, the function to suggest to a caller who wants gradients.
        fixed: the values of fields that are left out of the schema.
        rehearses: the backends whose kernels a first call compiles side by side, after a run that
            launches nothing. They must launch kernels and write arguments only through `Launch`.
    """
    return lambda run: Op(
        name, run, fake, check, choose, mutates, trains_with, fixed or {}, rehearses
    )


def define_composite(name: str) -> Callable[[Callable[[Arguments], Any]], Callable[..., Any]]:
    """Decorates `run(call)`, which calls other ops. Export alone keeps it as one node."""

    def define(run: Callable[[Arguments], Any]) -> Callable[[Arguments], Any]:
        arguments, results = run.__annotations__.values()
        schema = Schema(arguments, {})
        signature = signature_of(schema.fields, results)
        body = _with_signature(lambda *x: _filled(run(schema.bind(x)), x[0]), signature)
        text = torch.library.infer_schema(body, mutates_args=()).replace("SymInt", "int")
        torch.library.define(f"gdn::{name}", text, tags=(torch.Tag.pt2_compliant_tag,))
        for key in ("CompositeImplicitAutograd", TRANSFORMS_KEY):
            torch.library.impl(f"gdn::{name}", key, body)
        overload = getattr(torch.ops.gdn, name).default

        def call_op(call: Arguments) -> Any:
            schema.check_types(call)
            if not is_compiling():
                rehearsal.rehearse_if_first(name, call, overload)
            return overload(*call)

        return call_op

    return define
