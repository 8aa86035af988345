"""The package's import rules, read from its source, and what importing it may do."""

import ast
import functools
import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import gdn_ops

ROOT = Path(gdn_ops.__file__).parents[1]
# A folder imports only from itself and from later rows.
LAYERS = [
    ("adapters", "distributed"),
    ("nn",),
    ("core",),
    ("delta_rule", "conv", "norm", "attention"),
    ("_pools",),
    ("_device",),
    ("_runtime",),
]
DEPTH = {folder: depth for depth, row in enumerate(LAYERS) for folder in row}
NAMED_TUPLE_API = ("_asdict", "_field_defaults", "_fields", "_make", "_replace")
TOUCH_TORCH_PRIVATE = ("gdn_ops/_runtime/torch_private.py", "gdn_ops/distributed/strategies.py")


class Source(NamedTuple):
    path: Path  # from the repository's root
    tree: ast.Module

    @classmethod
    def of(cls, path, text):
        return cls(Path(path), ast.parse(text))

    @property
    def folder(self):
        """Its top folder in the package, or None for `__init__.py` and `__main__.py`."""
        return self.path.parts[1] if len(self.path.parts) > 2 else None

    def imports(self):
        """(line, what is imported, the local name, what that name stands for)."""
        package = ".".join(self.path.parent.parts)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for x in node.names:
                    top = x.name.partition(".")[0]
                    yield x.lineno, x.name, x.asname or top, x.name if x.asname else top
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                for x in node.names:
                    yield x.lineno, f"{module}.{x.name}", x.asname or x.name, f"{module}.{x.name}"

    def references(self):
        """(line, dotted name split) of every import, and of every attribute chain from one."""
        meanings = {local: meaning.split(".") for _, _, local, meaning in self.imports()}
        yield from ((line, name.split(".")) for line, name, _, _ in self.imports())
        nodes = list(ast.walk(self.tree))
        inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            names = chain(node)
            if node not in inner and len(names) > 1 and names[0] in meanings:
                yield node.lineno, meanings[names[0]] + names[1:]


def chain(node):
    """The names in `a.b.c` or `getattr(a.b, "c")`; none for any other expression."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(owner, name) | ast.Call(
            ast.Name("getattr"), [owner, ast.Constant(name), *_]
        ):
            return [*names, name] if (names := chain(owner)) else []
    return []


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_API


@functools.cache
def package_sources():
    paths = sorted((ROOT / "gdn_ops").rglob("*.py"))
    return [Source.of(path.relative_to(ROOT), path.read_text()) for path in paths]


@functools.cache
def defined_in_package(kind):
    nodes = (node for source in package_sources() for node in ast.walk(source.tree))
    return {node.name for node in nodes if isinstance(node, kind)}


def own_references(source):
    return [(line, names) for line, names in source.references() if names[0] == "gdn_ops"]


def wrong_way_imports(source):
    if source.folder is None:
        return
    if source.folder not in DEPTH:
        yield 1, f"{source.folder} is none of the package's layers"
        return
    for line, names in own_references(source):
        target = names[1] if len(names) > 1 else None
        # The top of the package imports every layer but the first.
        depth = DEPTH.get(target, 0.5)
        if target != source.folder and depth <= DEPTH[source.folder]:
            yield line, ".".join(names)


def adapters_use_of_internals(source):
    """Besides what users have, adapters need only checks, unfused stages and torch's names."""
    allowed = [
        *([name] for name in gdn_ops.__all__ if name != "nn"),
        *(["nn", name] for name in gdn_ops.nn.__all__),
        ["nn", "unfused"],
        ["nn", "conversion", "lower_bound_of"],
        ["adapters"],
        ["_runtime", "arming"],
        ["_runtime", "backend"],
        ["_runtime", "checks"],
        ["_runtime", "torch_private"],
    ]
    if source.folder == "adapters":
        for line, (_, *names) in own_references(source):
            if not any(names[: len(start)] == start[: len(names)] for start in allowed):
                yield line, ".".join(["gdn_ops", *names])


def private_names_of_other_folders(source):
    for line, names in own_references(source):
        for n, name in enumerate(names):
            owner = Path(*names[:n])
            while not (ROOT / owner).is_dir():
                owner = owner.parent
            if is_private(name) and name not in DEPTH and owner != source.path.parent:
                yield line, ".".join(names)


def private_names_of_torch(source):
    if source.path.as_posix() not in TOUCH_TORCH_PRIVATE:
        for line, names in source.references():
            after_our_op = 4 if names[:3] == ["torch", "ops", "gdn"] else 0
            if names[0] == "torch" and any(map(is_private, names[after_our_op:])):
                yield line, ".".join(names)


