"""PTX's types. A register is an array of 32 unsigned integers, or of booleans, never mutated."""

import re

import numpy as np

LANES = 32
WARPGROUP = 4  # warps
UNSIGNED = {1: np.dtype(bool)} | {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}
U8, U16, U32, U64 = (UNSIGNED[bits] for bits in (8, 16, 32, 64))
F16, F32, F64 = map(np.dtype, ("f2", "f4", "f8"))
TYPE = re.compile(r"pred|[bsu](8|16|32|64|1024)|(b?f16|[su]16)(x2)?|t?f32|f64")
ROUNDINGS = ("rn", "rz", "rm", "rp")


def bits_of(kind):
    if kind == "pred":
        return 1
    return 32 if kind.endswith("x2") else int(kind.lstrip("bsuft"))


def is_float(kind):
    return "f" in kind


def dtype_of(kind):
    """What arithmetic on an integer type is done in."""
    bits = 16 if kind.endswith("x2") else bits_of(kind)
    return np.dtype(f"i{bits // 8}") if kind[0] == "s" else UNSIGNED[bits]


def from_bf16(bits):
    return (bits.view(U16).astype(U32) << 16).view(F32)


def to_bf16(values):
    bits = values.astype(F32, copy=False).view(U32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(U16)
    rounded[np.isnan(values)] = 0x7FFF
    return rounded


def decoder(kind):
    """From bits to numbers. Halves become float32, and pairs lie side by side."""
    if kind.startswith("bf16"):
        return from_bf16
    if kind.startswith("f16"):
        return lambda bits: bits.view(F16).astype(F32)
    if kind == "tf32":
        return lambda bits: (bits & 0xFFFFE000).view(F32)
    dtype = {"f32": F32, "f64": F64}.get(kind) or dtype_of(kind)
    return lambda bits: bits.view(dtype)


def encoder(kind):
    """From numbers to bits, rounding to nearest or wrapping."""
    register = UNSIGNED[bits_of(kind)]
    if kind.startswith("bf16"):
        return lambda values: to_bf16(values).view(register)
    floats = {"f16": F16, "f16x2": F16, "f32": F32, "tf32": F32, "f64": F64}
    dtype = floats.get(kind) or dtype_of(kind)
    return lambda values: values.astype(dtype, copy=False).view(register)


def round_directed(exact, kind, mode):
    """The neighbour of `exact` in the float type that `rz`, `rm` or `rp` chooses."""
    kind = kind.removesuffix("x2")
    decode, bits = decoder(kind), encoder(kind)(exact)
    nearest = decode(bits)
    outwards = {"rz": np.zeros(exact.shape, bool), "rm": exact < 0, "rp": exact > 0}[mode]
    too_small, too_large = abs(nearest) < abs(exact), abs(nearest) > abs(exact)
    return decode(bits + (too_small & outwards) - (too_large & ~outwards))


def flush_subnormals(values):
    return np.where(abs(values) < 2.0**-126, values * 0, values)


def literal(text, kind):
    """The bits of a constant, or None if `text` is not one."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        bits = int(text[2:], 16)
        if not is_float(kind) or 4 * len(text[2:]) == bits_of(kind):
            return bits
        value = np.array([bits], f"u{len(text[2:]) // 2}").view(f"f{len(text[2:]) // 2}")
        return int(encoder(kind)(value)[0])
    if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text):
        return int(encoder(kind if is_float(kind) else "f32")(np.array([float(text)]))[0])
    if re.fullmatch(r"-?(0[xXbB][0-9a-fA-F]+|\d+)U?", text):
        value = int(text.rstrip("U"), 0)
        return int(value != 0) if kind == "pred" else value % 2 ** bits_of(kind)
    return None
