// The Python module ex_kernels._C. Importing it attaches the kernels; its functions describe the build and the GPU.
#include "bindings/torch/module.h"

#include <Python.h>

#include "bindings/torch/register.h"
#include "gemm/plan.h"
#include "runtime/cards.h"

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

PyObject* gemm_plan(PyObject*, PyObject* arguments, PyObject* keywords) {
  static const char* names[] = {"card",   "format", "rows",    "columns",    "k",
                                "groups", "gated",  "n_major", "few_tokens", nullptr};
  const char *card = nullptr, *format = nullptr;
  int groups = 0, gated = 0, n_major = 0, few_tokens = 0;
  GemmProblem p{};
  if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "ssiii|$ippp", const_cast<char**>(names), &card, &format,
                                   &p.rows, &p.columns, &p.size_k, &groups, &gated, &n_major, &few_tokens))
    return nullptr;
  try {
    const std::optional<Format> known = find_format(format);
    if (!known || std::min({p.rows, p.columns, p.size_k}) < 1)
      throw std::runtime_error("needs a format, and sizes from 1");
    p = {*known, p.rows, p.columns, p.size_k, std::max(groups, 1), groups > 0, gated != 0, gated != 0, n_major != 0};
    const Device device = device_of_card(card);
    const GemmPlan plan = few_tokens ? plan_gemv(p, device) : plan_gemm(p, device);
    return Py_BuildValue("{s:s,s:i,s:i,s:i,s:i,s:i,s:i,s:i,s:i,s:i}", "kernel",
                         kGemmKernelNames[static_cast<int>(plan.kernel)], "tile_rows", plan.tile_rows, "splits",
                         plan.splits, "stages", plan.stages, "blocks", plan.blocks, "shared_bytes", plan.shared_bytes,
                         "teams", plan.teams, "tile_columns", plan.tile_columns, "cluster", plan.cluster, "columns",
                         plan.columns ? plan.columns : p.columns);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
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
    {"gemm_plan", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(gemm_plan)), METH_VARARGS | METH_KEYWORDS,
     "How a card, such as 'T4', would multiply a problem. Needs no GPU."},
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
