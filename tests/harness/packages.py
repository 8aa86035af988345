"""Settings that make AOTInductor packages quick to build and to load."""

# Otherwise Inductor builds a probe for each of the CPU's vector extensions, and loads each in a new
# Python, both when it makes a package and when it loads one.
TRUST_THE_CPU = {"TORCHINDUCTOR_VEC_ISA_OK": "1"}
QUICK_BUILD = {
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}
