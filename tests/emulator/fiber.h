// A thread of a kernel, which runs only when it is resumed.
#pragma once

#include <setjmp.h>  // NOLINT(modernize-deprecated-headers): for _setjmp

#include <cstddef>
#include <memory>

namespace emulator {

class Fiber {
 public:
  // `body` never returns, so a fiber can serve one kernel after another.
  explicit Fiber(void (*body)());

  // Runs the fiber until it yields.
  void resume();
  void yield();
  // Abandons what it was doing, so that it next starts `body` afresh.
  void restart() { started_ = false; }

  bool owns(const void* address) const {
    return address >= stack_.get() && address < stack_.get() + kStackBytes;
  }

 private:
  static constexpr size_t kStackBytes = 64 << 10;

  void (*body_)();
  std::unique_ptr<char[]> stack_;
  bool started_ = false;
  jmp_buf own_{};
};

}  // namespace emulator
