"""Integer and floating-point arithmetic, and comparisons."""

import numpy as np

from tests.harness.emulator import formats
from tests.harness.emulator.errors import Unsupported
from tests.harness.emulator.formats import F64, ROUNDINGS
from tests.harness.emulator.program import translates

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_RELATIONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_SHARED = {"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs}
_FLOAT = _SHARED | {
    "mul": np.multiply,
    **dict.fromkeys(("fma", "mad"), lambda a, b, c: a.astype(F64) * b + c),
    "div": np.divide,
    "min": np.fmin,
    "max": np.fmax,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a.astype(F64)),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "copysign": lambda sign, size: np.copysign(size, sign),
}
_INTEGER = _SHARED | {
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
}


def with_float_modifiers(op, function, result_kind, source_kind):
    """Adds flushing, directed rounding and clamping to a function that gives floats."""
    mode = op.choice(ROUNDINGS[1:])
    flush_in, flush_out = ("ftz" in op and kind == "f32" for kind in (source_kind, result_kind))
    saturates, rectifies = "sat" in op, "relu" in op
    if not (mode or flush_in or flush_out or saturates or rectifies):
        return function

    def modified(*values):
        if flush_in:
            values = map(formats.flush_subnormals, values)
        if mode:
            exact = function(*(x.astype(F64) for x in values))
            result = formats.round_directed(exact, result_kind, mode)
        else:
            result = function(*values)
        if saturates:
            result = np.fmin(np.fmax(result, 0), 1)
        if rectifies:
            result = np.maximum(result, 0)
        return formats.flush_subnormals(result) if flush_out else result

    return modified


@translates(*_FLOAT, *_INTEGER)
def arithmetic(op):
    (kind,) = op.types
    if formats.is_float(kind):
        op.allow_only(*ROUNDINGS, "ftz", "sat", "relu", "approx", "full", "NaN")
        function = _FLOAT[op.name]
        if "NaN" in op:
            function = {"min": np.minimum, "max": np.maximum}[op.name]
        return op.compute(with_float_modifiers(op, function, kind, kind), kind, [kind] * 3)
    if op.name in ("mul", "mad"):
        return _integer_product(op, kind)
    op.allow_only("relu")
    function = _INTEGER[op.name]
    if "relu" in op:
        return op.compute(lambda a, b: np.maximum(function(a, b), 0), kind, [kind] * 2)
    return op.compute(function, kind, [kind] * 2)


def _integer_product(op, kind):
    op.allow_only("lo", "hi", "wide")
    bits, dtype = formats.bits_of(kind), formats.dtype_of(kind)
    double = f"{kind[0]}{2 * bits}"
    wide = object if bits == 64 else formats.dtype_of(double)
    product = {
        "lo": np.multiply,
        "wide": lambda a, b: a.astype(wide) * b,
        "hi": lambda a, b: (a.astype(wide) * b.astype(wide) >> bits).astype(dtype),
    }[op.choice(("lo", "hi", "wide"))]
    result = double if "wide" in op else kind
    function = product if op.name == "mul" else lambda a, b, c: product(a, b) + c
    return op.compute(function, result, [kind, kind, result])


@translates("setp")
def compare(op):
    (kind,) = op.types
    relation, combine = _RELATIONS[op.modifiers[0]], LOGIC.get(op.choice(LOGIC))
    a, b = (op.numbers(x, kind) for x in op.operands[1:3])
    other = combine and op.bits(op.operands[3], "pred")
    slots = [op.result(x) for x in op.operands[0].split("|")]
    paired, flushes = kind.endswith("x2"), "ftz" in op and kind == "f32"
    prepare = formats.flush_subnormals if flushes else lambda values: values

    def run(warp, r):
        holds = relation(prepare(a(r)), prepare(b(r)))
        results = (holds[::2], holds[1::2]) if paired else (holds, ~holds)
        if combine:
            results = [combine(result, other(r)) for result in results]
        for slot, result in zip(slots, results, strict=False):
            r[slot] = result

    return run


@translates("set")
def compare_to_number(op):
    op.allow_only(*_RELATIONS)
    (result, kind), relation = op.types, _RELATIONS[op.modifiers[0]]
    if formats.is_float(result):
        return op.compute(lambda a, b: relation(a, b).astype(F64), result, [kind] * 2)
    result = "s16x2" if kind.endswith("x2") else result
    return op.compute(lambda a, b: -relation(a, b).astype(np.int32), result, [kind] * 2)


@translates("testp")
def classify(op):
    tests = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
    if op.modifiers[0] not in tests:
        raise Unsupported("the emulator lacks this class of numbers")
    return op.compute(tests[op.modifiers[0]], "pred", op.types)
