// Stacks that take turns on one thread, for x86-64. swapcontext would make a system call at each turn.
#pragma once

#include <cstdint>

// Saves the caller's place in `from`, and goes on at `to`.
extern "C" void emulator_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  .type emulator_switch, @function
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {

// A place from which emulator_switch enters `body`, which must not return. `stack_end` is on a 16-byte boundary.
inline void* new_fiber(char* stack_end, void (*body)()) {
  void** const frame = reinterpret_cast<void**>(stack_end) - 8;  // six registers, the way in, and no way back
  for (int i = 0; i < 8; ++i) frame[i] = nullptr;
  frame[6] = reinterpret_cast<void*>(body);
  return frame;
}

}  // namespace emulator
