"""A prebuilt CUDA extension is refused when it is given a GPU tensor, and not before."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

# Like one that nvcc has built, with GPU_CODE it has a section for the GPU's code.
SOURCE = r"""
#include <Python.h>
#ifdef GPU_CODE
__attribute__((section(".nv_fatbin"), used)) static const char code[] = "kernels";
#endif
#ifdef NEEDS_CUDA
int cudaMissing(void);
int (*launch)(void) = cudaMissing;
#endif
static PyObject* run(PyObject* self, PyObject* args) { return PyUnicode_FromString("ran"); }
static PyMethodDef methods[] = {{"run", run, METH_VARARGS}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", 0, -1, methods};
PyMODINIT_FUNC PyInit_fast(void) {
#ifdef DEFINES_OP
  PyRun_SimpleString("import torch\n"
                     "fast_ops = torch.library.Library('manyrank_fast', 'DEF')\n"
                     "fast_ops.define('gpu_only(Tensor x) -> Tensor')\n"
                     "fast_ops.impl('gpu_only', torch.clone, 'CUDA')");
#endif
  return PyModule_Create(&module);
}
"""


def built(folder, *flags):
    (folder / "fast.c").write_text(SOURCE)
    libraries = f"-L{Path(torch.__file__).parent}/lib -Wl,--no-as-needed -lc10".split()
    command = ["cc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", *flags]
    subprocess.run([*command, "fast.c", "-o", "fast.so", *libraries], cwd=folder, check=True)
    spec = importlib.util.spec_from_file_location("fast", folder / "fast.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_its_functions_refuse_only_gpu_tensors(tmp_path):
    fast = built(tmp_path, "-DGPU_CODE")
    assert fast.run(torch.ones(2), 3) == "ran"
    with pytest.raises(NotImplementedError, match=r"CUDA extension 'fast\.run'.*--on gpu"):
        fast.run(3, [[torch.ones(2, device="cuda")]])


def test_an_op_that_it_defines_for_cuda_alone_is_refused(tmp_path):
    built(tmp_path, "-DGPU_CODE", "-DDEFINES_OP")
    with pytest.raises(NotImplementedError, match=r"manyrank.*manyrank_fast::gpu_only"):
        torch.ops.manyrank_fast.gpu_only(torch.ones(2, device="cuda"))


def test_an_extension_without_gpu_code_is_left_alone(tmp_path):
    assert built(tmp_path).run(torch.ones(2, device="cuda")) == "ran"


def test_one_that_cannot_be_loaded_stays_an_import_error(tmp_path):
    with pytest.raises(ImportError, match=r"undefined symbol: cudaMissing\n.*extension 'fast'"):
        built(tmp_path, "-DGPU_CODE", "-DNEEDS_CUDA")
