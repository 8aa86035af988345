/* The runtime calls that CuTe DSL's host code makes, for an H100 that is not there. */

#include <string.h>

typedef int (*LaunchHook)(const void *config, const char *kernel, void **arguments);
static LaunchHook launch_hook;

void set_launch_hook(LaunchHook hook) { launch_hook = hook; }

int _cudaLaunchKernelEx(const void *config, const char *kernel, void **arguments) {
    return launch_hook(config, kernel, arguments);
}

/* A kernel's handle is its name. */
int _cudaLibraryGetKernel(char **kernel, void *library, const char *name) {
    *kernel = strdup(name);
    return 0;
}

int cuda_dialect_init_library_once(void **state, int (*init)(void **),
                                   int (*load)(void **, int), void *on_error) {
    static void *library;
    static int loaded;
    void *libraries = &library;
    if (loaded++) return 0;
    return init(libraries) || load(libraries, 0);
}

int _cudaDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case 16: *value = 132; return 0;        /* multiprocessors */
    case 75: *value = 9; return 0;          /* compute capability */
    case 76: *value = 0; return 0;
    case 81: *value = 228 * 1024; return 0; /* shared memory of a multiprocessor */
    case 97: *value = 227 * 1024; return 0; /* shared memory of a block */
    default: return 1;
    }
}

int _cudaGetDevice(int *device) { return *device = 0; }
int _cuKernelGetAttribute(int *value) { return *value = 0; }
int _cudaSetDevice(void) { return 0; }
int _cudaLibraryLoadData(void) { return 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }
void cuda_dialect_unload_library_once(void) {}

typedef void (*SetError)(const char *kind, const char **parts, int count);

void CuteDSLRT_TVMFFISetRaisedCudaError(SetError set_error) {
    const char *message = "the emulated CUDA runtime refused a call or a launch";
    set_error("RuntimeError", &message, 1);
}

void CuteDSLRT_TVMFFISetRaisedCudaLaunchError(SetError set_error) {
    CuteDSLRT_TVMFFISetRaisedCudaError(set_error);
}
