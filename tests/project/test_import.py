import subprocess
import sys

SCRIPT = """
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
"""


def test_import_touches_no_gpu_and_loads_no_cute_dsl(pytestconfig):
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=pytestconfig.rootpath)
