// What ex_kernels/_extension.py asks the library before it sends any op to it.
#include <exception>
#include <string>

#include "runtime/device.h"

#ifndef EX_PORTABLE_BUILD
#define EX_PORTABLE_BUILD "the emulator"
#endif

#pragma GCC visibility push(default)

// The targets and the compiler.
extern "C" const char* ex_build_info() { return EX_PORTABLE_BUILD; }

// Why the kernels cannot run on this GPU, which must be the current one; empty if they can.
// Sets `may_pass` if the answer must not be remembered, as when the GPU's memory is full.
extern "C" const char* ex_device_problem(int index, bool* may_pass) {
  try {
    return ex::get_device(index).error.c_str();
  } catch (const std::exception& error) {
    thread_local std::string text;
    text = error.what();
    *may_pass = true;
    return text.c_str();
  }
}

#pragma GCC visibility pop