def pasted_methods(source):
    """A function bound in a class's body without `def`, or anything set on one of our classes."""

    def names_a_function(value):
        if isinstance(value, ast.Call):  # a decorator, applied by hand
            return chain(value.func) != ["staticmethod"] and any(map(names_a_function, value.args))
        return isinstance(value, ast.Lambda) or is_one_of(value, ast.FunctionDef)

    def is_one_of(value, kind):
        return not defined_in_package(kind).isdisjoint(chain(value)[-1:])

    for node in ast.walk(source.tree):
        match node:
            case ast.ClassDef(bases=[ast.Name("NamedTuple")]):
                pass  # its assignments are its fields' defaults
            case ast.ClassDef(body=body):
                for line in body:
                    if isinstance(line, ast.Assign | ast.AnnAssign) and names_a_function(
                        line.value
                    ):
                        yield line.lineno, ast.unparse(line)
            case ast.Attribute(owner, _, ast.Store()) | ast.Call(ast.Name("setattr"), [owner, *_]):
                if is_one_of(owner, ast.ClassDef):
                    yield node.lineno, ast.unparse(node)


RULES = [
    wrong_way_imports,
    adapters_use_of_internals,
    private_names_of_other_folders,
    private_names_of_torch,
    pasted_methods,
]


@pytest.mark.parametrize("rule", RULES)
def test_the_package_has_no(rule):
    faults = [
        f"{source.path}:{line}: {what}"
        for source in package_sources()
        for line, what in sorted(set(rule(source)))
    ]
    assert not faults, "\n" + "\n".join(faults)


@pytest.mark.parametrize(
    "rule, folder, text",
    [
        (wrong_way_imports, "conv", "from gdn_ops.norm import l2norm"),
        (wrong_way_imports, "conv", "def f():\n    from ..nn import StatePool"),
        (wrong_way_imports, "nn", "from gdn_ops import l2norm"),
        (wrong_way_imports, "adapters", "import gdn_ops.distributed"),
        (wrong_way_imports, "elsewhere", ""),
        (adapters_use_of_internals, "adapters", "from gdn_ops.nn.arguments import check_slots"),
        (adapters_use_of_internals, "adapters", "import gdn_ops\ngdn_ops.norm.ops"),
        (private_names_of_other_folders, "core", "from gdn_ops.conv.ops import _run"),
        (private_names_of_other_folders, "core", "from gdn_ops.conv import ops\nops._run()"),
        (private_names_of_torch, "nn", "from torch._dynamo.utils import counters"),
        (private_names_of_torch, "nn", "import torch as t\nt.autograd._profiler_enabled()"),
        (private_names_of_torch, "nn", "import torch\ngetattr(torch, '_C', None)"),
        (pasted_methods, "nn", "class A:\n    decode = serving.decode"),
        (pasted_methods, "nn", "class A:\n    decode = wrap(GatedDeltaNet.decode)"),
        (pasted_methods, "nn", "GatedDeltaNet.decode = decode"),
        (pasted_methods, "nn", "setattr(nn.GatedDeltaNet, name, decode)"),
    ],
)
def test_a_rule_finds_its_fault(rule, folder, text):
    lines = [line for line, _ in rule(Source.of(f"gdn_ops/{folder}/new.py", text))]
    assert lines == [text.count("\n") + 1]


def run_in_a_fresh_process(script):
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_import_touches_no_gpu_and_loads_no_cute_dsl():
    run_in_a_fresh_process("""
import sys, torch, triton

def touched(*args, **kwargs):
    raise AssertionError("importing touched the GPU")

torch.cuda._lazy_init = torch.cuda.get_device_properties = torch.cuda.current_device = touched
import gdn_ops

assert gdn_ops.adapters.fla.chunk_gated_delta_rule and gdn_ops.adapters.sglang
assert not hasattr(gdn_ops.adapters, "liger")
assert triton.runtime.driver._default is None, "importing started Triton's driver"
assert not {"cutlass", "tvm_ffi", "fla", "transformers", "tests", "benchmarks"} & sys.modules.keys()
assert torch.ops.gdn.chunk_gated_delta_rule and gdn_ops.nn.GatedDeltaNet
""")


def test_the_package_works_without_an_optional_private_name():
    run_in_a_fresh_process("""
import torch, torch._dynamo, torch._inductor  # first, since they may want the name themselves

del torch._C._dynamo.guards.TensorGuards
import gdn_ops

device = "cuda" if torch.cuda.is_available() else "cpu"
layer = gdn_ops.nn.GatedDeltaNet(24, 1, 2, 16, 16, device=device)
x, slots = torch.randn(1, 3, 24, device=device), torch.tensor([0], device=device)
pool = layer.new_pool(1)
decoded = torch.stack([layer.decode(token, pool, slots) for token in x.unbind(1)], 1)
torch.testing.assert_close(decoded, layer(x), rtol=1e-3, atol=1e-3)
""")
