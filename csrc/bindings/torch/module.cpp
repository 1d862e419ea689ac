// The Python module ex_kernels._C. Importing it attaches the kernels; its functions describe the build and the GPU.
#include "bindings/torch/module.h"

#include <Python.h>

#include "bindings/torch/register.h"

namespace ex {
namespace {

thread_local std::string noted_failure;

PyObject* build_info(PyObject*, PyObject*) {
  const std::string cuda = std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
  return Py_BuildValue("{s:s,s:s,s:s}", "targets", EX_BUILT_TARGETS, "cuda", cuda.c_str(), "test_tier",
                       test_tier() == Tier::kTorch ? "" : tier_name(test_tier()));
}

PyObject* device_info(PyObject*, PyObject* arguments) {
  int index = 0;
  if (!PyArg_ParseTuple(arguments, "i", &index)) return nullptr;
  try {
    const boxing::DeviceGuard guard(index);
    const Device& device = get_device(index);
    return Py_BuildValue("{s:s,s:i,s:i,s:s}", "tier", tier_name(device.tier), "sm_count", device.sm_count,
                         "shared_bytes", device.shared_bytes, "error", device.error.c_str());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

PyObject* note_failure(PyObject*, PyObject* arguments) {
  const char* message = nullptr;
  if (!PyArg_ParseTuple(arguments, "s", &message)) return nullptr;
  noted_failure = message;
  return Py_BuildValue("");
}

PyMethodDef methods[] = {
    {"build_info", build_info, METH_NOARGS, "The targets, CUDA version and test tier of this build."},
    {"device_info", device_info, METH_VARARGS, "The tier and limits of the GPU with this index."},
    {"note_failure", note_failure, METH_VARARGS, "Keeps the torch tier's error text for the call that is under way."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", "The CUDA kernels of ex_kernels.", -1, methods};

}  // namespace

void warn_in_python(const std::string& message) {
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) != 0;
  if (raised) PyErr_Clear();
  PyGILState_Release(state);
  if (raised) throw std::runtime_error(message);
}

std::string take_noted_failure() { return std::exchange(noted_failure, {}); }

}  // namespace ex

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&ex::definition); }
