// Runs problems on one GPU, building each kernel on its first use.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "gpu/runtime.h"
#include "plan/launch.h"

namespace lanefold::gpu {

class Engine {
 public:
  explicit Engine(Runtime& runtime) : runtime_(runtime) {}

  // Whatever can fail does so before the first launch. `allocate` gives scratch of so many bytes,
  // which must stay valid for work on the stream. Any thread may call this.
  void run(const plan::Problem& problem, const std::function<void*(i64)>& allocate, Stream stream);

 private:
  struct Entry {
    std::mutex building;
    Function function = nullptr;
  };

  Function function_for(const plan::KernelSpec& spec);

  Runtime& runtime_;
  std::mutex lookup_;
  std::map<plan::KernelSpec, Entry> entries_;
};

}  // namespace lanefold::gpu
