from triton.runtime.build import compile_module_from_src

from gdn_ops._runtime.triton_launchers import make_loading_thread_safe

SOURCE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_launcher(void) {
  PyObject *module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "number", NUMBER);
  return module;
}
"""


def test_a_later_load_does_not_change_an_earlier_module():
    order = (1, 2, 1, 2)
    make_loading_thread_safe()
    modules = [compile_module_from_src(SOURCE.replace("NUMBER", str(n)), "launcher") for n in order]
    assert tuple(module.number for module in modules) == order
