// A context starts a fiber. From then on _longjmp switches, as it needs no system call.
#undef _FORTIFY_SOURCE  // which refuses a jump to another stack
#include "fiber.h"

#include <ucontext.h>

namespace emulator {
namespace {
jmp_buf scheduler;
}

Fiber::Fiber(void (*body)()) : body_(body), stack_(new char[kStackBytes]) {}

void Fiber::resume() {
  if (_setjmp(scheduler) != 0) return;
  if (started_) _longjmp(own_, 1);
  started_ = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack_.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, body_, 0);
  setcontext(&context);
}

void Fiber::yield() {
  if (_setjmp(own_) == 0) _longjmp(scheduler, 1);
}

}  // namespace emulator
