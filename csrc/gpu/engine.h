// Runs problems on one GPU, building each kernel on its first use. Any thread may call it.
#pragma once

#include <exception>
#include <functional>

#include "gpu/runtime.h"
#include "jit/once.h"
#include "plan/kernels.h"

namespace lanefold::gpu {

class Engine {
 public:
  explicit Engine(Runtime& runtime) : runtime_(runtime) {}

  const plan::Device& device() const { return runtime_.device(); }

  // Whatever can fail does so before the first launch. `allocate` gives scratch of so many bytes,
  // which must stay valid for work on the stream.
  void run(const plan::KernelSpecs& specs, const plan::Problem& problem,
           const std::function<Buffer(i64)>& allocate, Stream stream);

  // Calls `check` the first time that it sees these kernels. If that throws BuildError, so does
  // every later call.
  void check_once(const plan::KernelSpecs& specs, const std::function<void()>& check);

 private:
  Runtime& runtime_;
  jit::Once<plan::KernelSpec, Function> functions_;
  jit::Once<plan::KernelSpecs, std::exception_ptr> verdicts_;
};

}  // namespace lanefold::gpu
